"""Cuts the stream of finished steps into batches."""

import dataclasses
import enum
import operator
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from external_env.core.records import Chunk, End, Episode, Event, Exit, Step, Summary

_counts = operator.attrgetter("counts")


class Unit(enum.Enum):
    STEPS = enum.auto()
    """Exactly so many steps, over all episodes together."""
    STEPS_IN_WHOLE_EPISODES = enum.auto()
    """Ended episodes, until they hold at least so many steps."""
    EPISODES = enum.auto()
    """Exactly so many ended episodes."""


@dataclass(frozen=True, slots=True)
class Quota:
    """How much one batch holds."""

    amount: int
    unit: Unit


class Batcher:
    """Holds steps until they are taken. Each leaves once, in its episode's order.

    Quotas are in env steps, unless it ``counts_agent_steps``. With one agent they are the same.
    """

    def __init__(self, counts_agent_steps: bool = False) -> None:
        self._counts_all = counts_agent_steps
        self._steps: OrderedDict[Episode, list[Step]] = OrderedDict()
        self._ended: OrderedDict[Episode, Summary] = OrderedDict()
        self._stepless_endings: list[Chunk] = []
        self._num_steps = 0
        self._num_steps_of_ended = 0

    def add(self, event: Event) -> None:
        if isinstance(event, End):
            self._end(event)
            return
        for step in event.released:
            self._steps.setdefault(event.episode, []).append(step)
            self._num_steps += step.counts or self._counts_all
        if isinstance(event, Exit) and event.completed is None:
            self._mark_last_step(event)

    def can_fill(self, quota: Quota) -> bool:
        if quota.unit is Unit.STEPS:
            return self._num_steps >= quota.amount
        if quota.unit is Unit.EPISODES:
            return len(self._ended) >= quota.amount
        return self._num_steps_of_ended >= quota.amount

    def take(self, quota: Quota) -> list[Chunk]:
        """Removes one batch, or as much of one as there is; one chunk for each episode in it."""
        chunks, self._stepless_endings = self._stepless_endings, []
        missing = quota.amount
        source = self._steps if quota.unit is Unit.STEPS else self._ended
        while missing > 0 and source:
            episode = next(iter(source))
            chunk = self._cut(episode, missing if quota.unit is Unit.STEPS else None)
            chunks.append(chunk)
            missing -= 1 if quota.unit is Unit.EPISODES else self._count(chunk.steps)
        return chunks

    def _mark_last_step(self, exit_: Exit) -> None:
        """An abandoned agent's last step was made before anyone knew that it was the last."""
        steps = self._steps.get(exit_.episode, [])
        for i in reversed(range(len(steps))):
            if steps[i].agent == exit_.agent:
                steps[i] = dataclasses.replace(steps[i], ending=exit_.ending)
                return

    def _end(self, end: End) -> None:
        if steps := self._steps.get(end.episode):
            self._ended[end.episode] = end.summary
            self._num_steps_of_ended += self._count(steps)
        elif end.summary.length:
            self._stepless_endings.append(Chunk(end.episode, (), end.summary))

    def _count(self, steps: Sequence[Step]) -> int:
        return len(steps) if self._counts_all else sum(map(_counts, steps))

    def _cut(self, episode: Episode, limit: int | None) -> Chunk:
        waiting = self._steps[episode]
        size = len(waiting) if limit is None else self._size_of(waiting, limit)
        steps = tuple(waiting[:size])
        del waiting[:size]
        count = self._count(steps)
        self._num_steps -= count
        if episode in self._ended:
            self._num_steps_of_ended -= count
        if waiting:
            return Chunk(episode, steps, None)
        del self._steps[episode]
        return Chunk(episode, steps, self._ended.pop(episode, None))

    def _size_of(self, steps: list[Step], count: int) -> int:
        """How many of the steps make up ``count``."""
        if len(steps) <= count:
            return len(steps)
        for size, step in enumerate(steps, 1):
            count -= step.counts or self._counts_all
            if not count:
                return size
        return len(steps)
