"""What every stored format shares: its version, atomic writing, and proof that it is whole."""
