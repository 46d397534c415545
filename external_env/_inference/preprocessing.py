"""The steps that turn observations into a network's input. They can be sent to a client."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from msgspec import Struct

from external_env._spaces.layout import Batch, Layout, Leaf, ValidationError, Value

Operation = Literal["from_zero", "one_hot", "resize", "float", "unit", "flat"]
"""What can be done to a leaf.

In turn: count categories from 0, encode them as one-hot vectors, resample an image, cast to
float32, divide by 255, and make a vector.
"""

IMAGE_SIDE = 84


class Convert(Struct, tag=True):
    """Changes each leaf by itself."""

    operations: list[list[Operation]]
    starts: list[np.ndarray]
    counts: list[list[int]]

    @classmethod
    def of(cls, leaves: Sequence[Leaf], operations: Sequence[Sequence[Operation]]) -> "Convert":
        starts = [leaf.low if leaf.is_categorical else np.zeros(()) for leaf in leaves]
        return cls([list(each) for each in operations], starts, list(map(_counts, leaves)))

    def __call__(self, batch: Batch) -> Batch:
        return list(map(_convert, batch, self.operations, self.starts, self.counts))


class Flatten(Struct, tag=True):
    """Joins the leaves into one float32 vector, with a one-hot vector for each category."""

    order: list[int]
    counts: list[list[int]]
    """For each leaf, how many categories each of its numbers has. Empty for other leaves."""

    @classmethod
    def of(cls, leaves: Sequence[Leaf], order: Sequence[int]) -> "Flatten":
        return cls(list(order), list(map(_counts, leaves)))

    def __call__(self, batch: Batch) -> Batch:
        parts, size = [], len(batch[0])
        for i in self.order:
            rows = batch[i].reshape(size, -1)
            if not self.counts[i]:
                parts.append(rows)
            for place, count in enumerate(self.counts[i]):
                # As in RLlib, a negative category counts back from the last.
                parts.append(np.zeros((size, count), np.float32))
                parts[-1][np.arange(size), rows[:, place]] = 1
        return [np.concatenate(parts, axis=1, dtype=np.float32)]


class Normalize(Struct, tag=True):
    """Computes ``clip((x - mean) / deviation)``, which is 0 where the deviation is infinite."""

    mean: np.ndarray
    deviation: np.ndarray
    clip: float | None

    def __call__(self, batch: Batch) -> Batch:
        scaled = (batch[0] - self.mean) / self.deviation
        scaled = np.clip(scaled, -self.clip, self.clip) if self.clip else scaled
        return [scaled.astype(np.result_type(batch[0], np.float32))]


Step = Convert | Flatten | Normalize


class ObservationFormat:
    """How RLlib is shown the observations of one space.

    Args:
        operations: What is done to each leaf. By default nothing is.
        order: Puts the leaves into a Tuple in this order, in place of the space's own structure.
        flatten: Joins the leaves into one vector.
        ordered_dicts: Gives an ``OrderedDict`` for each Dict. RLlib's old API stack would sort the
            keys of any other dict, and then pair them with those of the unsorted space.
    """

    def __init__(
        self,
        layout: Layout,
        operations: Sequence[Sequence[Operation]] | None = None,
        *,
        order: Sequence[int] | None = None,
        flatten: bool = False,
        ordered_dicts: bool = False,
    ) -> None:
        self.layout, self._order, self._flattens = layout, order, flatten
        self._as_dict = OrderedDict if ordered_dicts else dict
        self.steps: list[Step] = []
        leaves = [leaf.space for leaf in layout.leaves]
        if operations and any(operations):
            self.steps.append(Convert.of(layout.leaves, operations))
            leaves = list(map(_converted_space, layout.leaves, operations))
        self.converted = Layout(layout.nest(leaves, spaces.Dict, spaces.Tuple), layout.name)
        """The leaves after ``operations``, in the env's own structure."""
        self.space: Any = self.converted.space if self.steps else layout.space
        if order is not None:
            self.space = spaces.Tuple([leaves[i] for i in order])
        if flatten:
            self.steps.append(self.flatten_step(is_sorted=True))
            size = sum(sum(_counts(leaf)) or leaf.size for leaf in self.converted.leaves)
            self.space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def flatten_step(self, *, is_sorted: bool) -> Flatten:
        """Returns what RLlib does to flatten ``space``. Only its new API stack sorts the keys."""
        leaves = self.converted.leaves
        natural = self.converted.sorted_order() if is_sorted else range(len(leaves))
        return Flatten.of(leaves, natural if self._order is None else self._order)

    def value(self, row: Batch) -> Value:
        """Returns a copy of one row, as a member of ``space``."""
        for step in self.steps:
            row = step(row)
        if self._flattens:
            return row[0][0]
        if self._order is not None:
            parts = self.converted.split(self.converted.value(row))
            return tuple(parts[i] for i in self._order)
        return self.converted.value(row, 0, self._as_dict)


def require_known_categories(layout: Layout, batch: Batch) -> None:
    """A one-hot vector has no place for another category, and RLlib would not always say so."""
    if layout.has_unknown_category(batch):
        raise ValidationError("the network has no input for a discrete value outside its space")


def resampled(side: int) -> np.ndarray:
    """Returns the pixel of an image's side that is nearest to the middle of each new one."""
    return ((np.arange(IMAGE_SIDE) + 0.5) * side / IMAGE_SIDE).astype(np.int64)


def _counts(leaf: Leaf) -> list[int]:
    """Returns how many categories each of a leaf's numbers has, or nothing for other leaves."""
    if not leaf.is_categorical:
        return []
    return [int(count) for count in (leaf.high.astype(np.int64) - leaf.low + 1).ravel()]


def _convert(
    rows: np.ndarray, operations: Sequence[Operation], start: np.ndarray, counts: list[int]
) -> np.ndarray:
    for operation in operations:
        if operation == "from_zero":
            rows = rows.astype(np.int64) - start
        elif operation == "one_hot":
            (rows,) = Flatten([0], [counts])([rows])
        elif operation == "resize":
            for axis in 1, 2:
                rows = rows.take(resampled(rows.shape[axis]), axis)
        elif operation == "flat":
            rows = rows.reshape(len(rows), -1)
        else:
            rows = rows.astype(np.float32)
            rows = rows / np.float32(255) if operation == "unit" else rows
    return rows


def _converted_space(leaf: Leaf, operations: Sequence[Operation]) -> Any:
    if not operations:
        return leaf.space
    if "one_hot" in operations:
        return spaces.Box(0, 1, (sum(_counts(leaf)),), np.float32)
    low, high = _convert(np.stack([leaf.low, leaf.high]), operations, leaf.low, [])
    if isinstance(leaf.space, spaces.Discrete):
        return spaces.Discrete(int(high - low) + 1, start=int(low))
    if leaf.is_categorical:
        return spaces.MultiDiscrete(high.astype(np.int64) - low + 1, start=low)
    return spaces.Box(low, high, low.shape, low.dtype.type)
