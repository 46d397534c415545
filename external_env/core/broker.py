"""Where the callers' threads meet the sampling thread. Every lock and wait is in this file.

Calls join one queue, and the sampler works through it in order. What it makes of a single-threaded
loop therefore depends on the calls alone, never on timing. An item stays at the head of the queue
until the sampler settles it, so one that the policy fails on is not lost.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol, cast

from external_env.core.episodes import Episodes
from external_env.core.intake import Call
from external_env.core.play import Observations, Returns
from external_env.core.records import Agent, Choice, Ending, Event, Turn
from external_env.errors import (
    ActionTimeout,
    ConfigurationError,
    EnvClosed,
    ExternalEnvError,
    PolicyFailed,
    ServingFailed,
    ServingFinished,
)

# Ctrl-C may go to any thread. Its handler runs on the main one, but only once that is awake.
_LONGEST_SLEEP_S = 0.25


class Request:
    """Turns for which one caller is waiting. Only the broker sets the outcome."""

    __slots__ = ("call", "on_settled", "outcome", "turns")

    def __init__(self, call: Call, turns: list[Turn], on_settled: Callable[[], object]) -> None:
        self.call = call
        self.turns = turns
        self.on_settled = on_settled
        self.outcome: Sequence[Choice] | BaseException | None = None

    def result(self) -> Iterable[tuple[Turn, Choice]]:
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        return zip(self.turns, self.outcome or (), strict=True)


Notice = tuple[Event, ...]
"""What one call, or one time-out, has made happen in one episode. Nobody waits for it."""


class Witness(Protocol):
    """Hears of every event once it has happened, whether or not anything samples the env."""

    def admit(self) -> None:
        """May raise, to refuse a call."""

    def note(self, events: Sequence[Event]) -> None: ...

    def close(self) -> None: ...


class Broker:
    """Any number of threads may use the callers' methods; one at a time, the sampler's."""

    def __init__(
        self,
        episodes: Episodes,
        *,
        max_backlog: int,
        action_timeout_s: float | None,
        max_policy_lag: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.max_policy_lag = max_policy_lag
        self.slows_callers = True
        """Off where the callers share a thread: they must look at ``has_room`` themselves."""
        self.witness: Witness | None = None
        self._episodes = episodes
        self._max_backlog = max_backlog
        self.action_timeout_s = action_timeout_s
        self._queue: deque[Request | Notice] = deque()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)
        self.is_sampled = self._is_nudged = False
        self._thread: threading.Thread | None = None
        self._closed_because: str | None = None
        self._failure: BaseException | None = None

    @property
    def is_closed(self) -> bool:
        return self._closed_because is not None

    @property
    def has_room(self) -> bool:
        return len(self._queue) < self._max_backlog or self.is_closed

    @property
    def backlog(self) -> int:
        return len(self._queue)

    @property
    def open_episodes(self) -> Collection[Hashable]:
        """To count, and to look ids up in."""
        return cast(Collection[Hashable], self._episodes)

    # The callers' side.

    def start(self, call: Call, training_enabled: bool) -> None:
        with self._lock:
            self._episodes.start(call, training_enabled, self._admit(call))
            self._has_work.notify()  # A sleeping sampler may have an expiry to wake up for now.

    def require(self, call: Call) -> None:
        """Raises unless the env and the episode are open."""
        with self._lock:
            self._admit(call)
            self._episodes.require(call)

    def ask(self, observed: Sequence[tuple[Call, Observations]]) -> Iterable[tuple[Turn, Choice]]:
        """Blocks until the policy has chosen. If it raises, the episodes are as they were."""
        # A bare lock, released with the outcome, is the cheapest way to wake just one thread.
        settled = threading.Lock()
        settled.acquire()
        request = self.submit(observed, settled.release)
        try:
            settled.acquire(timeout=self.action_timeout_s or -1)
        finally:  # Also on KeyboardInterrupt, which must not leave the episodes busy.
            if request.outcome is None:
                self.time_out(request)
        return request.result()

    def submit(
        self, observed: Sequence[tuple[Call, Observations]], on_settled: Callable[[], object]
    ) -> Request:
        """``ask`` without the wait. ``on_settled`` is called once, under our lock."""
        call = observed[0][0]
        with self._lock:
            self._admit(call)
            exits, turns = self._episodes.ask(observed)
            self._notify(exits)
            request = Request(call, turns, on_settled)
            if turns:
                self._queue.append(request)
                self._has_work.notify()
            else:
                request.outcome = ()
                on_settled()
            return request

    def log(self, call: Call, observations: Observations, choices: Mapping[Agent, Choice]) -> None:
        """Blocks only while the backlog is full."""
        with self._lock:
            now = self._admit_when_room(call)
            self._notify(self._episodes.log(call, observations, choices, now))

    def reward(self, call: Call, returns: Returns) -> list[Agent]:
        """Returns the agents that have no action to credit yet."""
        with self._lock:
            return self._episodes.reward(call, returns, self._admit(call))

    def end(self, call: Call, observations: Observations, ending: Ending) -> Sequence[Event]:
        """Blocks only while the backlog is full."""
        with self._lock:
            now = self._admit_when_room(call)
            events = self._episodes.end(call, observations, ending, now)
            self._notify(events)
            return events

    def abandon(self, call: Call, how: str) -> None:
        """Ends the episode as a time-out would, if it is open."""
        with self._lock:
            self._notify(self._episodes.abandon(call, how, self.clock()))

    def close(self, patience_s: float) -> bool:
        """Wakes every waiter. Returns False if ``run()`` is still going after ``patience_s``."""
        self._shut("the env was closed")
        thread = None if self._thread is threading.current_thread() else self._thread
        if thread is not None:
            thread.join(patience_s)
        if self.witness is not None:
            self.witness.close()
        return thread is None or not thread.is_alive()

    # The sampler's side.

    def attach(self, run: Callable[[], object] | None, name: str) -> None:
        """Claims the env for one sampler, and starts ``run`` on a thread of its own."""
        with self._lock:
            if self.is_sampled:
                raise ConfigurationError(
                    f"This {name} is already sampled by another runner. "
                    "Have the env creator build a new one on each call."
                )
            self.is_sampled = True
            if run is not None and not self.is_closed:
                self._thread = threading.Thread(
                    target=self._serve, args=(run,), name=f"external-env: {name}", daemon=True
                )
                self._thread.start()

    def peek(self, deadline: float | None) -> list[Request] | Notice | None:
        """Waits for the oldest item; ``None`` once the deadline has passed, or after a ``nudge``.

        Requests that follow one another come together, for one forward pass. With the queue empty
        for good, raises ``ServingFailed`` or ``ServingFinished``.
        """
        with self._lock:
            while True:
                now = self._expire()
                if self._is_nudged or (deadline is not None and now >= deadline):
                    self._is_nudged = False
                    return None
                if self._queue:
                    return self._head()
                if self.is_closed:
                    raise self._why_no_more()
                alarms = [t for t in (deadline, self._episodes.next_expiry()) if t is not None]
                self._has_work.wait(min([now + _LONGEST_SLEEP_S, *alarms]) - now)

    def nudge(self, is_nudged: bool = True) -> None:
        """From any thread: gets the sampler out of ``peek``, now or when it next comes."""
        with self._lock:
            self._is_nudged = is_nudged
            self._has_work.notify()

    def pop(self, notice: Notice) -> None:
        """Settles the notice that ``peek`` gave."""
        with self._lock:
            self._dequeue(notice)

    def answer(self, request: Request, choices: Sequence[Choice]) -> bool:
        """Returns False if the caller has stopped waiting: the actions are never executed."""
        with self._lock:
            if request.outcome is not None:
                return False
            self._episodes.answer(request.turns, choices, self.clock())
            if self.witness is not None:
                self.witness.note(request.turns)
            self._settle(request, choices)
            return True

    def fail(self, request: Request, cause: Exception) -> None:
        error = PolicyFailed(f"{request.call}: the policy raised {describe(cause)}")
        error.__cause__ = cause
        with self._lock:
            self._refuse(request, error)

    # These take the lock themselves.

    def _serve(self, run: Callable[[], object]) -> None:
        try:
            run()
        except BaseException as error:  # SystemExit too: no other thread would hear of it.
            self._shut(f"run() raised {describe(error)}", error)
        else:
            self._shut("run() has returned")

    def _shut(self, because: str, failure: BaseException | None = None) -> None:
        with self._lock:
            if self.is_closed:
                return
            self._closed_because, self._failure = because, failure
            for request in [item for item in self._queue if isinstance(item, Request)]:
                self._refuse(request, EnvClosed(f"{request.call}: {because}."))
            for events in self._episodes.abandon_all(self.clock()):
                self._notify(events)
            if self.witness is not None:
                with suppress(ExternalEnvError):  # close() tries again, and has someone to tell.
                    self.witness.close()
            self._has_work.notify_all()
            self._has_room.notify_all()

    def time_out(self, request: Request) -> None:
        error = ActionTimeout(
            f"{request.call}: no action within action_timeout_s={self.action_timeout_s}; the "
            "trainer is busy or not sampling. The episode is unchanged; ask again, or act "
            "yourself and call log_action()."
        )
        with self._lock:
            self._refuse(request, error)

    # These need the lock held.

    def _admit(self, call: Call) -> float:
        if self._closed_because is not None:
            raise EnvClosed(f"{call}: {self._closed_because}.")
        if self.witness is not None:
            self.witness.admit()
        return self._expire()

    def _admit_when_room(self, call: Call) -> float:
        now = self._admit(call)
        if self.has_room or not self.slows_callers:
            return now
        episode = self._episodes.hold(call)  # Raises at once for a call that could never succeed.
        try:
            self._has_room.wait_for(lambda: self.has_room)
        finally:
            self._episodes.release(episode, self.clock())
            self._has_room.notify()  # This call may yet fail, and leave its place to the next.
        return self._admit(call)

    def _expire(self) -> float:
        now = self.clock()
        if self._episodes.timeout_s is not None:
            for events in self._episodes.expire(now):
                self._notify(events)
        return now

    def _notify(self, events: Sequence[Event]) -> None:
        if events:
            if self.witness is not None:
                self.witness.note(events)
            self._queue.append(tuple(events))
            self._has_work.notify()

    def _dequeue(self, item: Request | Notice) -> None:
        self._queue.remove(item)
        self._has_room.notify()

    def _head(self) -> list[Request] | Notice:
        head = self._queue[0]
        if not isinstance(head, Request):
            return head
        run = itertools.takewhile(lambda item: isinstance(item, Request), self._queue)
        return [item for item in run if isinstance(item, Request)]

    def _refuse(self, request: Request, error: ExternalEnvError) -> None:
        if request.outcome is None:
            self._episodes.withdraw(request.turns, self.clock())
            self._settle(request, error)

    def _settle(self, request: Request, outcome: Sequence[Choice] | BaseException) -> None:
        self._dequeue(request)
        request.outcome = outcome
        request.on_settled()

    def _why_no_more(self) -> ExternalEnvError:
        if self._failure is None:
            return ServingFinished(f"There are no more steps: {self._closed_because}.")
        error = ServingFailed(self._closed_because)
        error.__cause__ = self._failure
        return error


def describe(error: BaseException) -> str:
    """The cause in words: Ray's logs and other processes do not see ``__cause__``."""
    return f"{type(error).__name__}: {error}"
