"""A client's binary connections to a server, over which each request is made exactly once."""

import itertools
import queue
import secrets
import socket
import ssl
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from external_env.errors import BadRequest, ConfigurationError, EnvClosed, ServerUnreachable
from external_env.net._wire import protocol as wire
from external_env.net._wire.sockets import keep_alive

_CONNECT_S = 10.0
_LONGEST_PAUSE_S = 1.0
_LARGEST_REPLY = 2**30

_decode_reply = msgspec.msgpack.Decoder(wire.Reply).decode


class _Channel:
    def __init__(self, number: int) -> None:
        self.number = number
        self.seq = itertools.count()
        self.sock: socket.socket | None = None

    def exchange(self, data: bytes) -> wire.Reply:
        if (sock := self.sock) is None:
            raise ConnectionError("The connection was closed.")
        sock.sendall(data)
        received = bytearray(sock.recv(65536))
        while len(received) < wire.LENGTH.size or len(received) < wire.LENGTH.size + _size(
            received
        ):
            if not (more := sock.recv(2**20)):
                raise ConnectionError("The server closed the connection.")
            received += more
        return _decode_reply(memoryview(received)[wire.LENGTH.size :])

    def hang_up(self) -> None:
        sock, self.sock = self.sock, None
        if sock is not None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is reading.
            sock.close()


def _size(received: bytearray) -> int:
    (size,) = wire.LENGTH.unpack_from(received)
    if received.startswith(b"HTTP") or size > _LARGEST_REPLY:
        raise ConfigurationError("Something answers there, but it is no PolicyServer.")
    return int(size)


class ConnectionPool:
    """Thread-safe. Each thread that is waiting for the server has a connection of its own."""

    def __init__(
        self, address: str, token: str | None, tls: ssl.SSLContext | None, retry_timeout_s: float
    ) -> None:
        try:
            parts = urlsplit(address if "://" in address else f"http://{address}")
            if not (parts.hostname and parts.port and parts.scheme in ("http", "https")):
                raise ValueError("it needs a host and a port")
        except (ValueError, TypeError) as error:
            raise ConfigurationError(
                f"The address is {address!r}, but {error}. Pass one like 'http://127.0.0.1:9900'."
            ) from None
        self._first = self._place = parts.hostname, parts.port
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)
        self._retry_timeout_s = retry_timeout_s
        self._hello = wire.Hello(secrets.token_hex(16), token or "")
        self._welcome: wire.Welcome | None = None
        self._channels = [_Channel(number) for number in range(wire.MAX_CHANNELS)]
        self._idle: queue.LifoQueue[_Channel] = queue.LifoQueue()
        for channel in reversed(self._channels):
            self._idle.put(channel)
        self._placing = threading.Lock()
        self._closed = threading.Event()

    def welcome(self) -> wire.Welcome:
        """Connects, if it has not yet."""
        with self._placing:
            if self._welcome is None:
                self.request(None)
        assert self._welcome is not None
        return self._welcome

    def request(self, calls: list[Any] | None, *, may_retry: bool = True) -> wire.Reply:
        """Tries until ``retry_timeout_s`` has passed since the first failure."""
        channel = self._idle.get()
        try:
            data = b"" if calls is None else self._frame(channel, calls)
            reply = self._persist(channel, data, self._retry_timeout_s * may_retry)
        except BaseException:  # Ctrl-C too: the next caller must not get this one's reply.
            channel.hang_up()
            raise
        finally:
            self._idle.put(channel)
        if reply.error is not None:
            channel.hang_up()
            raise reply.error.as_exception()
        return reply

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.hang_up()

    def _frame(self, channel: _Channel, calls: list[Any]) -> bytes:
        data = wire.frame(wire.Request(calls, "", channel.number, next(channel.seq)))
        if self._welcome and len(data) > (limit := self._welcome.limits.message_bytes):
            raise BadRequest(
                f"The call takes {len(data):,} bytes, and the server's limit is {limit:,}. "
                "Raise its limits={'message_bytes': ...}."
            )
        return data

    def _persist(self, channel: _Channel, data: bytes, timeout_s: float) -> wire.Reply:
        deadline, pause_s = None, 0.0
        while not self._closed.is_set():
            try:
                if channel.sock is None:
                    self._connect(channel)
                    deadline = None  # The server is there; only this connection failed before.
                return channel.exchange(data) if data else wire.Reply()
            except ssl.SSLCertVerificationError as error:
                raise ConfigurationError(
                    f"The server's certificate is not trusted: {error}"
                ) from error
            except OSError as error:
                channel.hang_up()
                deadline = deadline or time.monotonic() + timeout_s
                if time.monotonic() >= deadline and not self._closed.is_set():
                    host, port = self._place
                    raise ServerUnreachable(
                        f"No server has answered at {host}:{port} for {timeout_s:g} s: {error}"
                    ) from error
                if isinstance(error, ConnectionRefusedError):
                    self._place = self._first  # Its runner is gone, and so are its episodes.
                self._closed.wait(min(pause_s, max(0.0, deadline - time.monotonic())))
                pause_s = min(2 * pause_s + 0.005, _LONGEST_PAUSE_S)
        raise EnvClosed("The client was closed.")

    def _connect(self, channel: _Channel) -> None:
        sock = channel.sock = socket.create_connection(self._place, _CONNECT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(sock)
        if self._tls is not None:
            sock = channel.sock = self._tls.wrap_socket(sock, server_hostname=self._first[0])
        reply = channel.exchange(wire.MAGIC + wire.frame(self._hello))
        if reply.error is not None:
            raise reply.error.as_exception()
        sock.settimeout(None)
        welcome = msgspec.convert(reply.outcomes[0].result, wire.Welcome)
        if self._welcome is not None and welcome.spaces != self._welcome.spaces:
            raise ConfigurationError("The server has come back with other spaces.")
        self._hello.is_placed = True
        if welcome.use_instead is None:
            self._welcome = welcome
            return
        channel.hang_up()
        host, port = welcome.use_instead
        self._place = host or self._first[0], port
        self._connect(channel)
