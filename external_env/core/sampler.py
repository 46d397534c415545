"""The loop inside every runner's ``sample()``: serve the callers until a batch is full."""

from collections.abc import Sequence
from typing import NoReturn, Protocol

from external_env.core.batching import Batcher, Quota
from external_env.core.broker import Broker, Notice, Request, describe
from external_env.core.records import Choice, Chunk, End, Episode, Event, Exit, Turn
from external_env.errors import PolicyFailed, ServingFinished


class Consumer(Protocol):
    """A policy, with whatever it keeps for each episode. Called on the sampling thread only.

    Showing it an observation is tentative, since the caller may stop waiting or the policy may
    raise. Each event given to ``decide`` or ``conclude`` is later confirmed or retracted.
    """

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        """One forward pass, over different agents' turns. A logged choice is returned as is."""

    def conclude(self, exit_: Exit) -> None:
        """Sees an agent's last observation, if there is one."""

    def confirm(self, events: Sequence[Event]) -> None:
        """These events have happened."""

    def retract(self, event: Turn | Exit) -> None:
        """This event has not happened, however far it got."""

    def keeps(self, episode: Episode) -> bool:
        """Whether this episode's steps belong in batches."""


class Sampler:
    def __init__(
        self, broker: Broker, consumer: Consumer, counts_agent_steps: bool = False
    ) -> None:
        self._broker = broker
        self._consumer = consumer
        self._batcher = Batcher(counts_agent_steps)

    def sample(self, quota: Quota, timeout_s: float | None = None) -> list[Chunk]:
        """Blocks until the quota is filled, or serving has finished and less is left.

        Returns nothing after ``timeout_s``. Steps gathered before a time-out or an error stay here
        for the next call.
        """
        try:
            is_full = self.gather(quota, timeout_s)
        except ServingFinished:
            if rest := self._batcher.take(quota):
                return rest
            raise
        return self._batcher.take(quota) if is_full else []

    def gather(self, quota: Quota, timeout_s: float | None = None) -> bool:
        """Serves the callers until the quota could be filled. False after a time-out or a nudge."""
        deadline = None if timeout_s is None else self._broker.clock() + timeout_s
        while not self._batcher.can_fill(quota):
            work = self._broker.peek(deadline)
            if work is None:
                return False
            if isinstance(work, list):
                self._serve(work)
            else:
                self._absorb(work)
        return True

    def _serve(self, requests: list[Request]) -> None:
        turns = [turn for request in requests for turn in request.turns]
        try:
            choices = self._consumer.decide(turns)
        except BaseException as error:
            self._fail(turns, requests, error)
        served: list[Turn] = []
        start = 0
        for request in requests:
            own, start = choices[start : start + len(request.turns)], start + len(request.turns)
            if self._broker.answer(request, own):
                served += request.turns
            else:
                self._retract(request.turns)
        self._commit(served)

    def _absorb(self, notice: Notice) -> None:
        try:
            for event in notice:
                if isinstance(event, Exit):
                    self._consumer.conclude(event)
            if turns := [event for event in notice if isinstance(event, Turn)]:
                self._consumer.decide(turns)
        except BaseException as error:
            self._fail(notice, [], error)
        self._broker.pop(notice)
        self._commit(notice)

    def _fail(
        self, events: Sequence[Event], waiting: list[Request], error: BaseException
    ) -> NoReturn:
        self._retract(events)
        if not isinstance(error, Exception):
            raise error  # Ctrl-C: the requests stay queued for the next sample().
        for request in waiting:
            self._broker.fail(request, error)
        raise PolicyFailed(
            f"In episode {events[0].episode.id!r}, the policy raised {describe(error)}"
        ) from error

    def _retract(self, events: Sequence[Event]) -> None:
        for event in events:
            if not isinstance(event, End):
                self._consumer.retract(event)

    def _commit(self, events: Sequence[Event]) -> None:
        for event in events:
            if self._consumer.keeps(event.episode):
                self._batcher.add(event)
        self._consumer.confirm(events)  # Last, because it runs the user's callbacks.
