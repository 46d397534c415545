"""A replay buffer of arrays, which hands the new API stack's learner a ready batch."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from external_env.rllib.runners.actions import ACTION_LOGGED

_SUCCESSOR = "successor"
_NONE = -1

WouldTake = Callable[[Any, np.ndarray], Any]


class _Ring:
    """One policy's latest steps. Step number ``n`` is in row ``n % capacity``."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._columns: Any = None
        self._last_of_open: dict[Hashable, int] = {}

    def add(self, key: Hashable, chunk: Any) -> None:
        """Takes consecutive steps of one agent, which follow the last ones with this key."""
        size, observations = len(chunk), chunk.get_observations()
        numbers = self._count + np.arange(size)
        is_logged = np.zeros(size, bool)
        if ACTION_LOGGED in chunk.extra_model_outputs:
            is_logged = np.asarray(chunk.get_extra_model_outputs(ACTION_LOGGED), bool)
        new = {
            Columns.OBS: tree.map_structure(lambda each: each[:-1], observations),
            Columns.NEXT_OBS: tree.map_structure(lambda each: each[1:], observations),
            Columns.ACTIONS: chunk.get_actions(),
            Columns.REWARDS: np.asarray(chunk.get_rewards(), np.float32),
            Columns.TERMINATEDS: (numbers == numbers[-1]) & chunk.is_terminated,
            # A return of several steps stops before a logged action, which the policy may not take.
            _SUCCESSOR: np.append(np.where(is_logged[1:], _NONE, numbers[1:]), _NONE),
        }
        self._make_room(new, self._count + size)
        rows = numbers % self._capacity
        tree.map_structure(lambda column, part: column.__setitem__(rows, part), self._columns, new)
        self._count += size
        oldest, before = self._count - self._capacity, self._last_of_open.pop(key, _NONE)
        if before >= max(oldest, 0) and not is_logged[0]:
            self._columns[_SUCCESSOR][before % self._capacity] = numbers[0]
        if not chunk.is_done:
            self._last_of_open[key] = self._count - 1
        while self._last_of_open and next(iter(self._last_of_open.values())) < oldest:
            del self._last_of_open[next(iter(self._last_of_open))]

    def sample(
        self, size: int, n_step: int, gamma: float, would_take: WouldTake, rng: np.random.Generator
    ) -> SampleBatch:
        columns = self._columns
        first = last = rng.integers(min(self._count, self._capacity), size=size)
        rewards, lengths = columns[Columns.REWARDS][first], np.ones(size, np.float32)
        for steps in range(1, n_step):
            successors = columns[_SUCCESSOR][last]
            goes_on = (successors != _NONE) & (lengths == steps)
            after = np.where(goes_on, successors % self._capacity, last)
            goes_on &= would_take(
                self._rows(Columns.OBS, after), self._rows(Columns.ACTIONS, after)
            )
            last = np.where(goes_on, after, last)
            rewards += goes_on * np.float32(gamma**steps) * columns[Columns.REWARDS][last]
            lengths += goes_on
        rows = {Columns.OBS: first, Columns.ACTIONS: first}
        rows |= {Columns.NEXT_OBS: last, Columns.TERMINATEDS: last}
        batch = {name: self._rows(name, at) for name, at in rows.items()}
        weights = np.ones(size, np.float32)
        return SampleBatch(batch, rewards=rewards, n_step=lengths, weights=weights)

    def _rows(self, name: str, rows: np.ndarray) -> Any:
        return tree.map_structure(lambda each: each[rows], self._columns[name])

    def _make_room(self, new: dict[str, Any], count: int) -> None:
        """The arrays double as they fill, since a large capacity is seldom reached."""
        if self._columns is None:
            self._columns = tree.map_structure(lambda each: each[:0], new)
        if len(self._columns[_SUCCESSOR]) < min(count, self._capacity):
            rows = min(2 * count, self._capacity)
            self._columns = tree.map_structure(
                lambda each: np.resize(each, (rows, *each.shape[1:])), self._columns
            )


class TransitionBuffer:
    """Keeps up to ``capacity`` steps for each policy, and draws them all equally often."""

    def __init__(self, capacity: int, seed: int | None) -> None:
        self._capacity, self._rng = capacity, np.random.default_rng(seed)
        self._rings: dict[str, _Ring] = {}

    def add(self, episodes: list[Any]) -> None:
        for episode in episodes:
            for agent, chunk in getattr(episode, "agent_episodes", {None: episode}).items():
                if len(chunk):
                    name = chunk.module_id or DEFAULT_MODULE_ID
                    ring = self._rings.setdefault(name, _Ring(self._capacity))
                    ring.add((episode.id_, agent), chunk if chunk.is_numpy else chunk.to_numpy())

    def sample(self, config: Any, would_take: Callable[..., Any]) -> MultiAgentBatch:
        """Returns a train batch for each policy, by that policy's own ``n_step`` and ``gamma``.

        Args:
            would_take: Takes a policy's id, observations and actions. A return of several steps
                stops before an action for which it gives False.
        """
        size, batches = config.total_train_batch_size, {}
        for name, ring in self._rings.items():
            own = config.get_config_for_module(name)
            n_step = own.n_step if isinstance(own.n_step, int) else self._rng.integers(*own.n_step)
            takes = functools.partial(would_take, name)
            batches[name] = ring.sample(size, n_step, own.gamma, takes, self._rng)
        return MultiAgentBatch(batches, size)
