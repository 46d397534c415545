"""Flattens a space to its leaves once. Checking, storing, scaling and sending all use that."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from external_env._messages import brief
from external_env.errors import ConfigurationError

Batch = list[np.ndarray]
"""Values of a space: one array for each leaf, whose first axis has a row for each value."""

Value = Any
"""One member of a space: a number, an array, or a nest of dicts and tuples of them."""

Path = tuple[Hashable, ...]


_FOR_LISTS = (
    " For a list of varying length, pad it into a Box with a row for each possible item, and add a "
    "MultiBinary that says which rows are real."
)


class ValidationError(Exception):
    """A value does not fit its space. The message starts with the path to the bad part."""


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """A part of a space that is neither a Dict nor a Tuple. Its bounds have its own shape."""

    path: Path
    space: Space[Any]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_continuous(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_categorical(self) -> bool:
        """Whether its numbers name categories, which a network takes as one-hot vectors."""
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @property
    def is_bounded(self) -> bool:
        return not isinstance(self.space, spaces.Box) or self.space.is_bounded()

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Returns for each row whether it lies within the bounds."""
        inside = (self.low <= rows) & (rows <= self.high)
        return np.asarray(inside.reshape(len(rows), -1).all(axis=1))


class Layout:
    """Converts between a space's nested values and lists with an entry for each leaf.

    Args:
        name: What the values are, such as ``"observation"``, for messages.
    """

    def __init__(self, space: Space[Any], name: str) -> None:
        self.space, self.name = space, name
        self.leaves = list(self._find_leaves(space, ()))
        self.is_nested = bool(self.leaves[0].path) if self.leaves else True
        self.has_continuous = any(leaf.is_continuous for leaf in self.leaves)
        self._categorical = [i for i, leaf in enumerate(self.leaves) if leaf.is_categorical]
        self._is_scalar = [isinstance(leaf.space, spaces.Discrete) for leaf in self.leaves]

    def label(self, path: Path) -> str:
        """Returns a part's name as a caller would write it, such as ``observation['temps']``."""
        return self.name + "".join(f"[{key!r}]" for key in path)

    def sorted_order(self) -> list[int]:
        """Returns the leaves' numbers in RLlib's order, in which the keys of a Dict are sorted."""
        return sorted(range(len(self.leaves)), key=lambda i: self.leaves[i].path)

    def split(self, value: Value, show: Callable[[object], str] = brief) -> list[Any]:
        """Returns the value's leaves. Raises ``ValidationError`` if it is nested otherwise."""
        if not self.is_nested:
            return [value]
        parts: list[Any] = []
        self._split(self.space, value, (), parts, show)
        return parts

    def nest(
        self,
        parts: Sequence[Any],
        as_dict: Callable[[list[tuple[Any, Any]]], Any] = dict,
        as_tuple: Callable[[list[Any]], Any] = tuple,
    ) -> Value:
        """Puts one entry for each leaf into the space's structure. It undoes ``split``."""
        return _nest(self.space, iter(parts), as_dict, as_tuple) if self.is_nested else parts[0]

    def value(self, batch: Batch, row: int = 0, as_dict: Callable[..., Any] = dict) -> Value:
        """Returns a copy of one row. A Discrete value is a scalar, and any other an array."""
        if not self.is_nested:
            return batch[0][row] if self._is_scalar[0] else batch[0][row, ...].copy()
        pairs = zip(batch, self._is_scalar, strict=True)
        parts = [rows[row] if is_scalar else rows[row, ...].copy() for rows, is_scalar in pairs]
        return self.nest(parts, as_dict)

    def values(self, batch: Batch) -> list[Value]:
        """Returns a copy of every row."""
        if not self.is_nested and self._is_scalar[0]:
            return list(batch[0])
        return [self.value(batch, row) for row in range(len(batch[0]))]

    def batch(self, value: Value) -> Batch:
        """Returns one row, of a value that is known to fit."""
        return [
            np.asarray(part, leaf.dtype).reshape(1, *leaf.shape)
            for part, leaf in zip(self.split(value), self.leaves, strict=True)
        ]

    def allocate(self, rows: int) -> Batch:
        return [np.empty((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def has_unknown_category(self, batch: Batch) -> bool:
        """Whether a Discrete or MultiDiscrete part holds a value that does not exist."""
        return any(not self.leaves[i].contains(batch[i]).all() for i in self._categorical)

    def _find_leaves(self, space: Any, path: Path) -> Iterator[Leaf]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                yield from self._find_leaves(child, (*path, key))
            return
        if isinstance(space, spaces.Box):
            bounds: tuple[Any, Any] = space.low, space.high
        elif isinstance(space, spaces.Discrete):
            bounds = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            bounds = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, spaces.MultiBinary):
            bounds = 0, 1
        else:
            raise ConfigurationError(
                f"The space of {self.label(path)} is {brief(space)}. Use gymnasium's Discrete, "
                "Box, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
                + _FOR_LISTS
                * (type(space).__name__ in ("Repeated", "Sequence"))
            )
        dtype, shape = np.dtype(space.dtype), tuple(space.shape or ())
        low, high = (np.broadcast_to(np.asarray(bound, dtype), shape) for bound in bounds)
        yield Leaf(path, space, dtype, shape, low, high)

    def _split(
        self, space: Any, value: Value, path: Path, parts: list[Any], show: Callable[[object], str]
    ) -> None:
        if isinstance(space, spaces.Dict):
            if not (type(value) is dict or isinstance(value, Mapping)):
                problem = f"is {show(value)}, but the space is a Dict of {list(space)}"
                raise ValidationError(f"{self.label(path)} {problem}")
            if value.keys() != space.spaces.keys():
                problem = f"has the keys {brief(list(value))}, but the space has {list(space)}"
                raise ValidationError(f"{self.label(path)} {problem}")
            children: Any = space.spaces.items()
        else:
            is_array = isinstance(value, np.ndarray) and value.ndim > 0
            if not (is_array or isinstance(value, tuple | list)) or len(value) != len(space):
                problem = f"is {show(value)}, but the space is a Tuple of {len(space)}"
                raise ValidationError(f"{self.label(path)} {problem}")
            children = enumerate(space.spaces)
        for key, child in children:
            if child.shape is None:  # Only a Dict or a Tuple has none.
                self._split(child, value[key], (*path, key), parts, show)
            else:
                parts.append(value[key])


def _nest(
    space: Any, parts: Iterator[Any], as_dict: Callable[..., Any], as_tuple: Callable[..., Any]
) -> Any:
    if space.shape is not None:
        return next(parts)
    if isinstance(space, spaces.Dict):
        items = space.spaces.items()
        return as_dict([(key, _nest(child, parts, as_dict, as_tuple)) for key, child in items])
    return as_tuple([_nest(child, parts, as_dict, as_tuple) for child in space.spaces])


def join(batches: Sequence[Batch]) -> Batch:
    """Returns the rows of several batches as one batch."""
    if len(batches) == 1:
        return batches[0]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
