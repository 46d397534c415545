"""A client's binary connections to a server, over which each request is made exactly once."""

import queue
import secrets
import ssl
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from external_env.errors import BadRequest, ConfigurationError, EnvClosed, ServerUnreachable
from external_env.net._client.channel import Channel
from external_env.net._client.waiting import BackgroundCall, Monitor, deadline, timed_out
from external_env.net._wire import protocol as wire

# A caller waits so long for a reply on its own thread, which is faster than handing over.
_QUICK_S = 0.25
_LONGEST_PAUSE_S = 0.25
_LONGEST_SILENCE_S, _SHORTEST_SILENCE_S = 10.0, 0.5
_DEFAULT_PORTS = {"http": 80, "https": 443}
# An upper bound on what a request takes besides its calls.
_ENVELOPE_BYTES = 48

_encode = msgspec.msgpack.Encoder().encode


class ConnectionPool:
    """Thread-safe. Each request that is waiting for the server has a connection of its own.

    After a silence, a request is sent again on a new connection. A server that is only busy
    answers that connection's hello, which is the sign of life, and still makes the calls once.
    """

    def __init__(
        self, address: str, token: str | None, tls: ssl.SSLContext | None, retry_timeout_s: float
    ) -> None:
        scheme, self._first = _parse(address)
        self._place = self._first
        self._tls = tls or (ssl.create_default_context() if scheme == "https" else None)
        self.monitor = Monitor(retry_timeout_s)
        third = retry_timeout_s / 3 or _LONGEST_SILENCE_S
        self.silence_s = min(max(third, _SHORTEST_SILENCE_S), _LONGEST_SILENCE_S)
        self._hello = wire.Hello(secrets.token_hex(16), token or "")
        self._welcome: wire.Welcome | None = None
        self._greeting: BackgroundCall | None = None
        self._num_greeters = 0
        self._channels = [Channel(number) for number in range(wire.MAX_CHANNELS)]
        self._idle: queue.LifoQueue[Channel] = queue.LifoQueue()
        for channel in reversed(self._channels):
            self._idle.put(channel)

    def welcome(self) -> wire.Welcome:
        """Connects, if it has not yet."""
        monitor = self.monitor
        with monitor.lock:
            self._num_greeters += 1
            try:
                while self._welcome is None:
                    if self._greeting is None or self._greeting.is_done:
                        self._greeting = BackgroundCall(
                            monitor, lambda: self.finish(self.begin(None))
                        )
                    job = self._greeting
                    if not monitor.wait_for(lambda: job.is_done, deadline.get()):  # noqa: B023
                        raise timed_out("Connecting")
                    if job.error is not None:
                        raise job.error
                return self._welcome
            finally:
                self._num_greeters -= 1

    def encode(self, call: wire.CallMessage) -> msgspec.Raw:
        """Raises ``BadRequest`` if the call would not fit a request even by itself."""
        data = msgspec.Raw(_encode(call))
        if (size := len(data) + _ENVELOPE_BYTES) > (limit := self._limit):
            raise BadRequest(
                f"The call takes {size:,} bytes, and the server's limit is {limit:,}. "
                "Raise its limits={'message_bytes': ...}."
            )
        return data

    def count_fitting(self, calls: Iterable[msgspec.Raw]) -> int:
        """Returns how many of the first calls fit one request."""
        count, room = 0, self._limit - _ENVELOPE_BYTES
        for call in calls:
            room -= len(call)
            if count and (room < 0 or count == wire.MAX_CALLS):
                break
            count += 1
        return count

    def begin(self, calls: list[Any] | None, *, may_block: bool = True) -> Channel:
        """Gives a request a channel, until its reply. It may raise ``queue.Empty``."""
        channel = self._idle.get(may_block)
        channel.request = b""
        if calls is not None:
            channel.request = wire.frame(wire.Request(calls, "", channel.number, next(channel.seq)))
        channel.begin(channel.request)
        return channel

    def try_to_finish(self, channel: Channel, until: float) -> wire.Reply | None:
        """Returns the reply if it comes quickly. If it does not, ``finish`` must follow."""
        try:
            reply = channel.finish(_QUICK_S, until)
        except TimeoutError:
            return None
        except BaseException as error:  # After Ctrl-C, nobody knows how much was sent or read.
            channel.hang_up()
            if isinstance(error, OSError | ConfigurationError):
                return None
            raise
        return self._release(channel, reply)

    def finish(self, channel: Channel) -> wire.Reply:
        """Tries until there is a reply, or the client is closed. It is for background threads."""
        try:
            reply = self._persist(channel)
        except BaseException:
            channel.hang_up()
            self._idle.put(channel)
            raise
        return self._release(channel, reply)

    def close(self) -> None:
        self.monitor.close()
        for channel in self._channels:
            channel.hang_up()
        self.monitor.join()

    def forget_sockets(self) -> None:
        """Closes a forked process's copies, which leaves the parent's connections as they are."""
        for channel in self._channels:
            if channel.sock is not None:
                channel.sock.close()

    @property
    def _limit(self) -> int:
        assert self._welcome is not None
        return self._welcome.limits.message_bytes

    def _release(self, channel: Channel, reply: wire.Reply) -> wire.Reply:
        if reply.error is not None:
            channel.hang_up()
        self.monitor.note_life()
        self._idle.put(channel)
        return reply

    def _persist(self, channel: Channel) -> wire.Reply:
        monitor, pause_s = self.monitor, 0.0
        while not monitor.closed.is_set():
            is_connected = channel.sock is not None
            try:
                if not is_connected:
                    self._connect(channel)
                    is_connected = True
                    monitor.note_life()
                    channel.begin(channel.request)
                    if monitor.closed.is_set():
                        break
                return channel.finish(self.silence_s) if channel.request else wire.Reply()
            except ssl.SSLCertVerificationError as error:
                raise ConfigurationError(
                    f"The server's certificate is not trusted: {error}"
                ) from error
            except OSError as error:
                channel.hang_up(resets=True)
                if self._welcome is None and isinstance(error, ServerUnreachable):
                    raise  # The server is full, and a new client should hear of that at once.
                if not is_connected:
                    monitor.note_failure("{}:{}: {}".format(*self._place, error))
                if not (channel.request or self._num_greeters):
                    return wire.Reply()
                if isinstance(error, ConnectionRefusedError):
                    self._place = self._first  # Its runner is gone, and so are its episodes.
                monitor.closed.wait(pause_s)
                pause_s = min(2 * pause_s + 0.005, _LONGEST_PAUSE_S)
        raise EnvClosed("The client was closed.")

    def _connect(self, channel: Channel) -> None:
        timeout_s = max(self.silence_s, 1.0)
        channel.connect(self._place, self._tls, self._first[0], timeout_s)
        channel.begin(wire.MAGIC + wire.frame(self._hello))
        reply = channel.finish(timeout_s)
        if reply.error is not None:
            raise reply.error.as_exception()
        welcome = msgspec.convert(reply.outcomes[0].result, wire.Welcome)
        if not set(wire.FEATURES) <= set(welcome.features):
            raise ConfigurationError("The server runs external-env's first release. Upgrade it.")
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


def _parse(address: str) -> tuple[str, tuple[str, int]]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        if not (parts.hostname and port and parts.scheme in ("", *_DEFAULT_PORTS)):
            raise ValueError("it needs a host, and a port or else http:// or https://")
        if parts.path.strip("/") or parts.query or parts.username is not None:
            raise ValueError("this client connects to the port itself, with no path and no user")
    except (ValueError, TypeError) as error:
        raise ConfigurationError(
            f"The address is {address!r}, but {error}. Pass one like 'http://127.0.0.1:9900'."
        ) from None
    return parts.scheme, (parts.hostname, port)
