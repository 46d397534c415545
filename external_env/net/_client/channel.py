"""One binary connection, on which one thread can finish an exchange that another began."""

import itertools
import math
import socket
import ssl
import struct
import sys
import time
from contextlib import suppress

import msgspec

from external_env.errors import ConfigurationError
from external_env.net._wire import protocol as wire
from external_env.net._wire.sockets import keep_alive

_LARGEST_REPLY = 2**30
_NO_LINGER = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)

_decode_reply = msgspec.msgpack.Decoder(wire.Reply).decode


class Channel:
    def __init__(self, number: int) -> None:
        self.number = number
        self.seq = itertools.count()
        self.sock: socket.socket | None = None
        self.request = b""
        """The latest request, which is sent again on each new connection until it is answered."""
        self._unsent, self._received = memoryview(b""), bytearray()
        self._name = ""

    def connect(
        self, place: tuple[str, int], tls: ssl.SSLContext | None, tls_name: str, timeout_s: float
    ) -> None:
        self._name = "{}:{}".format(*place)
        sock = self.sock = socket.create_connection(place, timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(sock)
        if tls is not None:
            self.sock = tls.wrap_socket(sock, server_hostname=tls_name)

    def begin(self, data: bytes) -> None:
        self._unsent, self._received = memoryview(data), bytearray()

    def finish(self, silence_s: float, deadline: float = math.inf) -> wire.Reply:
        """Sends the rest of the data, and reads the reply.

        Raises:
            TimeoutError: No byte has moved for ``silence_s``, or the deadline has passed. It may
                be called again.
        """
        if (sock := self.sock) is None:
            raise ConnectionError("The connection was closed.")
        received = self._received
        while len(received) < wire.LENGTH.size or len(received) < self._reply_size():
            if (timeout_s := min(silence_s, deadline - time.monotonic())) <= 0:
                raise TimeoutError
            if timeout_s != sock.gettimeout():
                sock.settimeout(timeout_s)
            if self._unsent:
                self._unsent = self._unsent[sock.send(self._unsent) :]
            elif more := sock.recv(2**20 if received else 2**16):
                received += more
            else:
                raise ConnectionError("The server closed the connection.")
        try:
            return _decode_reply(memoryview(received)[wire.LENGTH.size :])
        except msgspec.DecodeError:
            raise self._not_a_server() from None

    def hang_up(self, *, resets: bool = False) -> None:
        """With ``resets``, the server frees the connection even if it still owes a reply."""
        sock, self.sock = self.sock, None
        if sock is not None:
            with suppress(OSError):
                if resets:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                else:
                    sock.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is reading.
            sock.close()

    def _reply_size(self) -> int:
        (size,) = wire.LENGTH.unpack_from(self._received)
        if size > _LARGEST_REPLY:  # The letters HTTP, read as a length, are more than that.
            raise self._not_a_server()
        return wire.LENGTH.size + int(size)

    def _not_a_server(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self._name} answered, but not with the PolicyServer protocol. Check the address. A "
            "proxy between this client and the server must pass TCP through, not HTTP."
        )
