"""One binary connection: a hello, and then requests, one at a time.

The messages are MessagePack, unless the hello is JSON.
"""

import asyncio
from typing import cast

from external_env.errors import BadRequest, ExternalEnvError
from external_env.net._wire import protocol as wire
from external_env.net.server import _tasks
from external_env.net.server._clients import Link
from external_env.net.server._handshake import Handshake
from external_env.net.server._tasks import Task


class BinaryConnection(asyncio.Protocol):
    def __init__(self, handshake: Handshake) -> None:
        self._handshake, self._handler = handshake, handshake.handler
        self._received, self._link = bytearray(), Link(is_binary=True)
        self._client: str | None = None
        """Known once the hello has been accepted."""
        self._has_magic = self._is_busy = self._is_reading = False
        self._is_congested = self._has_eof = self._is_lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if connection := self._handshake.connections.get(self._transport):
            self._link = connection.link

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > self._handler.limits.message_bytes + wire.MAX_HANDSHAKE_BYTES:
            self._transport.pause_reading()
        self._read_messages()

    def eof_received(self) -> bool:
        self._has_eof = True
        self._read_messages()
        return self._transport.can_write_eof()  # The last reply may be still to come.

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        self._read_messages()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_lost = True
        if self._client is not None:
            self._handler.clients.leave(self._client)

    def _read_messages(self) -> None:
        if self._is_reading:  # A request has been answered at once, from within the loop below.
            return
        self._is_reading = True
        try:
            while not (self._is_busy or self._is_congested or self._transport.is_closing()):
                if (message := self._next_message()) is None:
                    self._transport.close() if self._has_eof else self._transport.resume_reading()
                    return
                self._is_busy = True
                _tasks.run(self._answer(message), self._send)
        except BadRequest as error:
            self._send(wire.Reply(error=self._handler.count_failure(error)))
        finally:
            self._is_reading = False

    def _next_message(self) -> bytearray | None:
        received = self._received
        if not self._has_magic:
            if len(received) < len(wire.MAGIC):
                return None
            if not received.startswith(wire.MAGIC):
                raise BadRequest(f"This server speaks protocol version {wire.VERSION}.")
            self._has_magic = True
            del received[: len(wire.MAGIC)]
        if len(received) < wire.LENGTH.size:
            return None
        (size,) = wire.LENGTH.unpack_from(received)
        is_hello = self._client is None
        if size > (
            limit := wire.MAX_HANDSHAKE_BYTES if is_hello else self._handler.limits.message_bytes
        ):
            raise BadRequest(
                f"The message has {size:,} bytes, and the limit is {limit:,}, which the server "
                "sets in limits={'message_bytes': ...}."
            )
        if len(received) < (end := wire.LENGTH.size + size):
            return None
        message = received[wire.LENGTH.size : end]
        del received[:end]
        return message

    def _answer(self, message: bytearray) -> Task[wire.Reply]:
        try:
            if self._client is None:
                self._link.is_binary = not message.startswith(b"{")
                hello = wire.decode(message, wire.Hello, binary=self._link.is_binary)
                return (yield from self._greet(hello))
            request = wire.decode(message, wire.Request, binary=self._link.is_binary)
        except ExternalEnvError as error:
            return wire.Reply(error=self._handler.count_failure(error))
        request.client = request.client or self._client
        return (yield from self._handler.handle(request, self._link))

    def _greet(self, hello: wire.Hello) -> Task[wire.Reply]:
        self._handshake.admit(hello.token, self._transport)
        self._handler.clients.enter(hello.client)
        self._client = hello.client
        return wire.Reply([wire.Outcome((yield from self._handshake.welcome(hello.is_placed)))])

    def _send(self, reply: wire.Reply) -> None:
        self._is_busy = False
        if self._is_lost:
            return
        self._transport.write(wire.frame(reply, binary=self._link.is_binary))
        if reply.error is not None:
            self._transport.close()
        elif self._received or self._has_eof:
            self._read_messages()
