"""Chooses actions in NumPy, as RLlib would. It imports neither Ray nor torch.

A runner's direct policy and a client with local inference both use it, so they cannot disagree.
"""
