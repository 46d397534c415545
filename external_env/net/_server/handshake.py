"""What the two transports share: who may come in, and what a new client is told."""

import asyncio
import itertools
import secrets
from typing import Any

import msgspec

from external_env.errors import Unauthorized
from external_env.net._server.handler import RequestHandler
from external_env.net._server.tasks import Task
from external_env.net._wire import protocol as wire


class Handshake:
    def __init__(self, handler: RequestHandler, welcome: wire.Welcome, token: str | None) -> None:
        self.handler = handler
        self.connections: dict[asyncio.Transport, asyncio.TimerHandle] = {}
        """Each with the alarm that cuts it off unless it is admitted."""
        self._welcome, self._token = welcome, token
        self._arrivals = itertools.count()

    def admit(self, token: str, transport: Any) -> None:
        given = token.encode(errors="replace")
        if self._token is not None and not secrets.compare_digest(given, self._token.encode()):
            raise Unauthorized("The server needs its token. Pass token=..., or a Bearer header.")
        if alarm := self.connections.get(transport):
            alarm.cancel()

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
