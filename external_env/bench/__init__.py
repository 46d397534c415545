"""Compares ways of feeding RLlib on the same work. Its interface is ``external-env bench``."""
