"""Finds out why a run fails, from what its training saw. It needs neither Ray nor torch."""
