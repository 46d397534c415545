"""What our algorithms do differently from RLlib's, written once for both API stacks."""
