"""Checks a value against a gymnasium space, and copies it into that space's own types."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from external_env.errors import ConfigurationError

Reader = Callable[[Any, list[str]], Any]
"""``read(value, out_of_bounds)`` returns a copy of the value, or raises ``Mismatch``.

It appends a sentence to ``out_of_bounds`` for each leaf that is well-formed but out of range.
"""

_SHORT = 32


class Mismatch(Exception):
    """A value cannot be read as its space. The message starts with the path to the bad leaf."""


def reader(space: Space[Any], path: str, largest: float | None = None) -> Reader:
    """Builds the reader for a space once, so that each call pays only for the checks.

    Where the space has no bound, a number further from 0 than ``largest`` is a mismatch.
    """
    if isinstance(space, spaces.Dict):
        return _dict_reader(space, path, largest)
    if isinstance(space, spaces.Tuple):
        return _tuple_reader(space, path, largest)
    return _leaf_reader(space, path, largest)


def leaves(space: Space[Any]) -> Iterator[Space[Any]]:
    """The spaces in a nest that are neither Dict nor Tuple."""
    if isinstance(space, spaces.Dict):
        for child in space.values():
            yield from leaves(child)
    elif isinstance(space, spaces.Tuple):
        for child in space:
            yield from leaves(child)
    else:
        yield space


def map_leaves(function: Callable[[Any, Any], Any], space: Space[Any], value: Any) -> Any:
    """The nest of ``function(leaf_space, leaf_value)``."""
    if isinstance(space, spaces.Dict):
        return {key: map_leaves(function, child, value[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_leaves(function, child, value[i]) for i, child in enumerate(space))
    return function(space, value)


def copy(value: Any) -> Any:
    """Of a value that a reader has made."""
    if isinstance(value, dict):
        return {key: copy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def is_continuous(leaf: Space[Any]) -> bool:
    return np.issubdtype(leaf.dtype, np.floating)


def numbers(value: Any, path: str) -> np.ndarray:
    """The value as an array of finite real numbers; not necessarily a copy."""
    try:
        array = np.asarray(value)
    except Exception as error:  # Ragged lists, and whatever a foreign __array__ raises.
        raise Mismatch(f"{path} cannot be read as an array ({error})") from None
    if array.dtype.kind not in "biuf":
        raise Mismatch(f"{path} is {brief(value)}, which is not numeric")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise Mismatch(f"{path} holds {'NaN' if np.isnan(array).any() else 'infinity'}")
    return array


def brief(value: Any) -> str:
    """A ``repr`` that fits in a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."


def _dict_reader(space: spaces.Dict, path: str, largest: float | None) -> Reader:
    children = {key: reader(child, f"{path}[{key!r}]", largest) for key, child in space.items()}

    def read(value: Any, out_of_bounds: list[str]) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise Mismatch(f"{path} is {brief(value)}, but the space is a Dict of {list(children)}")
        if value.keys() != children.keys():
            raise Mismatch(
                f"{path} has the keys {brief(list(value))}, but the space has {list(children)}"
            )
        return {key: child(value[key], out_of_bounds) for key, child in children.items()}

    return read


def _tuple_reader(space: spaces.Tuple, path: str, largest: float | None) -> Reader:
    children = [reader(child, f"{path}[{i}]", largest) for i, child in enumerate(space)]

    def read(value: Any, out_of_bounds: list[str]) -> tuple[Any, ...]:
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        if not (is_array or isinstance(value, tuple | list)) or len(value) != len(children):
            raise Mismatch(f"{path} is {brief(value)}, but the space is a Tuple of {len(children)}")
        return tuple(child(value[i], out_of_bounds) for i, child in enumerate(children))

    return read


def _leaf_reader(space: Space[Any], path: str, largest: float | None) -> Reader:
    low, high = _bounds(space, path)
    dtype, shape = np.dtype(space.dtype), space.shape
    is_scalar = isinstance(space, spaces.Discrete)

    # Between these, a value needs no second look. They are finite, so NaN and infinity do.
    least, most = (_finite(np.asarray(bound), largest or np.inf) for bound in (low, high))
    is_plain = _plain_test(least, most, dtype, None if is_scalar else shape)

    def read(value: Any, out_of_bounds: list[str]) -> Any:
        if is_plain(value):
            return dtype.type(value) if is_scalar else value.copy()
        given = numbers(value, path)
        if given.shape != shape:
            raise Mismatch(f"{path} has shape {given.shape}, but the space is {brief(space)}")
        copy = given.copy() if given.dtype == dtype else _cast(given, dtype, path)
        outside = (copy < low) | (copy > high)
        if largest and (((copy < least) | (copy > most)) & (np.abs(copy * 1.0) > largest)).any():
            raise Mismatch(f"{path} holds a number beyond the limit of {largest:g}")
        if outside.any():
            where = tuple(int(i) for i in np.argwhere(outside)[0])
            index = str(list(where)) if where else ""
            out_of_bounds.append(f"{path}{index} is {copy[where]!s}, outside {brief(space)}")
        return copy[()] if is_scalar else copy

    return read


def _finite(bound: np.ndarray, limit: float) -> np.ndarray:
    if bound.dtype.kind != "f":
        return bound
    limit = min(limit, float(np.finfo(bound.dtype).max))
    return np.nan_to_num(bound, posinf=limit, neginf=-limit)


def _plain_test(low: Any, high: Any, dtype: Any, shape: Any) -> Callable[[Any], bool]:
    """Whether a value has the space's own type and is within the bounds: the usual case."""
    if shape is None:  # A Discrete.
        least, most, kinds = low.item(), high.item(), (int, dtype.type)
        return lambda value: type(value) in kinds and least <= value <= most
    lows, highs = (np.broadcast_to(bound, shape).ravel().tolist() for bound in (low, high))
    is_short = len(shape) == 1 and len(lows) <= _SHORT

    def is_plain(value: Any) -> bool:
        if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
            return False
        if is_short:  # NumPy's overhead is several times the work.
            items = value.tolist()
            return all(map(operator.le, lows, items)) and all(map(operator.le, items, highs))
        return bool((low <= value).all() and (value <= high).all())

    return is_plain


def _bounds(space: Any, path: str) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    raise ConfigurationError(
        f"The space of {path} is {brief(space)}. Use gymnasium's Discrete, Box, MultiDiscrete or "
        "MultiBinary, or a Dict or Tuple of them."
    )


def _cast(given: np.ndarray, dtype: np.dtype[Any], path: str) -> np.ndarray:
    """Casts without wrapping round, cutting off a fraction or overflowing to infinity."""
    with np.errstate(all="ignore"):
        copy = given.astype(dtype)
    lost = ~np.isfinite(copy) if dtype.kind == "f" else copy != given
    if lost.any():
        raise Mismatch(f"{path} holds {given[lost][0]!s}, which {dtype} cannot represent")
    return copy
