"""Checks values against their space, and copies them into that space's own types."""

import operator
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from external_env._messages import brief
from external_env._spaces.layout import Batch, Layout, Leaf, ValidationError, Value

# Up to this length, plain Python compares a vector faster than NumPy does.
_SHORT = 32
_ROUNDING = float(np.finfo(np.float32).eps)


class BeyondLimit(ValidationError):
    """A number is too large for a server, though its space allows it."""


class Validator:
    """Checks the values of one space. It keeps no state, so any thread may use it.

    Args:
        largest: Where the space has no bound, a number further from 0 than this is refused.
    """

    def __init__(self, layout: Layout, largest: float | None = None) -> None:
        self.layout = layout
        self._leaves = [
            _LeafValidator(leaf, layout.label(leaf.path), largest) for leaf in layout.leaves
        ]

    def check(self, value: Value, out_of_bounds: list[str]) -> Batch:
        """Returns a copy of the value as a batch of one row, or raises ``ValidationError``.

        A part that is well formed but outside its bounds is kept, and described in
        ``out_of_bounds``.
        """
        if not self.layout.is_nested:
            return [self._leaves[0].check(value, out_of_bounds)]
        parts = zip(self._leaves, self.layout.split(value), strict=True)
        return [leaf.check(part, out_of_bounds) for leaf, part in parts]

    def holds(self, batch: Batch) -> bool:
        """Whether every row of a batch with the space's own types is finite and within bounds."""
        return all(map(_LeafValidator.is_within_bounds, self._leaves, batch))

    def stack(self, values: Sequence[Value]) -> Batch | None:
        """Copies many values at once. Returns ``None`` if any of them needs ``check``."""
        try:
            columns: Any = [values]
            if self.layout.is_nested:
                columns = zip(*map(self.layout.split, values), strict=True)
            return [leaf.stack(column) for leaf, column in zip(self._leaves, columns, strict=True)]
        except Exception:  # ``check`` says what is wrong, and with which value.
            return None


class _LeafValidator:
    def __init__(self, leaf: Leaf, label: str, largest: float | None) -> None:
        self._leaf, self._label, self._largest = leaf, label, largest
        self._dtype, self._shape = leaf.dtype, leaf.shape
        # A value between these needs no second look. They are finite, so NaN and infinity do.
        self._least, self._most = (_finite(b, largest or np.inf) for b in (leaf.low, leaf.high))
        self._is_short = len(leaf.shape) == 1 and leaf.size <= _SHORT
        if self._is_short or not leaf.shape:
            self._lows, self._highs = self._least.tolist(), self._most.tolist()
        self._integer_types = () if leaf.shape or leaf.is_continuous else (int, leaf.dtype.type)
        self._has_one_range = leaf.size > _SHORT and all(
            (bound == bound.flat[0]).all() for bound in (self._least, self._most)
        )

    def check(self, value: Any, out_of_bounds: list[str]) -> np.ndarray:
        kind = type(value)
        if kind is np.ndarray:
            if value.dtype == self._dtype and value.shape == self._shape:
                if self._is_short:
                    items = value.tolist()
                    at_most = operator.le
                    if all(map(at_most, self._lows, items)) and all(
                        map(at_most, items, self._highs)
                    ):
                        return value[None].copy()
                elif self.is_within_bounds(copy := value[None].copy()):
                    return copy
        elif kind in self._integer_types and self._lows <= value <= self._highs:
            return np.array((value,), self._dtype)
        return self._convert(value, out_of_bounds)[None]

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        rows = numbers(np.array(values), self._label, must_be_finite=False)
        if rows.dtype != self._dtype:
            rows = _cast(rows, self._dtype, self._label)
        if rows.shape[1:] != self._shape or not self.is_within_bounds(rows):
            raise ValidationError(self._label)
        return rows

    def is_within_bounds(self, rows: np.ndarray) -> bool:
        if self._has_one_range:  # Two passes over an image, with no temporary array.
            return bool(self._least.flat[0] <= rows.min() and rows.max() <= self._most.flat[0])
        return bool(((self._least <= rows) & (rows <= self._most)).all())

    def _convert(self, value: Any, out_of_bounds: list[str]) -> np.ndarray:
        leaf, label, largest = self._leaf, self._label, self._largest
        given = numbers(value, label)
        if given.shape != leaf.shape:
            raise ValidationError(
                f"{label} has shape {given.shape}, but the space is {brief(leaf.space)}"
            )
        copy = given.copy() if given.dtype == leaf.dtype else _cast(given, leaf.dtype, label)
        unusual = (copy < self._least) | (copy > self._most)
        if unusual.any() and copy.dtype.kind == "f":
            copy = _without_rounding_errors(copy, leaf)
            unusual = (copy < self._least) | (copy > self._most)
        if not unusual.any():
            return copy
        if largest and (unusual & (np.abs(copy, dtype=float) > largest)).any():
            raise BeyondLimit(f"{label} holds a number beyond the limit of {largest:g}")
        place = tuple(int(i) for i in np.argwhere(unusual)[0])
        index = str(list(place)) if place else ""
        out_of_bounds.append(f"{label}{index} is {copy[place]!s}, outside {brief(leaf.space)}")
        return copy


def numbers(value: Any, label: str, *, must_be_finite: bool = True) -> np.ndarray:
    """Returns the value as an array of real numbers, which is not necessarily a copy."""
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and _holds_exact_numbers(array):
            array = array.astype(float)
    except Exception as error:  # Ragged lists, and whatever a foreign __array__ raises.
        raise ValidationError(f"{label} cannot be read as an array ({error})") from None
    if array.dtype.kind not in "biuf":
        raise ValidationError(f"{label} is {brief(value)}, which is not numeric")
    if must_be_finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValidationError(f"{label} holds {'NaN' if np.isnan(array).any() else 'infinity'}")
    return array


def _holds_exact_numbers(array: np.ndarray) -> bool:
    """Whether it holds only numbers, some of them of the kinds that NumPy does not convert."""
    items, exact = array.ravel().tolist(), Decimal | Fraction
    return any(isinstance(each, exact) for each in items) and all(
        isinstance(each, exact | int | float | np.integer | np.floating) for each in items
    )


def _without_rounding_errors(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Moves a number onto its bound if it misses that by a rounding error, as 0.3 - 0.1 - 0.2."""
    nearest = np.clip(values, leaf.low, leaf.high)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(nearest), np.minimum(1.0, leaf.high - leaf.low))
        return np.where(np.abs(values - nearest) <= _ROUNDING * scale, nearest, values)


def _finite(bound: np.ndarray, limit: float) -> np.ndarray:
    if bound.dtype.kind != "f":
        return bound
    limit = min(limit, float(np.finfo(bound.dtype).max))
    return np.asarray(np.nan_to_num(bound, posinf=limit, neginf=-limit))


def _cast(given: np.ndarray, dtype: np.dtype[Any], label: str) -> np.ndarray:
    """Casts without wrapping round, cutting off a fraction or overflowing to infinity."""
    with np.errstate(all="ignore"):
        copy = given.astype(dtype)
    lost = ~np.isfinite(copy) if dtype.kind == "f" else copy != given
    if lost.any():
        raise ValidationError(f"{label} holds {given[lost][0]!s}, which {dtype} cannot represent")
    return copy
