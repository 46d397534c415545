"""Reads RLlib's checkpoints, and makes policies and exported files of them."""
