"""Reads tables as rows of numbers, after a first pass that finds out how they are written."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from external_env.errors import ConfigurationError
from external_env.offline._import import tables
from external_env.offline._import.cells import Cells, DecimalMark, TimeFormat
from external_env.offline._import.steps import RawRows

_MOST_LABELS = 256
_NUMERIC = ("obs", "next_obs", "action", "reward", "prob")


@dataclass(frozen=True)
class Columns:
    """Which columns hold what, and how they are written. Each role has a list of names."""

    roles: dict[str, list[str]]
    encoding: str
    decimal: str | None
    time_format: str | None
    labels: list[str] = field(default_factory=list)

    def read(self, file: Path) -> Iterator[dict[str, list[Cells]]]:
        names = [name for own in self.roles.values() for name in own]
        for lines, arrays in tables.read(file, names, self.encoding):
            cells = iter(
                [Cells(file, name, lines, each) for name, each in zip(names, arrays, strict=True)]
            )
            batch = {role: [next(cells) for _ in own] for role, own in self.roles.items()}
            yield batch | {role: [c.with_ascii_digits() for c in batch[role]] for role in _NUMERIC}


class TableReader:
    """Yields the rows of some files.

    Attributes:
        labels: For each action column that holds words, those words in the order of their numbers.
    """

    def __init__(self, files: Sequence[Path], columns: Columns) -> None:
        self._files, self._columns = files, columns
        self._decimals: dict[Path, str] = {}
        self._time_formats: dict[Path, str | None] = {}
        words: dict[str, set[str]] = {}
        numeric: Counter[str] = Counter()
        for file in files:
            self._survey(file, words, numeric)
        # A few words among numbers are bad cells, and no labels.
        self.labels = {name: sorted(own) for name, own in words.items() if numeric[name] <= 0}
        if given := [each.strip().upper() for each in columns.labels]:
            self.labels = dict.fromkeys(self.labels or columns.roles["action"], given)
        for name, own in self.labels.items():
            if len(own) > _MOST_LABELS:
                raise ConfigurationError(
                    f"The column {name!r} has more than {_MOST_LABELS} different actions."
                )

    def _survey(self, file: Path, words: dict[str, set[str]], numeric: Counter[str]) -> None:
        columns, mark, times = self._columns, DecimalMark(), None
        for batch in columns.read(file):
            for role in _NUMERIC:
                for cells in batch[role]:
                    mark.see(cells)
            for cells in batch["action"]:
                are_numbers = cells.are_numbers()
                numeric[cells.name] += 2 * int(are_numbers.sum()) - len(are_numbers)
                if (
                    not are_numbers.all()
                    and len(words.setdefault(cells.name, set())) <= _MOST_LABELS
                ):
                    words[cells.name] |= set(pc.unique(pc.utf8_upper(cells.text)).to_pylist()) - {
                        ""
                    }
            for cells in batch["time"] if columns.time_format is None else ():
                if cells.is_text and (times or not cells.are_numbers()[0]):
                    times = times or TimeFormat(cells)
                    times.see(cells)
        self._decimals[file] = columns.decimal or mark.decide()
        self._time_formats[file] = times.decide() if times else columns.time_format

    def __iter__(self) -> Iterator[RawRows]:
        for file in self._files:
            for batch in self._columns.read(file):
                yield self._convert(file, batch)

    def _convert(self, file: Path, batch: dict[str, list[Cells]]) -> RawRows:
        decimal, (reward,) = self._decimals[file], batch["reward"]
        # A row without an action and a reward holds only an episode's last observation.
        is_last = np.all([each.is_empty() for each in (reward, *batch["action"])], axis=0)

        def numbers(role: str, may_be_empty: Any = False) -> np.ndarray | None:
            return (
                np.hstack([each.numbers(decimal, may_be_empty) for each in batch[role]])
                if batch[role]
                else None
            )

        def flags(role: str) -> np.ndarray:
            return batch[role][0].flags() if batch[role] else np.zeros(len(is_last), bool)

        observations = numbers("obs")
        actions = np.hstack([self._action(each, decimal, is_last) for each in batch["action"]])
        rewards, probabilities = reward.numbers(decimal, is_last), numbers("prob", True)
        reward.require(np.full(len(rewards), rewards.shape[1] == 1), "one number")
        if probabilities is not None:
            batch["prob"][0].require(
                ~(probabilities[:, 0] <= 0), "a probability above 0, and not its logarithm"
            )
        for cells in batch["episode"]:
            cells.require(~cells.is_empty(), "an episode's name")
        names = [each.text for each in batch["episode"]]
        assert observations is not None
        return RawRows(
            file,
            reward.lines,
            pc.binary_join_element_wise(*names, " ") if names else None,
            self._times(batch["time"][0], file) if batch["time"] else None,
            observations,
            actions,
            rewards[:, 0],
            None if probabilities is None else np.log(probabilities[:, 0]),
            flags("terminated"),
            flags("truncated"),
            numbers("next_obs", is_last),
        )

    def _action(self, cells: Cells, decimal: str, is_last: np.ndarray) -> np.ndarray:
        if cells.name not in self.labels:
            return cells.numbers(decimal, is_last)
        known = self.labels[cells.name]
        numbers = (
            pc.index_in(cells.labels(is_last), pa.array(known))
            .to_numpy(zero_copy_only=False)
            .astype(float)
        )
        cells.require(np.isfinite(numbers) | is_last, f"one of {', '.join(known)}")
        return np.asarray(numbers[:, None])

    def _times(self, cells: Cells, file: Path) -> np.ndarray:
        time_format = self._time_formats[file]
        if time_format is None and not pa.types.is_temporal(cells.values.type):
            return cells.numbers(self._decimals[file])[:, 0]
        seconds = cells.seconds(time_format if cells.is_text else None)
        cells.require(np.isfinite(seconds), f"a time in the format {time_format!r}")
        return seconds
