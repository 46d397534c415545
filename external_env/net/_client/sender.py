"""Delivers each episode's calls to the server in order, whether or not a caller stays to wait."""

import itertools
import logging
import queue
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from external_env import errors
from external_env._messages import brief
from external_env.net._client.channel import Channel
from external_env.net._client.pool import ConnectionPool
from external_env.net._wire import protocol as wire

# The backlog is what callers have left behind for a server that is slow or away.
BACKLOG_CALLS, BACKLOG_BYTES = 200_000, 2**28
_RECONNECTING_S = 2.0

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Outbox:
    """One episode's calls that the server has not heard yet."""

    episode_id: Hashable
    wire_id: str | int
    messages: list[Any] = field(default_factory=list)
    """Each is a call, or has a method ``to_call``."""
    num_calls: int = 0
    size: int = 0
    sent: float = 0.0
    info_bytes: int = 0
    delivery: "Delivery | None" = None
    """The one that is under way with earlier calls. No other may overtake it."""
    is_started: bool = False
    is_ended: bool = False
    """No more calls will be added."""
    error: BaseException | None = None
    """Why the episode cannot go on."""

    def add(self, message: Any, size: int = 0) -> None:
        self.messages.append(message)
        self.num_calls += 1
        self.size += size

    def take(self) -> list[Any]:
        messages = self.messages
        self.messages, self.num_calls, self.size, self.sent = [], 0, 0, time.monotonic()
        return messages


@dataclass(slots=True, eq=False)
class Delivery:
    """Some outboxes' calls, and after them perhaps requests for actions."""

    outboxes: Sequence[Outbox]
    held: list[tuple[Outbox, Any]]
    requests: Sequence[msgspec.Raw]
    calls: list[msgspec.Raw] | None = None
    channel: Channel | None = None
    outcomes: list[wire.Outcome] = field(default_factory=list)
    error: Exception | None = None
    is_done: bool = False
    is_left: bool = False
    """Its caller no longer waits, so nobody has received its actions."""
    on_response: Callable[["Delivery"], object] | None = None

    @property
    def responses(self) -> list[wire.Outcome]:
        return self.outcomes[len(self.held) :]


class Sender:
    """Any thread may use it. Only the methods that wait take the lock themselves."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool, self._monitor = pool, pool.monitor
        self.outboxes: dict[str | int, Outbox] = {}
        """By wire id, until the server has had an episode's last call."""
        self.server_version = self.lost_episodes = 0
        self.is_full = False
        self._backlog: dict[Outbox, tuple[int, int]] = {}
        """The outboxes that wait for the background, with their calls and bytes."""
        self._backlog_calls = self._backlog_bytes = 0
        self._left: set[Delivery] = set()
        self._is_draining = False

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog or self._left)

    def is_late(self, outbox: Outbox) -> bool:
        return outbox in self._backlog or outbox.delivery in self._left

    def request(
        self,
        outboxes: Sequence[Outbox],
        requests: Sequence[msgspec.Raw],
        until: float,
        on_response: Callable[[Delivery], object] | None,
    ) -> Delivery | None:
        """Sends the outboxes and then the requests. Returns ``None`` if it sent nothing.

        ``on_response`` is called under the lock, before any later call of the episodes can be sent.
        """

        def are_free() -> bool:
            return not any(each.delivery or each in self._backlog for each in outboxes)

        with self._monitor.lock:
            if not (are_free() or self._monitor.wait_for(are_free, until)):
                return None
            if any(each.error for each in outboxes):
                return None
            delivery = self._pack(outboxes, requests)
            delivery.on_response = on_response
        self._deliver(delivery, until, needs_server=True)
        return delivery

    def flush(self, outbox: Outbox, until: float, *, needs_server: bool) -> None:
        """Sends an outbox, and waits as ``Monitor.wait_for`` does. The background does the rest."""
        with self._monitor.lock:
            if self.is_behind or outbox.delivery or not until:
                self.send_later(outbox)
                self._monitor.wait_for(
                    lambda: not (outbox.delivery or outbox in self._backlog),
                    until,
                    needs_server=needs_server,
                )
                return
            delivery = self._pack([outbox], ())
        self._deliver(delivery, until, needs_server=needs_server)

    def send_later(self, outbox: Outbox) -> None:
        self._set_backlog(outbox, (outbox.num_calls, outbox.size))
        self._start_draining()

    def wait_until_delivered(self) -> None:
        """Waits for the backlog: for ``retry_timeout_s``, or briefly if the server is away."""
        monitor = self._monitor
        with monitor.lock, suppress(errors.EnvClosed, errors.ServerUnreachable):
            for seconds, needs_server in (monitor.retry_timeout_s, False), (_RECONNECTING_S, True):
                until = time.monotonic() + seconds
                monitor.wait_for(lambda: not self.is_behind, until, needs_server=needs_server)

    def give_up(self, outbox: Outbox, error: BaseException, *, is_gone: bool = False) -> None:
        """Ends an episode as truncated, unless it ``is_gone`` from the server."""
        is_first, was_ended = outbox.error is None, outbox.is_ended
        outbox.error, outbox.is_ended = outbox.error or error, True
        self.lost_episodes += is_first
        if is_gone:
            outbox.take()
        elif is_first:
            outbox.add(wire.AbandonEpisode(outbox.wire_id))
            self.send_later(outbox)
        if is_first and was_ended and outbox.delivery in self._left:
            _log.warning("Steps of the episode %s are lost: %s", brief(outbox.episode_id), error)
        self._forget_if_finished(outbox)

    def close(self, timeout_s: float) -> None:
        """Ends the open episodes, and waits for as long as the server keeps taking calls."""
        monitor = self._monitor
        with monitor.lock:
            # Only steps that a caller has left behind are worth waiting for a server that is away.
            needs_server = any(self.is_late(o) and not o.error for o in self.outboxes.values())
            for outbox in list(self.outboxes.values()):
                if not outbox.is_ended:
                    outbox.is_ended = True
                    outbox.add(wire.AbandonEpisode(outbox.wire_id))
                    if outbox.delivery is None or outbox.delivery.is_left:
                        self.send_later(outbox)
            try:
                while self.is_behind:
                    count = len(self.outboxes)
                    if not monitor.wait_for(
                        lambda: len(self.outboxes) < count or not self.is_behind,  # noqa: B023
                        time.monotonic() + timeout_s,
                        needs_server=needs_server,
                    ):
                        break
            except errors.ExternalEnvError:
                pass
            if lost := [o for o in self.outboxes.values() if self.is_late(o) and not o.error]:
                self.lost_episodes += len(lost)
                _log.warning(
                    "The client closed with the last calls of %d episodes unsent.", len(lost)
                )
            for outbox in self.outboxes.values():
                outbox.error = outbox.error or errors.EnvClosed("The client was closed.")

    def _pack(self, outboxes: Sequence[Outbox], requests: Sequence[msgspec.Raw]) -> Delivery:
        held = [(outbox, message) for outbox in outboxes for message in outbox.take()]
        delivery = Delivery(outboxes, held, requests)
        for outbox in outboxes:
            outbox.delivery = delivery
        return delivery

    def _deliver(self, delivery: Delivery, until: float, *, needs_server: bool) -> None:
        """Begins on the caller's thread, and hands over to a new one if the reply is not quick."""
        monitor = self._monitor
        try:
            is_quick = self._advance(delivery, until)
        except BaseException:
            with monitor.lock:
                self._leave(delivery)
                monitor.spawn(lambda: self._complete(delivery))
            raise
        with monitor.lock:
            if is_quick:
                self._settle(delivery)
                return
            monitor.spawn(lambda: self._complete(delivery))
            try:
                monitor.wait_for(lambda: delivery.is_done, until, needs_server=needs_server)
            finally:
                if not delivery.is_done:
                    self._leave(delivery)

    def _leave(self, delivery: Delivery) -> None:
        delivery.is_left = True
        self._left.add(delivery)

    def _complete(self, delivery: Delivery) -> None:
        self._advance(delivery, None)
        with self._monitor.lock:
            self._settle(delivery)

    def _advance(self, delivery: Delivery, until: float | None) -> bool:
        """Returns whether it got to the end. Without ``until``, it waits for as long as it must."""
        pool, outcomes = self._pool, delivery.outcomes
        try:
            if delivery.calls is None:
                held = (
                    m if isinstance(m, wire.CallMessage) else m.to_call(o.wire_id)
                    for o, m in delivery.held
                )
                delivery.calls = [*map(pool.encode, held), *delivery.requests]
            while len(outcomes) < len(delivery.calls):
                if delivery.channel is None:
                    delivery.channel = pool.begin(
                        self._next_calls(delivery), may_block=until is None
                    )
                if until is None:
                    reply = pool.finish(delivery.channel)
                elif (quick := pool.try_to_finish(delivery.channel, until)) is None:
                    return False
                else:
                    reply = quick
                delivery.channel = None
                if reply.error is not None:
                    raise reply.error.as_exception()
                outcomes += reply.outcomes
                self.server_version = reply.weights_version
        except queue.Empty:
            return False
        except Exception as error:
            delivery.error = error
        return True

    def _next_calls(self, delivery: Delivery) -> list[msgspec.Raw]:
        """A start goes alone. With steps, a restarted server could take those a second time."""
        assert delivery.calls is not None
        done = len(delivery.outcomes)
        count = self._pool.count_fitting(itertools.islice(delivery.calls, done, None))
        for place, (_, message) in enumerate(delivery.held[done : done + count]):
            if type(message) is wire.StartEpisode:
                count = max(place, 1)
                break
        return delivery.calls[done : done + count]

    def _settle(self, delivery: Delivery) -> None:
        for (outbox, message), outcome in zip(delivery.held, delivery.outcomes, strict=False):
            is_start = type(message) is wire.StartEpisode
            if outcome.error is None:
                outbox.is_started |= is_start
            elif type(message) is not wire.GetAction:  # Nobody wanted that action.
                if is_start and not delivery.is_left:  # Its caller hears of the refusal.
                    outbox.error = explained(outcome.error, [outbox])
                error = explained(outcome.error, [outbox])
                self.give_up(
                    outbox, error, is_gone=is_start or isinstance(error, errors.UnknownEpisode)
                )
        for outbox in delivery.outboxes if delivery.error else ():
            assert delivery.error is not None
            self.give_up(outbox, delivery.error, is_gone=not outbox.is_started)
        if delivery.on_response is not None and not delivery.error:
            delivery.on_response(delivery)
        delivery.is_done = True
        self._left.discard(delivery)
        for outbox in delivery.outboxes:
            outbox.delivery = None
            self._forget_if_finished(outbox)
        if self._backlog:
            self._start_draining()
        self._monitor.changed.notify_all()

    def _forget_if_finished(self, outbox: Outbox) -> None:
        if outbox.is_ended and not (outbox.messages or outbox.delivery):
            self._set_backlog(outbox, None)
            if self.outboxes.get(outbox.wire_id) is outbox:
                del self.outboxes[outbox.wire_id]

    def _set_backlog(self, outbox: Outbox, amount: tuple[int, int] | None) -> None:
        before = (
            self._backlog.pop(outbox, (0, 0))
            if amount is None
            else self._backlog.get(outbox, (0, 0))
        )
        if amount is not None:
            self._backlog[outbox] = amount
        calls, size = amount or (0, 0)
        self._backlog_calls += calls - before[0]
        self._backlog_bytes += size - before[1]
        self.is_full = self._backlog_calls >= BACKLOG_CALLS or self._backlog_bytes >= BACKLOG_BYTES

    def _start_draining(self) -> None:
        if not (self._is_draining or self._monitor.closed.is_set()) and self._next_in_backlog():
            self._is_draining = True
            self._monitor.spawn(self._drain)

    def _next_in_backlog(self) -> Outbox | None:
        return next((each for each in self._backlog if each.delivery is None), None)

    def _drain(self) -> None:
        while True:
            with self._monitor.lock:
                if self._monitor.closed.is_set() or (outbox := self._next_in_backlog()) is None:
                    self._is_draining = False
                    return
                self._set_backlog(outbox, None)
                self._leave(delivery := self._pack([outbox], ()))
            self._complete(delivery)


def explained(failure: wire.Failure, outboxes: Sequence[Outbox]) -> errors.ExternalEnvError:
    """Returns the server's error, with the caller's own id of the episode if that is known."""
    error = failure.as_exception()
    if type(error) is errors.UnknownEpisode:  # It is open here, so the server has known it.
        error = errors.EpisodeEnded(
            f"{failure.message.partition('): ')[0]}): this episode is gone, because the server has "
            "restarted. Begin another with start_episode()."
        )
    meant = [o for o in outboxes if len(outboxes) == 1 or o.wire_id == failure.episode_id]
    error.episode_id = meant[0].episode_id if meant else None
    return error
