"""The messages between a client and a server, and how values are written in them."""
