"""What the two transports share: who may come in, and what a new client is told."""

import asyncio
import itertools
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from external_env.errors import ServerUnreachable, Unauthorized
from external_env.net._wire import protocol as wire
from external_env.net.server._clients import Link
from external_env.net.server._handler import RequestHandler
from external_env.net.server._tasks import Task


@dataclass(eq=False)
class Connection:
    alarm: asyncio.TimerHandle
    """Cuts the connection off unless it is admitted."""
    link: Link = field(default_factory=Link)
    client: str = ""
    """The client that last named itself on this HTTP connection, which keeps it present."""


class Handshake:
    def __init__(self, handler: RequestHandler, welcome: wire.Welcome, token: str | None) -> None:
        self.handler = handler
        self.connections: dict[asyncio.Transport, Connection] = {}
        self._admitted: set[asyncio.Transport] = set()
        self._welcome, self._token = welcome, token
        self._arrivals = itertools.count()

    def admit(self, token: str, transport: Any) -> None:
        given = token.encode(errors="replace")
        if self._token is not None and not secrets.compare_digest(given, self._token.encode()):
            raise Unauthorized("The server needs its token. Pass token=..., or a Bearer header.")
        if transport in self._admitted or transport not in self.connections:
            return
        most = self.handler.limits.connections
        if len(self._admitted) >= most and sum(not t.is_closing() for t in self._admitted) >= most:
            self.handler.failures["too_many_connections"] += 1
            raise ServerUnreachable(
                f"The server has its limit of {most} connections. Close one, or raise "
                "limits={'connections': ...}."
            )
        self._admitted.add(transport)
        self.connections[transport].alarm.cancel()

    def link_of(self, transport: Any, client: str) -> Link:
        """Returns an HTTP request's link. Its client stays present until the connection closes."""
        if (connection := self.connections.get(transport)) is None:
            return Link(has_hung_up=True)
        if client and client != connection.client:
            self._release_client(connection)
            self.handler.clients.enter(client)
            connection.client = client
        return connection.link

    def forget(self, transport: asyncio.Transport) -> None:
        self._admitted.discard(transport)
        if connection := self.connections.pop(transport, None):
            connection.alarm.cancel()
            connection.link.hang_up()
            self._release_client(connection)

    def _release_client(self, connection: Connection) -> None:
        client, connection.client = connection.client, ""
        if client:
            self.handler.clients.leave(client)

    def welcome(self, is_placed: bool) -> Task[wire.Welcome]:
        """Deals new clients out to the group's runners in turn, beginning with this one."""
        runner = self.handler.runner
        if is_placed or runner is None or runner.group_size == 1:
            return self._welcome
        turn = next(self._arrivals)
        published = asyncio.get_running_loop().run_in_executor(None, runner.published)
        yield lambda resume: published.add_done_callback(lambda _: resume())
        places = [None, *(() if published.exception() else published.result())]
        return msgspec.structs.replace(self._welcome, use_instead=places[turn % len(places)])
