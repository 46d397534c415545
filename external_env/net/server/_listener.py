"""One port for HTTP and for binary connections, served by an event loop on a thread of its own."""

import asyncio
import contextlib
import json
import logging
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web

from external_env.net._wire import protocol as wire
from external_env.net._wire.sockets import keep_alive
from external_env.net.server import _http_api
from external_env.net.server._binary import BinaryConnection
from external_env.net.server._handshake import Connection, Handshake

# A connection that has made no valid request by then only takes up a place.
_HANDSHAKE_S = 10.0
_CLOSING_S = 2.0
_NOT_RLLINK = (
    "A client spoke RLlib's RLlink protocol, which this server does not. Use external_env's "
    'PolicyClient with inference_mode="local", or the HTTP protocol.'
)
_RLLINK_REPLY = json.dumps({"type": "ERROR", "message": _NOT_RLLINK}).encode()

_log = logging.getLogger(__name__)
# So many connections beyond the limit are heard, to answer a health check or to say why not.
_SPARE_CONNECTIONS = 128
# The system notices a peer that has vanished, so an idle connection may stay.
_KEEPALIVE_S = 365 * 86_400.0


class Listener:
    """Serves on a socket that is bound already, from construction until ``close``."""

    def __init__(
        self,
        sock: socket.socket,
        handshake: Handshake,
        tls: ssl.SSLContext | None,
        client_timeout_s: float,
    ) -> None:
        self._handshake, self._closing_s = handshake, _CLOSING_S
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run,
            args=(sock, tls, client_timeout_s),
            name="external-env: server",
            daemon=True,
        )
        self._thread.start()

    def close(self, *, answers_waiting: bool = True) -> None:
        self._closing_s = _CLOSING_S * answers_waiting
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
        handshake, handler = self._handshake, self._handshake.handler
        http = web.AppRunner(
            _http_api.application(handshake),
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=_KEEPALIVE_S,
        )
        await http.setup()
        assert http.server is not None
        make_http = http.server

        server = await self._loop.create_server(
            lambda: _Connection(handshake, make_http),
            sock=sock,
            backlog=handler.limits.connections,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_S if tls else None,
        )
        while not self._stop.is_set():
            handler.clients.drop_silent(timeout_s)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), min(1.0, timeout_s / 4))
        server.close()
        deadline = self._loop.time() + self._closing_s  # Waiting calls are getting their errors.
        while not handler.is_idle and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0)
        for transport in list(handshake.connections):
            transport.abort()
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()  # Or aiohttp would wait for the requests that are still unanswered.
        await http.cleanup()


@dataclass(eq=False)
class _Connection(asyncio.Protocol):
    """Counts a connection, and hands it to one of two protocols by its first byte."""

    handshake: Handshake
    make_http: Callable[[], asyncio.Protocol]
    _inner: asyncio.Protocol | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        connections = self.handshake.connections
        if len(connections) >= self.handshake.handler.limits.connections + _SPARE_CONNECTIONS:
            self.handshake.handler.failures["too_many_connections"] += 1
            self._transport.abort()
            return
        keep_alive(transport.get_extra_info("socket"))
        alarm = asyncio.get_running_loop().call_later(_HANDSHAKE_S, self._transport.abort)
        connections[self._transport] = Connection(alarm)

    def data_received(self, data: bytes) -> None:
        if self._inner is None and len(data) >= 8 and data[:8].isdigit():  # RLlink's length.
            _log.warning(_NOT_RLLINK)
            self._transport.write(b"%08d%s" % (len(_RLLINK_REPLY), _RLLINK_REPLY))
            self._transport.close()
            return
        if self._inner is None:
            is_binary = data[0] == wire.MAGIC[0]
            if connection := self.handshake.connections.get(self._transport):
                connection.link.is_binary = is_binary
            self._inner = BinaryConnection(self.handshake) if is_binary else self.make_http()
            self._inner.connection_made(self._transport)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        if connection := self.handshake.connections.get(self._transport):
            connection.link.hang_up()
        return None if self._inner is None else self._inner.eof_received()

    def pause_writing(self) -> None:
        if self._inner is not None:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        if self._inner is not None:
            self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.handshake.forget(self._transport)
        if self._inner is not None:
            self._inner.connection_lost(error)
