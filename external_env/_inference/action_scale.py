"""Converts actions between the env's scale and the policy's, which is the one that batches hold."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from external_env._spaces.layout import Batch, Layout, Leaf, ValidationError

ActionForm = Literal["same", "flat", "categories", "rounded"]
"""How the policy is shown one leaf of the action space.

It has the env's own shape, or is a vector. An integer Box may also be a MultiDiscrete, or a float
Box whose values are rounded.
"""


class ActionScale:
    """RLlib's distributions count from 0 and know no MultiBinary, so the policy gets its own space.

    Args:
        forms: One for each leaf. By default every leaf keeps its shape and its kind.
        normalize: RLlib's ``normalize_actions``: a bounded Box runs from -1 to 1 for the policy.
        clip: RLlib's ``clip_actions``. Either setting keeps every action within its bounds.
    """

    def __init__(
        self,
        layout: Layout,
        forms: Sequence[ActionForm] | None = None,
        *,
        normalize: bool,
        clip: bool = False,
    ) -> None:
        self.layout, self.normalize, self.clip = layout, normalize, clip
        self.forms: list[ActionForm] = list(forms or ["same"] * len(layout.leaves))
        self._leaves = [
            _LeafScale(leaf, form, normalize=normalize, clip=normalize or clip)
            for leaf, form in zip(layout.leaves, self.forms, strict=True)
        ]
        self.policy_leaves = [each.space for each in self._leaves]
        # A Dict that is built from a dict sorts its keys, as RLlib's distributions do.
        self.policy_space: Space[Any] = layout.nest(
            self.policy_leaves, lambda items: spaces.Dict(dict(items)), spaces.Tuple
        )
        self.log_unsquash = sum(each.log_unsquash for each in self._leaves)
        """A log-density on the policy's scale is so much higher than on the env's."""
        self._is_rounded = "rounded" in self.forms

    def unsquash(self, drawn: Batch) -> Batch:
        """Does what RLlib's connectors do to an action, short of clipping it."""
        return [each.unsquash(rows) for each, rows in zip(self._leaves, drawn, strict=True)]

    def to_env(self, unsquashed: Batch, *, clip: bool = True) -> Batch:
        """Returns members of the env's space. Raises on NaN, which must never reach a plant."""
        pairs = zip(self._leaves, unsquashed, strict=True)
        return [each.to_env(rows, clip) for each, rows in pairs]

    def unclipped(self, unsquashed: Batch) -> Batch | None:
        """Returns what the policy drew on the env's scale, if the space has a continuous part."""
        return self.to_env(unsquashed, clip=False) if self.layout.has_continuous else None

    def to_env_logp(self, logp: Any, *, is_greedy: bool = False) -> Any:
        """Returns NaN for a rounded action, and a greedy continuous one. They have no density."""
        if self._is_rounded or (is_greedy and self.layout.has_continuous):
            return logp * np.nan
        return logp - self.log_unsquash if self.log_unsquash else logp

    def to_policy(self, actions: Batch) -> Batch:
        return [each.to_policy(rows) for each, rows in zip(self._leaves, actions, strict=True)]

    def exists(self, actions: Batch) -> np.ndarray:
        """Returns for each row whether its discrete parts exist. If not, its probability is 0."""
        exists = np.ones(len(actions[0]), bool)
        for leaf, rows in zip(self.layout.leaves, actions, strict=True):
            if not leaf.is_continuous:
                exists &= leaf.contains(rows)
        return exists


class _LeafScale:
    def __init__(self, leaf: Leaf, form: ActionForm, *, normalize: bool, clip: bool) -> None:
        self._leaf = leaf
        self._shape = leaf.shape if form == "same" else (leaf.size,)
        self.space = _policy_leaf(leaf, form, self._shape)
        self._low, self._high = (bound.reshape(self._shape) for bound in (leaf.low, leaf.high))
        self._is_counted = not isinstance(self.space, spaces.Box)
        self._start = self._low.astype(np.int64) if self._is_counted and leaf.low.any() else None
        self._clips = (clip or form == "rounded") and not self._is_counted
        is_normalized = normalize and leaf.is_bounded and not self._is_counted
        self._is_shifted = is_normalized and np.issubdtype(self.space.dtype, np.integer)
        self._is_unsquashed = is_normalized and self.space.dtype in (np.float32, np.float64)
        self.log_unsquash = 0.0
        if self._is_unsquashed:
            low, high = self._low.astype(np.float64), self._high.astype(np.float64)
            self._middle = high / 2 + low / 2
            # Where low == high, a radius of 1 keeps the drawn value, and clipping fixes the action.
            self._radius = np.where(high > low, high / 2 - low / 2, 1.0)
            self.log_unsquash = float(np.log(self._radius).sum())

    def unsquash(self, rows: np.ndarray) -> np.ndarray:
        if self._is_unsquashed:
            return np.asarray(self._middle + rows * self._radius)
        return np.asarray(rows + self._low) if self._is_shifted else rows

    def to_env(self, rows: np.ndarray, clip: bool) -> np.ndarray:
        leaf = self._leaf
        if rows.dtype.kind == "f":
            if not np.isfinite(rows).all():
                kind = "NaN" if np.isnan(rows).any() else "infinity"
                raise ValidationError(f"the policy's action holds {kind}")
            if not leaf.is_continuous:
                rows, clip = np.rint(rows.astype(np.float64)), True
        if self._start is not None:
            rows = rows.reshape(-1, *self._shape) + self._start
        elif self._clips and clip:
            rows = np.minimum(np.maximum(rows.reshape(-1, *self._shape), self._low), self._high)
        return rows.reshape(len(rows), *leaf.shape).astype(leaf.dtype, copy=False)

    def to_policy(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(len(rows), *self._shape)
        if self._is_counted or self._is_shifted:
            return np.asarray(rows.astype(np.int64) - self._low.astype(np.int64))
        if self._is_unsquashed:
            rows = (rows - self._middle) / self._radius
        return rows.astype(self.space.dtype)


def _policy_leaf(leaf: Leaf, form: ActionForm, shape: tuple[int, ...]) -> Any:
    """Always returns a new space, because RLlib samples it and so moves its generator on."""
    space: Any = leaf.space
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n))
    if form == "categories" or not isinstance(space, spaces.Box):
        counts = leaf.high.astype(np.int64) - leaf.low.astype(np.int64) + 1
        return spaces.MultiDiscrete(counts.reshape(shape))
    if form == "same":
        return copy.deepcopy(space)
    dtype: Any = np.float32 if form == "rounded" else leaf.dtype
    low = np.where(space.bounded_below, leaf.low, -np.inf).astype(dtype)
    high = np.where(space.bounded_above, leaf.high, np.inf).astype(dtype)
    return spaces.Box(low.reshape(shape), high.reshape(shape), shape, dtype)
