"""Hypothesis strategies for what an ``ExternalEnv`` accepts."""

import copy
from collections.abc import Hashable
from typing import Any

import gymnasium as gym
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

__all__ = ["episode_ids", "rewards", "spaces", "values"]


def spaces(max_leaves: int = 4) -> st.SearchStrategy[gym.Space[Any]]:
    """Every kind of supported space, awkward bounds included, and Dict and Tuple nests of them."""
    return st.recursive(_leaf_spaces(), _nests, max_leaves=max_leaves)


def values(space: gym.Space[Any]) -> st.SearchStrategy[Any]:
    """Draws members of the space."""

    def sample(seed: int) -> Any:
        own = copy.deepcopy(space)
        own.seed(seed)
        return own.sample()

    return st.integers(0, 2**31 - 1).map(sample)


def episode_ids() -> st.SearchStrategy[Hashable]:
    """Ids of several hashable kinds, falsy ones and ones that RLlib cannot take among them."""
    simple = st.integers() | st.text(max_size=5) | st.binary(max_size=3) | st.just("a_1")
    return simple | st.tuples(simple, simple) | st.frozensets(st.integers(), max_size=2)


def rewards() -> st.SearchStrategy[Any]:
    """Finite rewards, of the types that simulators produce. Sums of them are exact in float32."""
    quarters = st.integers(-4000, 4000).map(lambda n: n / 4)
    types = st.sampled_from([float, int, np.float32, np.float64, np.int16, np.array])
    return st.builds(lambda reward, as_type: as_type(reward), quarters, types)


def _leaf_spaces() -> st.SearchStrategy[Any]:
    sizes, starts = st.integers(1, 4), st.integers(-2, 2)
    shapes = array_shapes(min_dims=1, max_dims=2, max_side=3)
    bounds = st.sampled_from([(-1, 1), (0, 10), (3, 3), (0, np.inf), (-np.inf, np.inf)])
    floats = st.sampled_from([np.float32, np.float64])
    return st.one_of(
        st.builds(gym.spaces.Discrete, sizes, start=starts),
        st.builds(lambda b, shape, t: gym.spaces.Box(b[0], b[1], shape, t), bounds, shapes, floats),
        st.builds(lambda low, shape: gym.spaces.Box(low, 5, shape, np.int32), starts, shapes),
        st.builds(gym.spaces.MultiDiscrete, st.lists(sizes, min_size=1, max_size=3)),
        st.builds(gym.spaces.MultiBinary, sizes),
    )


def _nests(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    dicts = st.dictionaries(st.sampled_from("abc"), children, min_size=1)
    # Built from pairs, a Dict keeps its keys in the order given, sorted or not.
    return st.one_of(
        dicts.map(lambda items: gym.spaces.Dict(list(items.items()))),
        st.lists(children, min_size=1, max_size=3).map(gym.spaces.Tuple),
    )
