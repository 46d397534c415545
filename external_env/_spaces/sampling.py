"""Random members of a space, and random actions that obey an action mask."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from external_env._spaces.layout import Batch, Layout, Leaf, Value
from external_env._spaces.spaces import Spaces
from external_env.errors import ConfigurationError

MASK = "action_mask"
# A bound beyond this, such as the largest number of its type, stands for none.
_WIDEST = 1e15


class RandomActions:
    """Draws actions at random, and knows how likely each one was.

    A number is uniform between two bounds, exponential from one, and normal without any.

    Args:
        action_space: Any space that an ``ExternalEnv`` takes.
        seed: Anything that ``numpy.random.default_rng`` takes.
        mask: The key of the observation that says which discrete actions are allowed.

    Example:
        >>> random = RandomActions(self.action_space, seed)
        >>> action = random.sample(observation)
        >>> self.log_action(episode, observation, action, action_logp=random.logp(action))
    """

    def __init__(self, action_space: Space[Any], seed: Any = None, *, mask: str = MASK) -> None:
        self._layout, self._mask = Layout(action_space, "action"), mask
        self._rng = np.random.default_rng(seed)

    def sample(self, observation: Any = None) -> Any:
        """Returns an action that the observation's mask allows, if it has one."""
        return self._layout.value(random_action(self._layout, observation, self._rng, self._mask))

    def logp(self, action: Any, observation: Any = None) -> float | None:
        """Returns the log-probability or log-density of an action, or ``None`` if it is unknown."""
        logp = random_logp(self._layout, observation, self._layout.batch(action), self._mask)
        return None if math.isnan(logp) else logp


def random_action(
    layout: Layout, observation: Value, rng: np.random.Generator, mask: str = MASK
) -> Batch:
    if (allowed := allowed_actions(layout, observation, mask)) is None:
        return [random_value(leaf, rng)[None] for leaf in layout.leaves]
    (leaf,) = layout.leaves
    picks = [rng.choice(np.flatnonzero(each)) if each.any() else 0 for each in allowed]
    return [(leaf.low + np.reshape(picks, leaf.shape)).astype(leaf.dtype)[None]]


def random_logp(layout: Layout, observation: Value, action: Batch, mask: str = MASK) -> float:
    """Returns how likely ``random_action`` is to give this action, or NaN if that is unknown."""
    if not all(leaf.contains(row)[0] for leaf, row in zip(layout.leaves, action, strict=True)):
        return -math.inf
    if (allowed := allowed_actions(layout, observation, mask)) is None:
        return sum(map(_log_density, layout.leaves, action))
    pairs = zip(allowed, np.ravel(action[0] - layout.leaves[0].low), strict=True)
    return sum(-math.log(own.sum()) if own[pick] else -math.inf for own, pick in pairs)


def allowed_actions(layout: Layout, observation: Value, mask: str = MASK) -> Batch | None:
    """Returns the allowed values of each categorical action, if the observation has a mask."""
    leaf, *others = layout.leaves
    if others or not leaf.is_categorical or (found := _find(mask, observation)) is None:
        return None
    counts = np.ravel(leaf.high - leaf.low + 1)
    fits = np.size(found) == counts.sum()
    return np.split(np.ravel(found) > 0, counts.cumsum()[:-1]) if fits else None


def is_mask(leaf: Leaf, mask: str = MASK) -> bool:
    return leaf.path[-1:] == (mask,)


def require_mask(spaces: Spaces, mask: str) -> None:
    """Refuses a mask that the user has named, unless some agent's observation has it."""
    leaves = [leaf for each in spaces.layouts.values() for leaf in each.observation.leaves]
    if mask != MASK and not any(is_mask(leaf, mask) for leaf in leaves):
        keys = sorted({str(leaf.path[-1]) for leaf in leaves if leaf.path})
        raise ConfigurationError(f"The observation has no mask {mask!r}. Its keys are {keys}.")


def _find(key: str, value: Value) -> Any:
    if isinstance(value, Mapping) and key in value:
        return value[key]
    parts = value.values() if isinstance(value, Mapping) else value if type(value) is tuple else ()
    return next((found for part in parts if (found := _find(key, part)) is not None), None)


def random_value(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    low, high, has_low, has_high = _bounds(leaf)
    if not leaf.is_continuous:
        if has_low.all() and has_high.all():
            return np.asarray(np.floor(low + rng.random(leaf.shape) * (high - low + 1)), leaf.dtype)
        return np.asarray(np.clip(rng.integers(-3, 4, leaf.shape), leaf.low, leaf.high), leaf.dtype)
    share = rng.random(leaf.shape)
    drawn = low + share * (high - low)
    if not (has_low.all() and has_high.all()):
        tail = -np.log1p(-share)
        cases, normal = [has_low & has_high, has_low, has_high], rng.standard_normal(leaf.shape)
        drawn = np.select(cases, [drawn, low + tail, high - tail], normal)
    return np.asarray(np.clip(np.asarray(drawn, leaf.dtype), leaf.low, leaf.high))


def _log_density(leaf: Leaf, row: np.ndarray) -> float:
    low, high, has_low, has_high = _bounds(leaf)
    if not leaf.is_continuous:
        return -float(np.log(high - low + 1).sum()) if (has_low & has_high).all() else math.nan
    value = row[0].astype(float)
    uniform = -np.log(np.where(high > low, high - low, 1.0))
    cases, normal = [has_low & has_high, has_low, has_high], -(value**2 + math.log(2 * math.pi)) / 2
    return float(np.select(cases, [uniform, low - value, value - high], normal).sum())


@functools.lru_cache(maxsize=256)
def _bounds(leaf: Leaf) -> tuple[np.ndarray, ...]:
    """Returns the two bounds, with 0 where there is none, and for each where there is one."""
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    has_low, has_high = np.abs(low) < _WIDEST, np.abs(high) < _WIDEST
    if not (leaf.is_continuous or leaf.is_bounded):
        has_low = has_high = np.zeros(leaf.shape, bool)
    return np.where(has_low, low, 0), np.where(has_high, high, 0), has_low, has_high
