"""Sorts rows into episodes, finds their spaces, and writes them as a recording."""

import glob
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from gymnasium import spaces

from external_env._core.layout import Batch, Layout
from external_env._core.spaces import ONLY_AGENT, Spaces
from external_env._inference.action_scale import ActionScale
from external_env._recording import table
from external_env._recording.writer import write_whole
from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline._import.times import RepeatedHour, unix_seconds

_ROWS_IN_A_FILE = 65_536
# Whole numbers that span more than so many values count as a continuous action.
_MOST_CATEGORIES = 32


@dataclass(frozen=True)
class RawRows:
    """Rows of a log, in the file's order. A reward of NaN marks a row with only an observation."""

    file: Path
    lines: np.ndarray
    episodes: Any
    times: np.ndarray | None
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    logps: np.ndarray | None
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: np.ndarray | None


class Staged:
    """All rows, in a Parquet file in ``folder``, and what is known of their values."""

    def __init__(self, batches: Iterable[RawRows], folder: Path) -> None:
        self._folder, self.files, self.count = folder, list[Path](), 0
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.is_whole: Any = True
        writer = None
        for rows in batches:
            staged = self._stage(rows)
            writer = writer or pyarrow.parquet.ParquetWriter(folder / "rows", staged.schema)
            if staged.schema != writer.schema:
                raise ConfigurationError(
                    f"{rows.file} has values of other sizes than {self.files[0]}."
                )
            writer.write_table(staged)
        if writer is None or not np.isfinite(self.low).all():
            raise ConfigurationError("The log has no row with an action and a reward.")
        writer.close()

    def _stage(self, rows: RawRows) -> Any:
        self.files += [rows.file] * (rows.file not in self.files)
        count, actions = len(rows.rewards), rows.actions[np.isfinite(rows.rewards)]
        unknown, self.width = np.full(count, np.nan), rows.observations.shape[1]
        if rows.next_observations is not None and rows.next_observations.shape[1] != self.width:
            raise ConfigurationError("--next-obs must name as many numbers as --obs.")
        self.low = np.minimum(self.low, actions.min(axis=0, initial=np.inf))
        self.high = np.maximum(self.high, actions.max(axis=0, initial=-np.inf))
        self.is_whole = self.is_whole & (actions % 1 == 0).all(axis=0)
        self.count += count
        columns = {
            # Without a column for it, each file is one run of the system.
            "episode": pa.repeat(f"file-{len(self.files)}", count)
            if rows.episodes is None
            else rows.episodes,
            "time": unknown if rows.times is None else rows.times,
            "file": np.full(count, len(self.files) - 1),
            "line": rows.lines,
            "reward": rows.rewards,
            "logp": unknown if rows.logps is None else rows.logps,
            "terminated": rows.terminated,
            "truncated": rows.truncated,
        }
        nests = {"o": rows.observations, "a": rows.actions, "n": rows.next_observations}
        for name, matrix in nests.items():
            columns |= {
                f"{name}{i}": each for i, each in enumerate(() if matrix is None else matrix.T)
            }
        return pa.table(columns)

    def spaces(self, labels: list[list[str] | None]) -> Spaces:
        """Infers the spaces. ``labels`` has an entry for each action column, if any has labels."""
        low, high = self.low.copy(), self.high.copy()
        is_discrete = self.is_whole & (high - low < _MOST_CATEGORIES)
        for i, own in enumerate(labels):
            if own is not None:
                low[i], high[i], is_discrete[i] = 0, len(own) - 1, True
        counts, starts = (high - low + 1).astype(int), low.astype(int)
        parts = [
            spaces.Discrete(counts[i], start=starts[i])
            if is_discrete[i]
            else spaces.Box(np.float32(low[i : i + 1]), np.float32(high[i : i + 1]))
            for i in range(len(low))
        ]
        action: Any = parts[0] if len(parts) == 1 else spaces.Tuple(parts)
        if len(parts) > 1 and is_discrete.all():
            action = spaces.MultiDiscrete(counts, start=starts)
        elif not is_discrete.any():
            action = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        return Spaces.single(action, spaces.Box(-np.inf, np.inf, (self.width,), np.float32))

    def in_order(self) -> Iterator[Any]:
        """Yields the rows by episode and time. DuckDB sorts on the disk if it has to."""
        settings: Any = {"memory_limit": "120MB", "threads": 1, "temp_directory": str(self._folder)}
        with duckdb.connect(config=settings | {"autoinstall_known_extensions": False}) as database:
            rows = database.read_parquet(glob.escape(str(self._folder / "rows")))
            spellings = rows.aggregate(
                "min(episode) AS one, max(episode) AS other", "lower(nfc_normalize(episode))"
            )
            for one, other in spellings.filter("one <> other").limit(1).fetchall():
                warnings.warn(
                    f"The episodes {one!r} and {other!r} differ only in how they are spelled, and "
                    "are kept apart. If they are one, spell them alike and import the log again.",
                    ExternalEnvWarning,
                    stacklevel=4,
                )
            yield from rows.order("episode, time, file, line").to_arrow_reader(_ROWS_IN_A_FILE)


class StepWriter:
    """Makes steps of the sorted rows: each row's next observation is in the row after it."""

    def __init__(
        self, staged: Staged, described: Spaces, episode_steps: int | None, is_normalized: bool
    ) -> None:
        self.steps = self.episodes = 0
        self._staged, self._spaces, self._episode_steps = staged, described, episode_steps
        self._layouts = described.layouts[ONLY_AGENT]
        self._scale = ActionScale(self._layouts.action, normalize=True) if is_normalized else None
        self._t, self._repeated_hour = 0, RepeatedHour()

    def write(self, folder: Path) -> None:
        held: list[Any] = []
        for number, batch in enumerate(itertools.chain(self._staged.in_order(), [None])):
            rows = pa.Table.from_batches(held if batch is None else [*held, batch]).combine_chunks()
            # Whether a row is its episode's last depends on the two rows after it.
            count = len(rows) if batch is None else max(0, len(rows) - 2)
            held = rows.slice(count).to_batches()
            if count and len(steps := self._steps(rows, count)):
                write_whole(steps, folder / f"imported-{number:08}.parquet")
        if place := self._repeated_hour.place:
            raise ConfigurationError(
                f"{self._staged.files[place[0]]}, after line {place[1]}: an hour comes twice, as "
                "it does when summer time ends. Leave out --time if the rows are in order, or give "
                "the times with their offset from UTC."
            )

    def _steps(self, rows: Any, count: int) -> Any:
        def column(name: str) -> np.ndarray:
            return np.asarray(rows[name].to_numpy())

        def matrix(letter: str) -> np.ndarray | None:
            names = [n for n in rows.column_names if n[0] == letter and n[1:].isdigit()]
            return np.column_stack(list(map(column, names))) if names else None

        names, rewards, seen, given = column("episode"), column("reward"), matrix("o"), matrix("n")
        assert seen is not None
        is_step, terminated = np.isfinite(rewards), column("terminated").copy()
        goes_on = np.append(names[1:] == names[:-1], False)
        before_final = goes_on & ~np.append(is_step[1:], True)
        terminated |= before_final & np.roll(terminated, -1)
        is_flagged = terminated | column("truncated")
        has_next = goes_on & (before_final | ~is_flagged)
        following = (
            np.where(has_next[:, None], np.roll(seen, -1, axis=0), seen) if given is None else given
        )
        kept = np.flatnonzero(is_step[:count])
        is_end = (is_flagged | before_final | ~goes_on)[kept]
        t, is_end = self._number(is_end)
        serials = self.episodes + np.cumsum(is_end) - is_end
        self.steps, self.episodes = self.steps + len(kept), self.episodes + int(is_end.sum())
        times, files, lines = unix_seconds(column("time")), column("file"), column("line")
        pairs = np.flatnonzero((goes_on & (files == np.roll(files, -1)))[:count])
        self._repeated_hour.see(times[pairs], files[pairs], lines[pairs], lines[pairs + 1])
        times, logps = times[kept], column("logp")[kept]
        where = rows.select(["file", "line"]).take(kept)
        drawn = self._parts(self._layouts.action, matrix("a"), kept)
        if self._scale is not None:
            drawn, logps = self._scale.unsquash(drawn), self._scale.to_env_logp(logps)
            actions, drawn = self._scale.to_env(drawn), self._scale.to_env(drawn, clip=False)
        else:
            actions = drawn = self._checked(self._layouts.action, drawn, where)
        if not self._layouts.action.has_continuous:
            self._require(~(logps > 1e-6), where, "the probability is above 1")
        observations, next_observations = (
            self._checked(
                self._layouts.observation, self._parts(self._layouts.observation, each, kept), where
            )
            for each in (seen, following)
        )
        columns = {
            "eps_id": pa.array(
                [
                    f"{table.IMPORTED}{i}:{n}"
                    for i, n in zip(serials.tolist(), names[kept], strict=True)
                ],
                pa.string(),
            ),
            "obs": table.to_array(self._layouts.observation, observations),
            "actions": table.to_array(self._layouts.action, actions),
            "rewards": rewards[kept],
            "new_obs": table.to_array(self._layouts.observation, next_observations),
            "terminateds": terminated[kept],
            "truncateds": is_end & ~terminated[kept],
            "action_logp": pa.array(logps, mask=np.isnan(logps)),
            "t": t,
            "action_logged": np.ones(len(kept), bool),
            "weights_version": pa.nulls(len(kept), pa.int64()),
            "training_enabled": np.ones(len(kept), bool),
            "infos": pa.repeat("{}", len(kept)),
            "time": pa.array(times, table.TIME_TYPE, mask=np.isnan(times)),
            "abandoned": np.zeros(len(kept), bool),
        }
        if self._layouts.action.has_continuous:
            columns["unclipped_actions"] = table.to_array(self._layouts.action, drawn)
        return table.with_metadata(pa.table(columns), self._spaces)

    def _number(self, is_end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each step's number in its episode, and the ends after long episodes are cut."""
        places = np.arange(len(is_end) + 1)
        starts = np.maximum.accumulate(np.append(-self._t, np.where(is_end, places[1:], -self._t)))
        t = (places - starts) % (self._episode_steps or 2**62)
        self._t = int(t[-1])
        return t[:-1], t[1:] == 0

    def _parts(self, layout: Layout, matrix: Any, kept: np.ndarray) -> Batch:
        sizes = [leaf.size for leaf in layout.leaves]
        if sum(sizes) != matrix.shape[1]:
            raise ConfigurationError(
                f"The log has {matrix.shape[1]} numbers for each {layout.name}, but "
                f"{layout.space} has {sum(sizes)}."
            )
        parts = np.split(matrix[kept], np.cumsum(sizes)[:-1], axis=1)
        return [
            part.reshape(-1, *leaf.shape) for part, leaf in zip(parts, layout.leaves, strict=True)
        ]

    def _checked(self, layout: Layout, parts: Batch, where: Any) -> Batch:
        typed = [part.astype(leaf.dtype) for part, leaf in zip(parts, layout.leaves, strict=True)]
        for part, cast, leaf in zip(parts, typed, layout.leaves, strict=True):
            is_exact = leaf.is_continuous or (cast == part).reshape(len(part), leaf.size).all(
                axis=1
            )
            if len(part):
                self._require(
                    leaf.contains(cast) & is_exact,
                    where,
                    f"{layout.label(leaf.path)} is outside {leaf.space}",
                )
        return typed

    def _require(self, is_right: np.ndarray, where: Any, problem: str) -> None:
        if not is_right.all():
            (place,) = where.slice(int(is_right.argmin()), 1).to_pylist()
            raise ConfigurationError(
                f"{self._staged.files[place['file']]}, line {place['line']}: {problem}."
            )
