"""Cuts the stream of finished steps into batches."""

import dataclasses
import enum
from collections import OrderedDict
from dataclasses import dataclass

from external_env.core.records import Chunk, Episode, Step, Summary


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
    """Holds steps until they are taken. Each leaves once, in its episode's order."""

    def __init__(self) -> None:
        self._steps: OrderedDict[Episode, list[Step]] = OrderedDict()
        self._ended: OrderedDict[Episode, Summary] = OrderedDict()
        self._stepless_endings: list[Chunk] = []
        self._num_steps = 0
        self._num_steps_of_ended = 0

    def add(self, step: Step) -> None:
        self._steps.setdefault(step.episode, []).append(step)
        self._num_steps += 1

    def end(self, episode: Episode, summary: Summary) -> None:
        steps = self._steps.get(episode)
        if steps is None:
            self._stepless_endings.append(Chunk(episode, (), summary))
            return
        # An abandoned episode's last step was made before anyone knew that it was the last.
        steps[-1] = dataclasses.replace(steps[-1], ending=summary.ending)
        self._ended[episode] = summary
        self._num_steps_of_ended += len(steps)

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
            limit = missing if quota.unit is Unit.STEPS else None
            chunk = self._cut(next(iter(source)), limit)
            chunks.append(chunk)
            missing -= 1 if quota.unit is Unit.EPISODES else len(chunk.steps)
        return chunks

    def _cut(self, episode: Episode, limit: int | None) -> Chunk:
        waiting = self._steps[episode]
        steps = tuple(waiting[:limit])
        del waiting[:limit]
        self._num_steps -= len(steps)
        if episode in self._ended:
            self._num_steps_of_ended -= len(steps)
        if waiting:
            return Chunk(episode, steps, None)
        del self._steps[episode]
        return Chunk(episode, steps, self._ended.pop(episode, None))
