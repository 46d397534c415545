"""Sampling on RLlib's old API stack. Nothing imports it until that stack is asked for."""
