"""Ray itself, without RLlib's algorithms. All of it works from Ray 2.38 on."""
