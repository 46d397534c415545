"""Decides which steps make up each batch. It takes no lock."""

import enum
import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from external_env._core.buffer import RolloutBuffer
from external_env._core.records import EpisodePart, EpisodeState, Event, Fragment, Trajectory
from external_env._spaces.spaces import ONLY_AGENT

_log = logging.getLogger(__name__)


class Unit(enum.Enum):
    STEPS = enum.auto()
    """Exactly so many steps, over all episodes together."""
    STEPS_IN_WHOLE_EPISODES = enum.auto()
    """Ended episodes, until they hold at least so many steps."""
    EPISODES = enum.auto()
    """Exactly so many ended episodes."""


@dataclass(frozen=True, slots=True)
class BatchSize:
    """How much one batch holds."""

    amount: int
    unit: Unit


@dataclass(frozen=True, slots=True)
class BatchRules:
    """What a runner wants of every batch."""

    keeps: Collection[bool] = (True,)
    """The values of ``training_enabled`` whose episodes go into batches."""
    counts_agent_steps: bool = False
    """Whether sizes are in agent steps instead of env steps. With one agent they are the same."""
    is_evaluation: bool = False


class Batcher:
    """Holds the ready steps until they are taken. Each leaves once, in its episode's order.

    An episode is stale if the policy first acted in it under earlier weights. Evaluation, and any
    batch that is sized in episodes, judges the present weights, so it leaves such episodes out.
    """

    def __init__(self, buffer: RolloutBuffer, rules: BatchRules, has_many_agents: bool) -> None:
        self.missing = 0
        """How much the expected batch still lacks. It is 0 while no batch is expected."""
        self.weights_epoch = 0
        self.num_taken = self.num_discarded = 0
        """How many steps have left in batches, and how many were dropped instead."""
        self._buffer, self._rules, self._has_many_agents = buffer, rules, has_many_agents
        self._keeps = rules.keeps
        self._size: BatchSize | None = None
        self._counts_steps = False
        # How many steps each episode has waiting, in the batch's unit. The oldest comes first.
        self._waiting: OrderedDict[EpisodeState, int] = OrderedDict()
        self._num_waiting = 0
        # With many agents: whose each waiting step is, and whether it counts towards the size.
        self._agent_steps: dict[EpisodeState, list[tuple[Trajectory, bool]]] = {}
        self._ended: dict[EpisodeState, None] = {}
        self._ended_without_steps: list[EpisodePart] = []
        self._passed_over: dict[EpisodeState, int] = {}

    def expect(self, size: BatchSize | None) -> None:
        """Sets ``missing`` for a batch of this size."""
        self._size, self._counts_steps = size, size is not None and size.unit is Unit.STEPS
        if size is None:
            self.missing = 0
        elif self._counts_steps:
            self.missing = size.amount - self._num_waiting
        else:
            self.missing = size.amount - sum(self._worth(each, size) for each in self._ended)

    def add_actions(self, trajectories: Sequence[Trajectory]) -> None:
        """Takes the step that the policy's latest action has made final in each trajectory."""
        held_back, waiting, keeps = self._buffer.held_back, self._waiting, self._keeps
        has_agents, count = self._has_many_agents, 0
        for trajectory in trajectories:
            episode = trajectory.episode
            if episode.weights_epoch is None:
                episode.weights_epoch = self.weights_epoch
            if trajectory.num_actions <= held_back:
                continue
            if episode.training_enabled not in keeps or (has_agents and held_back > 1):
                self._add(trajectory, trajectory.num_ready + 1)
                continue
            # The usual case, which ``_add`` would handle alike but more slowly.
            trajectory.num_ready += 1
            counts = True
            if has_agents:
                flag = trajectory.completes_env_step
                self._agent_steps.setdefault(episode, []).append((trajectory, flag))
                counts = flag or self._rules.counts_agent_steps
            waiting[episode] = waiting.get(episode, 0) + counts
            count += counts
        self._num_waiting += count
        self.missing -= count * self._counts_steps

    def add_event(self, event: Event) -> None:
        """Takes the steps that a logged action or a last observation has made final."""
        event.trajectory.is_all_ready = event.ending is not None
        self._add(event.trajectory, event.num_final)

    def keeps(self, episode: EpisodeState) -> bool:
        return episode.training_enabled in self._keeps and episode.failure is None

    def end(self, episode: EpisodeState) -> None:
        if episode in self._waiting:
            self._ended[episode] = None
            if self._size is not None and not self._counts_steps:
                self.missing -= self._worth(episode, self._size)
        elif episode.length and self.keeps(episode):
            self._ended_without_steps.append(EpisodePart(episode, [], 0, is_last=True))

    def discard(self, episode: EpisodeState) -> None:
        """Drops the steps that an episode has waiting."""
        if episode in self._waiting:
            self.num_discarded += self._waiting[episode]
            for fragment in self._cut(episode, None).fragments:
                self._buffer.release(fragment.trajectory)
            self.expect(self._size)

    def count_untaken(self, coming: Sequence[Event]) -> int:
        """Returns how many steps are waiting, with those that these events will make ready."""
        finals = {e.trajectory: e.num_final for e in coming if self.keeps(e.trajectory.episode)}
        return self._num_waiting + sum(final - own.num_ready for own, final in finals.items())

    def is_stale(self, episode: EpisodeState) -> bool:
        return episode.weights_epoch not in (None, self.weights_epoch)

    def discard_stale(self, size: BatchSize) -> list[EpisodeState]:
        """Drops and returns the ended stale episodes that no later batch is going to take.

        On a training runner they wait for a batch that is sized in steps, unless they have
        already waited through a change of the weights.
        """
        if not self._leaves_out_stale(size):
            return []
        dropped = []
        for episode in filter(self.is_stale, list(self._ended)):
            since = self._passed_over.setdefault(episode, self.weights_epoch)
            if self._rules.is_evaluation or since != self.weights_epoch:
                self.discard(episode)
                dropped.append(episode)
        if dropped and not self._rules.is_evaluation:
            _log.warning(
                "%d episodes that began under earlier weights were dropped, because every batch "
                "since has been sized in episodes. Size batches in steps to train on them.",
                len(dropped),
            )
        return dropped

    def take(self, size: BatchSize) -> list[EpisodePart]:
        """Removes one batch, or as much of one as there is. The fragments are not yet gathered."""
        before = self._num_waiting
        parts = self._take(size)
        self.num_taken += before - self._num_waiting
        return parts

    def _take(self, size: BatchSize) -> list[EpisodePart]:
        parts, self._ended_without_steps = self._ended_without_steps, []
        missing = size.amount
        if size.unit is Unit.STEPS:
            while missing > 0 and self._waiting:
                episode = next(iter(self._waiting))
                limit = missing if self._waiting[episode] >= missing else None
                missing -= self._waiting[episode]
                parts.append(self._cut(episode, limit))
            return parts
        for episode in list(self._ended):
            if missing > 0 and not (self._leaves_out_stale(size) and self.is_stale(episode)):
                missing -= self._worth(episode, size)
                parts.append(self._cut(episode, None))
        return parts

    def _add(self, trajectory: Trajectory, num_ready: int) -> None:
        episode, steps = trajectory.episode, range(trajectory.num_ready, num_ready)
        trajectory.num_ready = num_ready
        if not self.keeps(episode):
            trajectory.num_sampled = num_ready
        if not (steps and self.keeps(episode)):
            self._buffer.release(trajectory)
            return
        count = len(steps)
        if self._has_many_agents:
            flags = [self._buffer.completes_env_step(trajectory, step) for step in steps]
            self._agent_steps.setdefault(episode, []).extend((trajectory, each) for each in flags)
            count = count if self._rules.counts_agent_steps else sum(flags)
        self._waiting[episode] = self._waiting.get(episode, 0) + count
        self._num_waiting += count
        self.missing -= count * self._counts_steps

    def _leaves_out_stale(self, size: BatchSize) -> bool:
        return size.unit is Unit.EPISODES or (
            self._rules.is_evaluation and size.unit is Unit.STEPS_IN_WHOLE_EPISODES
        )

    def _worth(self, episode: EpisodeState, size: BatchSize) -> int:
        """Returns how much an ended episode adds to a batch of whole episodes."""
        if self.is_stale(episode) and self._leaves_out_stale(size):
            return 0
        return 1 if size.unit is Unit.EPISODES else self._waiting[episode]

    def _cut(self, episode: EpisodeState, limit: int | None) -> EpisodePart:
        """Takes an episode's oldest steps, up to ``limit`` in the batch's unit."""
        count = self._waiting[episode] if limit is None else limit
        if self._has_many_agents:
            sizes, length = self._cut_agent_steps(episode, limit)
            is_spent = episode not in self._agent_steps
        else:
            sizes, length = {episode.trajectories[ONLY_AGENT]: count}, count
            is_spent = count == self._waiting[episode]
        self._waiting[episode] -= count
        self._num_waiting -= count
        fragments = []
        for trajectory, size in sizes.items():
            start = trajectory.num_sampled
            stop = trajectory.num_sampled = start + size
            is_end = trajectory.is_all_ready and stop == trajectory.length
            fragments.append(
                Fragment(trajectory, start, stop, trajectory.ending if is_end else None)
            )
        is_last = is_spent and episode in self._ended
        if is_spent:
            del self._waiting[episode]
        if is_last:
            del self._ended[episode]
            self._passed_over.pop(episode, None)
        return EpisodePart(episode, fragments, length, is_last)

    def _cut_agent_steps(
        self, episode: EpisodeState, limit: int | None
    ) -> tuple[dict[Trajectory, int], int]:
        """Returns how many steps each agent gives up, and how many env steps that makes."""
        steps = self._agent_steps.pop(episode)
        size = len(steps) if limit is None else limit
        if limit is not None and not self._rules.counts_agent_steps:
            ends = (place for place, (_, counts) in enumerate(steps, 1) if counts)
            size = next(itertools.islice(ends, limit - 1, None))
        if steps[size:]:
            self._agent_steps[episode] = steps[size:]
        taken = steps[:size]
        return Counter(owner for owner, _ in taken), sum(counts for _, counts in taken)
