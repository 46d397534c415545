"""Uniformly random actions, which obey an action mask."""

import functools
import re

import numpy as np

from external_env._spaces.layout import Batch, Leaf, Value
from external_env._spaces.spaces import Layouts

_MASK_NAME = re.compile("mask|legal|valid|avail", re.IGNORECASE)
_WIDEST = 1e15


def random_action(layouts: Layouts, observation: Value, rng: np.random.Generator) -> Value:
    layout = layouts.action
    if (mask := action_mask(layouts, observation)) is not None:
        (leaf,) = layout.leaves
        picks = [rng.choice(np.flatnonzero(each)) if each.any() else 0 for each in mask]
        return layout.value([(leaf.low + np.reshape(picks, leaf.shape)).astype(leaf.dtype)[None]])
    return layout.value([random_value(leaf, rng)[None] for leaf in layout.leaves])


def action_mask(layouts: Layouts, observation: Value) -> Batch | None:
    """Returns the allowed values of each categorical action, if the observation has a mask."""
    action, *others = layouts.action.leaves
    if others or not (action.is_categorical and layouts.observation.is_nested):
        return None
    counts = np.ravel(action.high - action.low + 1)
    for leaf, part in zip(
        layouts.observation.leaves, layouts.observation.split(observation), strict=True
    ):
        if is_mask(leaf) and leaf.size == counts.sum():
            return np.split(np.ravel(part) > 0, counts.cumsum()[:-1])
    return None


def is_mask(leaf: Leaf) -> bool:
    return bool(leaf.path and _MASK_NAME.search(str(leaf.path[-1])))


@functools.lru_cache(maxsize=256)
def _is_bounded(leaf: Leaf) -> bool:
    """Bounds at the limits of the type, as some envs declare them, stand for none."""
    return leaf.is_bounded and float(leaf.high.max()) - float(leaf.low.min()) < _WIDEST


def random_value(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    if _is_bounded(leaf):
        width = leaf.high - leaf.low.astype(float) + (not leaf.is_continuous)
        drawn = leaf.low + rng.random(leaf.shape) * width
        return np.asarray(drawn if leaf.is_continuous else np.floor(drawn), leaf.dtype)
    if not leaf.is_continuous:
        return np.asarray(np.clip(rng.integers(-3, 4, leaf.shape), leaf.low, leaf.high), leaf.dtype)
    share, low, high = rng.uniform(1e-9, 1, leaf.shape), leaf.low.astype(float), leaf.high
    has_low, has_high = np.abs(low) < _WIDEST, np.abs(high) < _WIDEST
    with np.errstate(all="ignore"):
        choices = [low + share * (high - low), low - np.log(share), high + np.log(share)]
    drawn = np.select(
        [has_low & has_high, has_low, has_high], choices, rng.standard_normal(leaf.shape)
    )
    return np.asarray(np.clip(drawn.astype(leaf.dtype), leaf.low, leaf.high))
