"""Draws a replay buffer's rows in proportion to their priorities (Schaul et al., 2016)."""

import numpy as np

# A draw first picks a block by its sum, and then a row in it.
_BLOCK = 128
_LEAST_ERROR = 1e-6


class Priorities:
    """A row's priority is the size of its last TD error, to the power of ``alpha``."""

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self._alpha, self._beta, self._largest = alpha, beta, 1.0
        self._blocks = np.zeros((-(-capacity // _BLOCK), _BLOCK))
        self._sums, self._least = np.zeros(len(self._blocks)), np.full(len(self._blocks), np.inf)

    def add(self, rows: np.ndarray) -> None:
        """New steps get the largest priority so far, so that each is soon tried."""
        self._set(rows, self._largest)

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        is_finite = np.isfinite(errors)
        priorities = (np.abs(errors[is_finite], dtype=float) + _LEAST_ERROR) ** self._alpha
        self._largest = priorities.max(initial=self._largest)
        self._set(rows[is_finite], priorities)

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns rows, and the importance weights that make up for their odds."""
        blocks = rng.choice(len(self._sums), size, p=self._sums / self._sums.sum())
        ends = self._blocks[blocks].cumsum(1)
        places = (ends <= rng.random((size, 1)) * ends[:, -1:]).sum(1)
        weights = (self._blocks[blocks, places] / self._least.min()) ** -self._beta
        return blocks * _BLOCK + places, weights.astype(np.float32)

    def _set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        self._blocks.ravel()[rows] = priorities
        changed = np.unique(rows // _BLOCK)
        blocks = self._blocks[changed]
        self._sums[changed] = blocks.sum(1)
        self._least[changed] = blocks.min(1, where=blocks > 0, initial=np.inf)
