"""Plays policies on a simulator. ``external_env.offline`` exports its public names."""
