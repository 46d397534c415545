"""One port for HTTP and for binary connections, served by an event loop on a thread of its own."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web

from external_env.errors import BadRequest, ExternalEnvError
from external_env.net import http_api
from external_env.net import protocol as wire
from external_env.net.connection import keep_alive
from external_env.net.reception import Reception

# A connection that has made no valid request by then only takes up a place.
_HANDSHAKE_S = 10.0
_FAREWELL_S = 2.0


class Listener:
    """Serves on a socket that is bound already, from construction until ``close``."""

    def __init__(
        self,
        sock: socket.socket,
        reception: Reception,
        tls: ssl.SSLContext | None,
        client_timeout_s: float,
    ) -> None:
        self._reception = reception
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run,
            args=(sock, tls, client_timeout_s),
            name="external-env: server",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Closed before.
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self, *arguments: Any) -> None:
        with contextlib.closing(self._loop) as loop:
            loop.run_until_complete(self._serve(*arguments))
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            loop.run_until_complete(asyncio.wait([*tasks, loop.create_task(asyncio.sleep(0))]))
            loop.run_until_complete(loop.shutdown_default_executor())

    async def _serve(
        self, sock: socket.socket, tls: ssl.SSLContext | None, timeout_s: float
    ) -> None:
        reception, dispatcher = self._reception, self._reception.dispatcher
        http = web.AppRunner(
            http_api.application(reception), access_log=None, auto_decompress=False
        )
        await http.setup()
        assert http.server is not None
        make_http = http.server

        def binary() -> asyncio.Protocol:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._converse)

        server = await self._loop.create_server(
            lambda: Connection(reception, binary, make_http),
            sock=sock,
            backlog=dispatcher.limits.connections,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_S if tls else None,
        )
        while not self._stop.is_set():
            dispatcher.drop_silent_clients(timeout_s)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), min(1.0, timeout_s / 4))
        server.close()
        deadline = self._loop.time() + _FAREWELL_S  # Waiting calls are being told of the end.
        while not dispatcher.is_idle and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0)
        for transport in list(reception.connections):
            transport.abort()
        await http.cleanup()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def receive(kind: Any, limit: int) -> Any:
            (size,) = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
            if size > limit:
                raise BadRequest(f"The message has {size:,} bytes, and the limit is {limit:,}.")
            return wire.decode(await reader.readexactly(size), kind, binary=True)

        reception, dispatcher = self._reception, self._reception.dispatcher
        with contextlib.ExitStack() as stack:
            stack.callback(writer.close)
            stack.enter_context(contextlib.suppress(OSError, EOFError, asyncio.CancelledError))
            try:
                if await reader.readexactly(len(wire.MAGIC)) != wire.MAGIC:
                    raise BadRequest(f"This server speaks protocol version {wire.VERSION}.")
                hello = await receive(wire.Hello, wire.MAX_HANDSHAKE_BYTES)
                reception.admit(hello.token, writer.transport)
                dispatcher.enter(hello.client)
                stack.callback(dispatcher.leave, hello.client)
                welcome = await reception.welcome(hello.is_placed)
                writer.write(wire.frame(wire.Reply([wire.Outcome(welcome)])))
                while True:
                    request = await receive(wire.Request, dispatcher.limits.message_bytes)
                    request.client = request.client or hello.client
                    writer.write(wire.frame(await dispatcher.handle(request, binary=True)))
                    await writer.drain()
            except ExternalEnvError as error:
                dispatcher.failures[error.code] += 1
                writer.write(wire.frame(wire.Reply(error=wire.Failure.of(error))))


@dataclass(eq=False)
class Connection(asyncio.Protocol):
    """Counts a connection, and hands it to one of two protocols by its first byte."""

    reception: Reception
    make_binary: Callable[[], asyncio.Protocol]
    make_http: Callable[[], asyncio.Protocol]
    _inner: asyncio.Protocol | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        connections = self.reception.connections
        if len(connections) >= self.reception.dispatcher.limits.connections:
            self.reception.dispatcher.failures["too_many_connections"] += 1
            self._transport.abort()
            return
        keep_alive(transport.get_extra_info("socket"))
        alarm = asyncio.get_running_loop().call_later(_HANDSHAKE_S, self._transport.abort)
        connections[self._transport] = alarm

    def data_received(self, data: bytes) -> None:
        if self._inner is None:
            self._inner = self.make_binary() if data[0] == wire.MAGIC[0] else self.make_http()
            self._inner.connection_made(self._transport)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return None if self._inner is None else self._inner.eof_received()

    def pause_writing(self) -> None:
        if self._inner is not None:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        if self._inner is not None:
            self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        if alarm := self.reception.connections.pop(self._transport, None):
            alarm.cancel()
        if self._inner is not None:
            self._inner.connection_lost(error)
