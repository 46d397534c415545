"""Turns existing logs into a recording, in memory that does not grow with their size."""
