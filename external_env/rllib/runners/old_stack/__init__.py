"""The inside of the runner for RLlib's old API stack."""
