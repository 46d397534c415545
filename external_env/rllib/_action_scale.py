"""Converts actions between the env's scale and the policy's, which is the one that batches hold."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from external_env.core import values


class ActionScale:
    """The two scales differ in two ways.

    RLlib's distributions count from 0 and know no MultiBinary, so the policy is shown a
    ``policy_space`` that does too, and we translate. And with ``normalize_actions``, RLlib's
    connectors stretch a bounded Box from the policy's range to the env's; we only undo that.
    """

    def __init__(self, space: Space[Any], *, normalize: bool) -> None:
        self.policy_space = _policy_space(space)
        self._space = space
        self._normalize = normalize
        self._read = values.reader(space, "the policy's action")
        self.log_stretch = sum(map(self._log_stretch, values.leaves(space)))
        """A log-density on the policy's scale is so much higher than on the env's."""

    def to_env(self, action: Any) -> Any:
        """Takes an action from RLlib's connectors. Raises on NaN: it must not reach a plant."""
        return self._read(values.map_leaves(_leaf_to_env, self._space, action), [])

    def unclipped(self, drawn: Any) -> Any:
        """An action that the policy drew, on the env's scale, if it lies outside a plain Box."""
        box = self._space
        if not (
            isinstance(box, spaces.Box) and self._is_stretched(box) and np.abs(drawn).max() > 1
        ):
            return None
        middle = box.high.astype(np.float64) / 2 + box.low.astype(np.float64) / 2
        return (middle + np.reshape(drawn, box.shape) * _radius(box)).astype(box.dtype)

    def to_env_logp(self, logp: float | None) -> float | None:
        return None if logp is None else float(logp) - self.log_stretch

    def to_policy(self, action: Any) -> Any:
        return values.map_leaves(self._leaf_to_policy, self._space, action)

    def policy_could_choose(self, action: Any) -> bool:
        """False if a discrete part of this env action does not exist: its probability is 0."""
        exists: list[bool] = []
        values.map_leaves(
            lambda leaf, value: exists.append(values.is_continuous(leaf) or leaf.contains(value)),
            self._space,
            action,
        )
        return all(exists)

    def _log_stretch(self, leaf: Any) -> float:
        return float(np.log(_radius(leaf)).sum()) if self._is_stretched(leaf) else 0.0

    def _is_stretched(self, leaf: Any) -> bool:
        return leaf.dtype in (np.float32, np.float64) and self._normalize and leaf.is_bounded()

    def _leaf_to_policy(self, leaf: Any, value: Any) -> Any:
        if not isinstance(leaf, spaces.Box):
            return value - getattr(leaf, "start", 0)
        if not (self._normalize and leaf.is_bounded()):
            return value
        if np.issubdtype(leaf.dtype, np.integer):
            return value.astype(np.int64) - leaf.low
        if not self._is_stretched(leaf):
            return value
        middle = leaf.high.astype(np.float64) / 2 + leaf.low.astype(np.float64) / 2
        return ((value - middle) / _radius(leaf)).astype(leaf.dtype)


def _radius(leaf: spaces.Box) -> np.ndarray:
    """RLlib's own normalize_action divides by zero where low == high."""
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    return np.where(high > low, high / 2 - low / 2, 1.0)


def _leaf_to_env(leaf: Any, value: Any) -> Any:
    return np.reshape(value, leaf.shape) + getattr(leaf, "start", 0)


def _policy_space(space: Any) -> Space[Any]:
    """Always a copy: RLlib draws samples from it, which must not disturb the user's generator."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _policy_space(child) for key, child in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_policy_space(child) for child in space])
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiDiscrete(np.full(space.shape, 2))
    return copy.deepcopy(space)
