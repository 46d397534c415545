"""Keeps a Gaussian policy's mean near the bounds of its actions.

Every action beyond a bound is clipped to the same one. Once the mean is far out there, no reward
tells the policy to come back, and it stays at the bound although a better action lies within.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.utils.spaces.space_utils import flatten_space


def squared_excess(
    greedy_actions: Callable[[], Any], space: Any, config: Any, rows: torch.Size
) -> torch.Tensor | None:
    """Returns how far each row's greedy action lies out of bounds, or ``None`` if none can.

    Args:
        rows: The shape of the batch, which has two axes for a recurrent network.
    """
    leaves, is_normalized = flatten_space(space), config["normalize_actions"]
    if not ((is_normalized or config["clip_actions"]) and any(map(_is_continuous, leaves))):
        return None
    try:
        actions = tree.flatten(greedy_actions())
    except NotImplementedError:  # A user's own distribution need not have a greedy action.
        return None
    excesses = []
    for leaf, own in zip(leaves, actions, strict=True):
        if _is_continuous(leaf):
            bounds = (-1, 1) if is_normalized and leaf.is_bounded() else (leaf.low, leaf.high)
            means = own.reshape(*rows, -1)
            excesses.append(means - means.clamp(*(means.new_tensor(b).ravel() for b in bounds)))
    return torch.cat(excesses, -1).square().sum(-1)


def _is_continuous(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)
