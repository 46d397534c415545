"""The inside of a ``PolicyClient``."""
