"""Tools for testing serving envs."""
