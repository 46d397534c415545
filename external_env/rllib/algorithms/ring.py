"""One policy's latest steps, as an array for each column."""

import logging
from collections.abc import Callable, Hashable

import numpy as np
from ray.rllib.core.columns import Columns

from external_env.rllib.algorithms.priorities import Priorities

Table = dict[str, np.ndarray]

SUCCESSOR = "successor"
"""The number of the step that a return of several steps goes on with, or ``NO_STEP``."""
NO_STEP = -1

_log = logging.getLogger(__name__)


class Ring:
    """Step number ``n`` is in row ``n % capacity``.

    Args:
        first: The first steps. They are not added, but show what a step takes.
    """

    def __init__(
        self, first: Table, capacity: int, max_bytes: int, alpha: float, beta: float
    ) -> None:
        self._step_bytes = sum(column[:1].nbytes for column in first.values())
        self._capacity, self._count = max(1, min(capacity, max_bytes // self._step_bytes)), 0
        self._is_cut_short = self._capacity < capacity
        self._columns = {name: column[:0] for name, column in first.items()}
        self._last_of_open: dict[Hashable, int] = {}
        self.priorities = Priorities(self._capacity, alpha, beta) if alpha else None

    def __len__(self) -> int:
        return min(self._count, self._capacity)

    def add(self, steps: Table) -> None:
        """Takes steps whose successors count from the first of them."""
        successors = steps[SUCCESSOR]
        steps = steps | {SUCCESSOR: _moved(successors, self._count)}
        rows = (self._count + np.arange(len(successors))) % self._capacity
        self._make_room(self._count + len(rows))
        for name, column in self._columns.items():
            column[rows] = steps[name]
        self._count += len(rows)
        if self.priorities is not None:
            self.priorities.add(rows)

    def add_chunk(self, key: Hashable, steps: Table, *, follows: bool, is_last: bool) -> None:
        """Takes consecutive steps of one agent, which come after the last ones with this key.

        Args:
            follows: Whether a return may go on from those into these.
        """
        first = self._count
        self.add(steps)
        oldest, before = self._count - self._capacity, self._last_of_open.pop(key, NO_STEP)
        if follows and before >= max(oldest, 0):
            self._columns[SUCCESSOR][before % self._capacity] = first
        if not is_last:
            self._last_of_open[key] = self._count - 1
        while self._last_of_open and next(iter(self._last_of_open.values())) < oldest:
            del self._last_of_open[next(iter(self._last_of_open))]

    def latest(self, max_bytes: int) -> Table:
        """Returns as many steps as fit, oldest first, in the form that ``add`` takes."""
        first = self._count - min(len(self), max_bytes // self._step_bytes)
        steps = self.rows(np.arange(first, self._count) % self._capacity)
        return steps | {SUCCESSOR: _moved(steps[SUCCESSOR], -first)}

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns rows, and their importance weights."""
        if self.priorities is not None:
            return self.priorities.draw(size, rng)
        return rng.integers(len(self), size=size), np.ones(size, np.float32)

    def rows(self, rows: np.ndarray) -> Table:
        return {name: column[rows] for name, column in self._columns.items()}

    def returns(
        self,
        first: np.ndarray,
        n_step: int,
        gamma: float,
        would_take: Callable[[np.ndarray, np.ndarray], np.ndarray | bool],
    ) -> Table:
        """Returns the transitions of up to ``n_step`` steps that begin in these rows."""
        columns, last = self._columns, first
        rewards, lengths = columns[Columns.REWARDS][first], np.ones(len(first), np.float32)
        for steps in range(1, n_step):
            successors = columns[SUCCESSOR][last]
            goes_on = (successors != NO_STEP) & (lengths == steps)
            after = np.where(goes_on, successors % self._capacity, last)
            goes_on &= would_take(columns[Columns.OBS][after], columns[Columns.ACTIONS][after])
            last = np.where(goes_on, after, last)
            rewards += goes_on * np.float32(gamma**steps) * columns[Columns.REWARDS][last]
            lengths += goes_on
        rows = {Columns.OBS: first, Columns.ACTIONS: first}
        rows |= {Columns.NEXT_OBS: last, Columns.TERMINATEDS: last}
        transitions = {name: columns[name][at] for name, at in rows.items()}
        return transitions | {Columns.REWARDS: rewards, "n_step": lengths}

    def _make_room(self, count: int) -> None:
        """The arrays double as they fill, since a large capacity is seldom reached."""
        if len(self._columns[SUCCESSOR]) < min(count, self._capacity):
            for name, old in self._columns.items():
                rows = min(2 * count, self._capacity)
                self._columns[name] = np.empty((rows, *old.shape[1:]), old.dtype)
                self._columns[name][: len(old)] = old
        if self._is_cut_short and self._count <= self._capacity < count:
            _log.warning(
                "The replay buffer is full at %s steps, so it now drops the oldest. To keep more, "
                "raise replay_buffer_config.max_bytes.",
                f"{self._capacity:,}",
            )


def _moved(successors: np.ndarray, by: int) -> np.ndarray:
    return np.where(successors == NO_STEP, NO_STEP, successors + by)
