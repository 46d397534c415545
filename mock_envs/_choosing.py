"""How the mock policies choose, on either API stack."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

FAILURE = "intentional policy failure"


def random_actions(action_space: Space[Any]) -> Space[Any]:
    """A space to draw from, on a policy's scale, and seeded from the generator that RLlib seeds."""
    space = _normalised(action_space)
    space.seed(int(np.random.randint(2**31)))
    return space


def scripted_logps(observations: np.ndarray, num_actions: int) -> np.ndarray:
    """Gives 0.99 to action ``(sum of the observation + 1) % num_actions``; the rest share 0.01."""
    rows = np.asarray(observations).reshape(len(observations), -1)
    favourites = (rows.sum(axis=1).astype(int) + 1) % num_actions
    is_favourite = np.arange(num_actions) == favourites[:, None]
    return np.log(np.where(is_favourite, 0.99, 0.01 / (num_actions - 1))).astype(np.float32)


def _normalised(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _normalised(child) for key, child in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_normalised(child) for child in space])
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return copy.deepcopy(space)
    dtype: Any = space.dtype
    if dtype in (np.float32, np.float64):
        return spaces.Box(-1.0, 1.0, space.shape, dtype)
    if np.issubdtype(dtype, np.integer):
        return spaces.Box(0, np.asarray(space.high - space.low), space.shape, dtype)
    return copy.deepcopy(space)
