"""Keeps a log's rows on the disk: their values in one file, and what orders them in another."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from external_env.errors import ConfigurationError
from external_env.offline._import.files import place

NAME_SEPARATOR = "\x1f"
MOST_ACTIONS = 100_000


@dataclass(frozen=True)
class Rows:
    """Rows of a log, in the file's order. A reward of NaN marks a row with only an observation."""

    file: Path
    lines: np.ndarray
    episodes: Any
    times: list[np.ndarray]
    """The keys to sort by. The first is the time, if there is one."""
    obs: np.ndarray
    next_obs: np.ndarray
    """It has no columns if the log has none."""
    action: np.ndarray
    reward: np.ndarray
    logp: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Store:
    """Only the index is sorted, so a wide row takes no more memory to sort than a narrow one.

    Attributes:
        record: The type of one row's values.
        actions: For each number of the action, its distinct values if they are whole and few.
            Otherwise its lowest and its highest, which ``is_whole`` then marks with false.
    """

    def __init__(self, batches: Iterable[Rows], folder: Path, obs_type: Any) -> None:
        self.index, self._values = folder / "index", folder / "values"
        self.files, self.count, self.actions = list[Path](), 0, list[np.ndarray]()
        with contextlib.ExitStack() as stack:
            values = stack.enter_context(self._values.open("wb"))
            for rows in batches:
                records = self._records(rows, obs_type)
                index = self._index(rows, records)
                if not self.count:
                    writer = pyarrow.parquet.ParquetWriter(
                        self.index, index.schema, use_dictionary=False
                    )
                    stack.enter_context(writer)
                writer.write_table(index)
                values.write(records.data)
                self.count += len(records)
                self._see_actions(rows.action[np.isfinite(rows.reward)])
        if not (self.actions and len(self.actions[0])):
            raise ConfigurationError("The log has no row with an action and a reward.")

    def _records(self, rows: Rows, obs_type: Any) -> np.ndarray:
        types = dict.fromkeys(["obs", "next_obs"], obs_type)
        types |= dict.fromkeys(["action", "reward", "logp"], float)
        values = {name: getattr(rows, name) for name in types}
        record = np.dtype([(name, types[name], own.shape[1:]) for name, own in values.items()])
        if rows.next_obs.shape[1] not in (0, rows.obs.shape[1]):
            raise ConfigurationError("--next-obs must name as many numbers as --obs.")
        if self.count and record != self.record:
            where = place(rows.file, rows.lines[0])
            raise ConfigurationError(f"{where} has values of other sizes than {self.files[0]}.")
        self.record: Any = record
        records = np.empty(len(rows.lines), record)
        for name, own in values.items():
            records[name] = own
        return records

    def _index(self, rows: Rows, records: np.ndarray) -> Any:
        self.files += [rows.file] * (self.files[-1:] != [rows.file])
        count, self.keys = len(records), ["time", *(f"key{i}" for i in range(1, len(rows.times)))]
        columns = {
            "row": self.count + np.arange(count),
            "file": np.full(count, len(self.files) - 1, np.int32),
            "line": rows.lines,
            "name": pa.repeat("", count) if rows.episodes is None else rows.episodes,
            "hash": np.fromiter(
                map(hash, np.asarray(records).view(f"V{records.itemsize}").tolist()), np.int64
            ),
            "has_action": np.isfinite(rows.reward),
            "terminated": rows.terminated,
            "truncated": rows.truncated,
        }
        return pa.table(
            columns
            | dict(zip(self.keys, rows.times or [pa.nulls(count, pa.float64())], strict=True))
        )

    def _see_actions(self, actions: np.ndarray) -> None:
        if not self.actions:
            self.actions, self.is_whole = (
                [np.empty(0)] * actions.shape[1],
                np.full(actions.shape[1], True),
            )
        for i, new in enumerate(actions.T):
            seen = np.union1d(self.actions[i], new)
            self.is_whole[i] &= len(seen) <= MOST_ACTIONS and not (seen % 1).any()
            self.actions[i] = seen if self.is_whole[i] else seen[[0, -1]]

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows' values. Mapping the file instead would count it all as memory."""
        distinct, places = np.unique(rows, return_inverse=True)
        starts, size = np.flatnonzero(np.diff(distinct, prepend=-2) > 1), self.record.itemsize
        sizes, parts = np.diff(starts, append=len(distinct)) * size, []
        with self._values.open("rb", buffering=0) as values:
            for offset, length in zip(
                (distinct[starts] * size).tolist(), sizes.tolist(), strict=True
            ):
                values.seek(offset)
                parts.append(values.read(length))
        return np.frombuffer(b"".join(parts), self.record)[places]
