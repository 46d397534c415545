"""Random actions from a space, and how likely each one was."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces


class RandomActions:
    def __init__(self, space: Space[Any], seed: np.random.SeedSequence) -> None:
        self._space = copy.deepcopy(space)  # A space holds its generator, and others may use it.
        self._space.seed(int(seed.generate_state(1)[0]))

    def sample(self) -> Any:
        return self._space.sample()

    def logp(self, action: Any) -> float | None:
        """The log-probability or log-density of a sample; ``None`` where it is not known."""
        logp = _logp(self._space, action)
        return None if np.isnan(logp) else logp


def _logp(space: Space[Any], action: Any) -> float:
    if isinstance(space, spaces.Dict):
        return sum(_logp(child, action[key]) for key, child in space.items())
    if isinstance(space, spaces.Tuple):
        return sum(_logp(child, action[i]) for i, child in enumerate(space))
    if isinstance(space, spaces.Discrete):
        return -float(np.log(int(space.n)))
    if isinstance(space, spaces.MultiDiscrete):
        return -float(np.log(space.nvec.astype(float)).sum())
    if isinstance(space, spaces.MultiBinary):
        return -float(np.size(action) * np.log(2))
    if isinstance(space, spaces.Box):
        return _box_logp(space, np.asarray(action, float))
    return np.nan


def _box_logp(space: spaces.Box, action: np.ndarray) -> float:
    low, high = space.low.astype(float), space.high.astype(float)
    if not np.issubdtype(space.dtype, np.floating):
        return -float(np.log(high - low + 1).sum()) if space.is_bounded() else np.nan
    # gymnasium draws uniformly between two bounds, exponentially from one, normally without any.
    below, above = space.bounded_below, space.bounded_above
    uniform = -np.log(np.where(high > low, high - low, 1.0))
    normal = -0.5 * (action**2 + np.log(2 * np.pi))
    logps = np.select([below & above, below, above], [uniform, low - action, action - high], normal)
    return float(logps.sum())
