"""What a server knows of each program that it has started. Such a program is called a guest."""

import secrets
import time
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, cast

from external_env import errors
from external_env._core.collector import Collector
from external_env.net._wire import protocol as wire
from external_env.net.server._clients import Key, Link
from external_env.net.server._endpoint import Endpoint
from external_env.net.server._handler import RequestHandler
from external_env.net.server._handshake import Handshake
from external_env.net.server._tasks import Task
from external_env.net.trainer import Runner

_ACTIONS = (wire.GetAction, wire.GetActions, wire.LogAction, wire.LogSteps)


@dataclass(eq=False)
class Guest:
    """One start of a program. The server's thread writes the fields, and any thread reads them."""

    copy: int
    token: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    has_connected: bool = False
    has_acted: bool = False
    last_refusal: str | None = None
    """Why its latest request was refused, if it was."""
    requests_in_progress: int = 0
    heard_at: float = field(default_factory=time.monotonic)
    episodes: set[Key] = field(default_factory=set)
    abandoned: list[Key] = field(default_factory=list)
    last_calls: list[Any] = field(default_factory=list)
    """The abandons at the end of its latest request. Only those may be put off."""

    @property
    def silent_s(self) -> float:
        """How long it has made no valid call. Waiting for the server does not count."""
        return 0.0 if self.requests_in_progress else time.monotonic() - self.heard_at


class GuestHandler(RequestHandler):
    def __init__(self, collector: Collector, welcome: wire.Welcome) -> None:
        super().__init__(collector, welcome.limits, strict=welcome.strict)
        self.guests: dict[str, Guest] = {}

    @property
    def is_training(self) -> bool:
        """If not, the programs are being checked or evaluated."""
        return self.runner is not None

    def invite(self, copy: int) -> Guest:
        guest = Guest(copy)
        self.guests[guest.token] = guest
        return guest

    def dismiss(self, guest: Guest) -> None:
        """Ends its open episodes as truncated, and takes its token no longer."""
        del self.guests[guest.token]
        for key in sorted(guest.episodes.copy(), key=str):
            self.collector.abandon(key, "was truncated when its program ended")

    def handle(self, request: wire.Request, link: Link) -> Task[wire.Reply]:
        if (guest := cast(Guest | None, link.guest)) is None:  # It has hung up already.
            return wire.Reply(error=wire.Failure("bad_request", "The connection is closed."))
        from_end = reversed(request.calls)
        guest.last_calls = list(takewhile(lambda c: type(c) is wire.AbandonEpisode, from_end))
        if len(guest.last_calls) < len(request.calls):
            self._abandon_now(guest)
        guest.requests_in_progress += 1
        reply = yield from super().handle(request, link)
        failure = reply.error or next((each.error for each in reply.outcomes if each.error), None)
        guest.last_refusal = failure.message if failure else guest.last_refusal
        if failure is None:
            guest.heard_at = time.monotonic()
            if any(type(call) in _ACTIONS for call in request.calls):
                guest.has_acted, guest.last_refusal = True, None
        guest.requests_in_progress -= 1
        return reply

    def _abandon_now(self, guest: Guest) -> None:
        while guest.abandoned:
            key = guest.abandoned.pop(0)
            self.collector.abandon(key, "was abandoned by its client")
            if key not in self.collector.episodes.open:
                self.clients.forget_episode(key)
                guest.episodes.discard(key)

    def _start_episode(self, name: str, call: wire.StartEpisode, link: Link) -> str | int:
        episode_id = super()._start_episode(name, call, link)
        cast(Guest, link.guest).episodes.add(self.clients.key(name, episode_id))
        return episode_id

    def _end_episode(self, name: str, call: wire.EndEpisode, link: Link) -> Task[None]:
        yield from super()._end_episode(name, call, link)
        cast(Guest, link.guest).episodes.discard(self.clients.key(name, call.episode_id))

    def _abandon_episode(self, name: str, call: wire.AbandonEpisode, link: Link) -> Task[None]:
        """Takes effect with the program's next call, or when the program has ended.

        A client abandons its episodes while an error unwinds its program. An evaluation must hear
        of that crash before it takes the episodes for finished.
        """
        yield from self._wait_for_room()
        guest, key = cast(Guest, link.guest), self.clients.key(name, call.episode_id)
        if key in guest.episodes and key not in guest.abandoned:
            guest.abandoned.append(key)
        if not any(call is each for each in guest.last_calls):
            self._abandon_now(guest)

    def _get_policy(self, name: str, call: wire.GetPolicy, link: Link) -> Task[Any]:
        if not self.is_training:
            raise errors.CannotExport(
                "A check or an evaluation chooses each action itself, so the program cannot use "
                'local inference. Pass inference_mode="remote".'
            )
        return (yield from super()._get_policy(name, call, link))


class GuestHandshake(Handshake):
    def admit(self, token: str, transport: Any) -> None:
        given, guests = token.encode(errors="replace"), cast(GuestHandler, self.handler).guests
        for guest in list(guests.values()):
            if secrets.compare_digest(given, guest.token.encode()):
                guest.has_connected = True
                if connection := self.connections.get(transport):
                    connection.link.guest = guest
                return super().admit(token, transport)
        raise errors.Unauthorized(
            "The server needs the token that the program was given in EXTERNAL_ENV_TOKEN."
        )

    def welcome(self, is_placed: bool) -> Task[wire.Welcome]:
        """Each runner has programs of its own, so none is sent on to another."""
        return super().welcome(is_placed=True)


class GuestEndpoint(Endpoint):
    def meet_runner(self, runner: Runner) -> None:
        """It listens only once the programs are started, since nobody else may connect."""
        self._handler.runner = runner
