"""Keeps a Gaussian policy's draws near the bounds of its actions.

Every action beyond a bound is clipped to the same one. Once the mean is far out there, or the
entropy bonus has made the deviation far wider than the bounds, no reward tells the policy to come
back, and it stays at a bound although a better action lies within.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.utils.spaces.space_utils import flatten_space

# That of a Gaussian whose deviation is the whole distance from -1 to 1.
_WIDEST_ENTROPY = math.log(2 * math.sqrt(2 * math.pi * math.e))


def squared_excess(
    greedy_actions: Callable[[], Any], entropies: torch.Tensor, space: Any, config: Any
) -> torch.Tensor | None:
    """Returns how far each row's mean and entropy are too large, or ``None`` if they cannot be."""
    leaves, is_normalized = flatten_space(space), config["normalize_actions"]
    if not ((is_normalized or config["clip_actions"]) and any(map(_is_continuous, leaves))):
        return None
    try:
        actions = tree.flatten(greedy_actions())
    except NotImplementedError:  # A user's own distribution need not have a greedy action.
        return None
    widest = sum(map(_widest_entropy, leaves)) if is_normalized else math.inf
    excesses = [(entropies - widest).clamp(min=0)[..., None]]
    for leaf, own in zip(leaves, actions, strict=True):
        if _is_continuous(leaf):
            bounds = (-1, 1) if is_normalized and leaf.is_bounded() else (leaf.low, leaf.high)
            means = own.reshape(*entropies.shape, -1)
            excesses.append(means - means.clamp(*(means.new_tensor(b).ravel() for b in bounds)))
    return torch.cat(excesses, -1).square().sum(-1)


def _widest_entropy(leaf: Any) -> float:
    if isinstance(leaf, spaces.Discrete):
        return math.log(leaf.n)
    if isinstance(leaf, spaces.MultiDiscrete):
        return float(np.log(leaf.nvec).sum())
    if isinstance(leaf, spaces.MultiBinary):
        return math.prod(leaf.shape) * math.log(2)
    is_bounded = isinstance(leaf, spaces.Box) and leaf.is_bounded()
    return math.prod(leaf.shape) * _WIDEST_ENTROPY if is_bounded else math.inf


def _is_continuous(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)
