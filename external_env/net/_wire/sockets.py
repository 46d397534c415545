"""The socket options that both ends set."""

import socket
from typing import Any


def keep_alive(sock: Any) -> None:
    """Makes the system notice within about a minute that a peer has vanished without a word."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # On macOS.
    for name, value in (idle, 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
