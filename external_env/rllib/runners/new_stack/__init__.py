"""Sampling on RLlib's new API stack, whose networks are ``RLModule`` objects."""
