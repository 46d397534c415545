"""Reads a recording episode by episode, holding only those that were open at the same time."""

import hashlib
import itertools
import json
import logging
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tree

from external_env._inference.action_scale import ActionScale
from external_env._recording import table
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError

_ROWS_AT_ONCE = 8192
_HELD_OUT_OF = 10
_WHAT_MAKES_A_STEP = ["eps_id", "agent_id", "t", "time", "rewards", "actions"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordedEpisode:
    """One episode of one agent. Each column is an array, or a nest of them, by step."""

    eps_id: str
    observations: Any
    actions: Any
    drawn_actions: Any
    """The actions as they were before they were clipped into the space."""
    rewards: np.ndarray
    next_observations: Any
    logps: np.ndarray
    """The behaviour's log-probabilities, which are NaN where unknown."""
    terminated: np.ndarray
    truncated: np.ndarray
    abandoned: np.ndarray
    has_every_step: bool = True
    """False if a file with some of its steps is missing."""

    @property
    def has_ended(self) -> bool:
        """Whether it is there from its start to its end, so that its return is known."""
        has_end = bool(self.terminated[-1] or self.truncated[-1]) and not self.abandoned[-1]
        return has_end and self.has_every_step


@dataclass(frozen=True)
class RecordingFiles:
    """The files that were there when it was opened."""

    files: list[Path]
    spaces: Spaces

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RecordingFiles":
        path = Path(path).absolute()
        files = [path] if path.is_file() else files_in(path)
        if not files:
            raise ConfigurationError(f"There is no recording in {path}: it has no .parquet file.")
        spaces = spaces_in(files[0])
        for file in files:
            if spaces_in(file) != spaces:
                raise ConfigurationError(f"{file} has other spaces than {files[0]}.")
        return cls(_without_copies(files), spaces)

    def count_episodes(self) -> int:
        ids = [_read(file, ["eps_id"])["eps_id"].unique() for file in self.files]
        return len(pa.chunked_array(ids).unique())

    def count_steps(self) -> tuple[int, int]:
        """Returns how many there are, and how many lack their behaviour's probability."""
        steps, unknown = np.sum(list(map(self._count_steps_in, self.files)), axis=0)
        return int(steps), int(unknown)

    def _count_steps_in(self, file: Path) -> tuple[int, int]:
        logps, is_logged = _read(file, ["action_logp", "action_logged"])
        of_policy = logps.to_numpy()[~is_logged.to_numpy()]
        # Format version 1 gave every greedy continuous action the same made-up density.
        actions = [each.action for each in self.spaces.layouts.values()]
        is_made_up = any(
            np.allclose(of_policy, -ActionScale(each, normalize=normalize).log_unsquash)
            for each in actions
            for normalize in (True, False)
            if each.has_continuous
        )
        return len(logps), logps.null_count + is_made_up * len(of_policy)

    def batches(self) -> Iterator[Any]:
        for file in self.files:
            yield from batches_in(file)

    def episodes(self, batches: Iterable[Any]) -> Iterator[RecordedEpisode]:
        """Yields one agent's episodes in the order that they ended, and then the unfinished."""
        pieces: dict[str, list[Any]] = {}
        for batch in batches:
            columns = self._columns(batch)
            rows: dict[str, list[int]] = {}
            for i, eps_id in enumerate(batch["eps_id"].to_pylist()):
                rows.setdefault(eps_id, []).append(i)
            for eps_id, own in sorted(rows.items(), key=lambda item: item[1][-1]):
                piece = [_take(column, np.array(own)) for column in columns]
                pieces.setdefault(eps_id, []).append(piece)
                if piece[-3][-1] or piece[-4][-1]:
                    yield _joined(eps_id, pieces.pop(eps_id))
        for eps_id, unfinished in pieces.items():
            yield _joined(eps_id, unfinished)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Step by step, for any number of agents, with values of the spaces' own types."""
        nested = {"obs": "observation", "new_obs": "observation", "actions": "action"}
        for batch in self.batches():
            rows = batch.select([n for n in batch.schema.names if n not in nested]).to_pylist()
            places: dict[Any, list[int]] = {}
            for i, row in enumerate(rows):
                row["agent_id"] = json.loads(row.get("agent_id", "null"))
                row["infos"] = json.loads(row["infos"])
                places.setdefault(row["agent_id"], []).append(i)
            for (agent, own), (name, what) in itertools.product(places.items(), nested.items()):
                column = table.from_column(self.spaces, agent, what, batch[name].take(own))
                for n, i in enumerate(own):
                    rows[i][name] = _take(column, n)
            yield from rows

    def rows_by_episode(self) -> Iterator[tuple[list[dict[str, Any]], bool]]:
        """Yields each episode's rows in the order of its actions, and whether all are there."""
        ids = (eps_id for batch in self.batches() for eps_id in batch["eps_id"].to_pylist())
        sizes = Counter(ids)
        rows: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows():
            eps_id = row["eps_id"]
            rows.setdefault(eps_id, []).append(row)
            if len(rows[eps_id]) == sizes[eps_id]:
                own = sorted(rows.pop(eps_id), key=lambda row: row.get("env_t", row["t"]))
                steps: dict[Any, list[int]] = {}
                for each in own:
                    steps.setdefault(each["agent_id"], []).append(each["t"])
                yield own, all(map(_counts_from_zero, steps.values()))

    def _columns(self, batch: Any) -> list[Any]:
        def nest(what: str, name: str) -> Any:
            return table.from_column(self.spaces, ONLY_AGENT, what, batch[name])

        def flat(name: str) -> np.ndarray:
            return np.asarray(batch[name].to_numpy(zero_copy_only=False))

        drawn = "unclipped_actions" if "unclipped_actions" in batch.schema.names else "actions"
        return [
            *(nest("observation", "obs"), nest("action", "actions"), nest("action", drawn)),
            *(flat("rewards"), nest("observation", "new_obs"), flat("action_logp")),
            *(flat("terminateds"), flat("truncateds"), flat("abandoned"), flat("t")),
        ]


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.parquet") if not file.name.startswith((".", "_")))


def is_held_out(eps_id: str) -> bool:
    """Picks a tenth of the episodes, and always the same ones."""
    return hashlib.sha256(eps_id.encode()).digest()[0] % _HELD_OUT_OF == 0


def spaces_in(file: Path) -> Spaces:
    with _named(file):
        return table.spaces_of(pyarrow.parquet.read_schema(file), file)


@contextmanager
def _named(file: object) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise ConfigurationError(
            f"Cannot read {file}: {' '.join(str(error).split())}. If it is damaged, move it away, "
            "and its episodes are left out."
        ) from error


def _read(file: Path, columns: list[str]) -> Any:
    """Returns those of the columns that the file has."""
    with _named(file), pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as opened:
        return opened.read([name for name in columns if name in opened.schema_arrow.names])


def _without_copies(files: list[Path]) -> list[Path]:
    """Leaves out a file whose steps another begins with, as a file that has grown since does."""
    kept: dict[str, list[Path]] = {}
    # The original has the shortest name, and so the right place in the order.
    for file in sorted(files, key=lambda each: len(each.name)) if len(files) > 1 else files:
        steps = _read(file, _WHAT_MAKES_A_STEP)
        alike = kept.setdefault(repr(steps.slice(0, 1).to_pylist()), [])
        for other in alike:
            theirs = _read(other, _WHAT_MAKES_A_STEP)
            if steps.slice(0, len(theirs)).equals(theirs.slice(0, len(steps))):
                whole, copy = (file, other) if len(steps) > len(theirs) else (other, file)
                _log.warning("%s repeats the steps of %s, and is left out.", copy, whole.name)
                alike[alike.index(other)] = whole
                break
        else:
            alike.append(file)
    return sorted(file for alike in kept.values() for file in alike)


def batches_in(file: str | Path, shard: int = 0, shards: int = 1) -> Iterator[Any]:
    """The file's rows, of the episodes in one shard."""
    with _named(file), pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as opened:
        for batch in opened.iter_batches(_ROWS_AT_ONCE):
            if shards > 1:
                ids = batch["eps_id"].to_pylist()
                batch = batch.filter([zlib.crc32(i.encode()) % shards == shard for i in ids])
            if "abandoned" not in batch.schema.names:  # Format version 1.
                batch = batch.append_column("time", pa.nulls(len(batch), table.TIME_TYPE))
                batch = batch.append_column("abandoned", pa.repeat(False, len(batch)))
            if "policy_id" not in batch.schema.names:  # Format versions 1 and 2.
                batch = batch.append_column("policy_id", pa.nulls(len(batch), pa.int64()))
            if len(batch):
                yield batch


def _take(column: Any, rows: Any) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    return tree.map_structure(lambda leaf: leaf[rows], column)


def _joined(eps_id: str, pieces: list[list[Any]]) -> RecordedEpisode:
    columns = pieces[0]
    if len(pieces) > 1:
        columns = tree.map_structure(lambda *parts: np.concatenate(parts), *pieces)
    *columns, steps = columns
    return RecordedEpisode(eps_id, *columns, has_every_step=_counts_from_zero(steps))  # type: ignore[misc]


def _counts_from_zero(steps: Any) -> bool:
    return np.array_equal(steps, np.arange(len(steps)))
