"""A proxy on loopback that cuts its connections."""

import itertools
import random
import socket
import threading
from contextlib import suppress


class Proxy:
    """``cuts(is_reply)`` says whether to drop a piece of data, and the connection with it."""

    def __init__(self, port, cuts):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = self.num_cuts = 0
        self._port, self._cuts, self._rng = port, cuts, random.Random(0)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            for self.connections in itertools.count():
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:  # The server is restarting.
                    near.close()
                    continue
                for ends in (near, far, False), (far, near, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if self._cuts(is_reply):
                    self.num_cuts += 1
                    sink.sendall(data[: self._rng.randrange(len(data))])
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
