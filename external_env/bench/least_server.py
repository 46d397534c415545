"""The least that a Python server can do. It checks nothing, and keeps no steps."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Any, cast

import msgspec
import numpy as np

# A message is far smaller than this, and a client has one under way, so one read has all of it.
_READ_BYTES = 4096


class LeastServer:
    """One asyncio thread decodes requests, runs the network over all that waited, and replies."""

    def __init__(self, choose: Callable[[np.ndarray], list[int]]) -> None:
        self._choose, self._loop = choose, asyncio.new_event_loop()
        self._waiting: list[tuple[asyncio.Transport, list[float]]] = []
        listening = self._loop.create_server(lambda: _LeastConnection(self), "127.0.0.1", 0)
        self.port = self._loop.run_until_complete(listening).sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        if not self._waiting:
            self._loop.call_soon(self._reply)
        self._waiting.append((transport, msgspec.msgpack.decode(data)))

    def _reply(self) -> None:
        (transports, rows), self._waiting = zip(*self._waiting, strict=True), []
        actions = self._choose(np.array(rows, np.float32))
        for transport, action in zip(transports, actions, strict=True):
            transport.write(msgspec.msgpack.encode(action))


class _LeastConnection(asyncio.Protocol):
    def __init__(self, server: LeastServer) -> None:
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._server.add(self._transport, data)


class LeastClient:
    def __init__(self, port: str, *_: Any) -> None:
        self._socket = socket.create_connection(("127.0.0.1", int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def get_action(self, episode: object, observation: np.ndarray) -> Any:
        self._socket.sendall(msgspec.msgpack.encode(observation.tolist()))
        return msgspec.msgpack.decode(self._socket.recv(_READ_BYTES))

    def start_episode(self) -> object:
        return object()

    def log_returns(self, episode: object, reward: float) -> None: ...
    def end_episode(self, episode: object, observation: Any) -> None: ...
