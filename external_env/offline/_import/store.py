"""Keeps a log's rows on the disk: their values in one file, and an index to sort in another."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from external_env.errors import ConfigurationError
from external_env.offline._import.files import place

NAME_SEPARATOR, MOST_ACTIONS = "\x1f", 100_000
_VALUES = "obs", "next_obs", "action", "reward", "logp", "terminated", "truncated"


class Rows(NamedTuple):
    """Rows of a log, in the file's order. A reward of NaN marks a row with only an observation."""

    file: Path
    lines: np.ndarray
    episodes: Any
    keys: list[np.ndarray]
    """What the rows are sorted by. The first key is the time."""
    values: dict[str, np.ndarray]
    """Those of ``_VALUES``. ``next_obs`` may have no columns."""


class Store:
    """Only the index is sorted, so a wide row takes no more memory to sort than a narrow one.

    Attributes:
        actions: For each number of the action, its distinct values, or some with its extremes.
        is_whole: For each, whether those values are whole numbers, and all that there are.
    """

    def __init__(self, batches: Iterable[Rows], folder: Path, obs_type: Any) -> None:
        self.index, self._values = folder / "index", folder / "values"
        self.files, self.count, self.actions = list[Path](), 0, list[np.ndarray]()
        with contextlib.ExitStack() as stack, self._values.open("wb") as values:
            for rows in batches:
                index = self._index(rows, records := self._records(rows, obs_type))
                if not self.count:
                    writer = stack.enter_context(ParquetWriter(self.index, index.schema))
                    self.actions = [np.empty(0)] * records["action"].shape[1]
                    self.is_whole = [True] * len(self.actions)
                writer.write_table(index)
                values.write(records.data)
                self.count += len(records)
                for i, new in enumerate(records["action"][np.asarray(index["has_action"])].T):
                    seen = np.union1d(self.actions[i], new)
                    self.is_whole[i] &= len(seen) <= MOST_ACTIONS and not (seen % 1).any()
                    self.actions[i] = seen if self.is_whole[i] else seen[[0, -1]]
        if not (self.actions and len(self.actions[0])):
            raise ConfigurationError("The log has no row with an action and a reward.")

    def _records(self, rows: Rows, obs_type: Any) -> np.ndarray:
        fields = [(n, obs_type if "obs" in n else float, rows.values[n].shape[1:]) for n in _VALUES]
        if rows.values["next_obs"].shape[1] not in (0, rows.values["obs"].shape[1]):
            raise ConfigurationError("--next-obs must name as many numbers as --obs.")
        if self.count and np.dtype(fields) != self.record:
            where = place(rows.file, rows.lines[0])
            raise ConfigurationError(f"{where} has values of other sizes than {self.files[0]}.")
        self.record: Any = np.dtype(fields)
        records = np.empty(len(rows.lines), self.record)
        for name in _VALUES:
            records[name] = rows.values[name]
        return records

    def _index(self, rows: Rows, records: np.ndarray) -> Any:
        self.files += [rows.file] * (self.files[-1:] != [rows.file])
        count, self.keys = len(records), ["time", *(f"key{i}" for i in range(1, len(rows.keys)))]
        columns = dict(zip(self.keys, rows.keys or [pa.nulls(count, pa.float64())], strict=True))
        columns |= {name: rows.values[name] for name in ("terminated", "truncated")}
        columns |= {"row": self.count + np.arange(count), "line": rows.lines}
        columns["file"] = np.full(count, len(self.files) - 1, np.int32)
        columns["name"] = pa.repeat("", count) if rows.episodes is None else rows.episodes
        columns["hash"] = np.array([*map(hash, records.view(f"V{records.itemsize}").tolist())])
        return pa.table(columns | {"has_action": np.isfinite(records["reward"]).ravel()})

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows' values. Mapping the file instead would count it all as memory."""
        distinct, places = np.unique(rows, return_inverse=True)
        size, parts = self.record.itemsize, []
        with self._values.open("rb") as values:
            for row in distinct.tolist():
                values.seek(row * size)
                parts.append(values.read(size))
        return np.frombuffer(b"".join(parts), self.record)[places]
