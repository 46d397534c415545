"""What lies behind the runners: the way from an env to RLlib's training data."""
