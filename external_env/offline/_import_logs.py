"""The public call that imports logs."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from external_env._core.spaces import ONLY_AGENT, Spaces
from external_env._recording.reader import files_in
from external_env.errors import ConfigurationError
from external_env.offline._import.files import find
from external_env.offline._import.options import Options, listed

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Imported:
    """What ``import_logs`` has read and written. The steps and the rows left out add up to the rows."""

    steps: int
    episodes: int
    action_space: Any
    observation_space: Any
    labels: dict[str, list[str]]
    """For each column that held words, those words in the order of their numbers."""
    files: list[Path]
    files_left_out: dict[Path, str]
    """The reason for each file or folder that was not read."""
    rows: int
    rows_left_out: dict[str, int]
    """How many rows became no step, by reason."""
    notes: list[str]
    """What to check in the result, such as where episodes were cut at a gap in the times."""


def import_logs(
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    obs: Names = None,
    action: Names = None,
    reward: Names = None,
    episode: Names = None,
    time: Names = None,
    prob: Names = None,
    terminated: Names = None,
    truncated: Names = None,
    next_obs: Names = None,
    spaces: tuple[Any, Any] | None = None,
    labels: Names = None,
    episode_steps: int | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    encoding: str = "utf-8-sig",
    max_gap: float | None = None,
    across_files: str | None = None,
    ends_are_terminal: bool = False,
) -> Imported:
    """Turns CSV or Parquet tables, or the logs of RLlib's ``output=``, into a recording.

    Each row holds an observation, the action that was taken on it, and that action's reward.
    Columns are named in any letter case, by a list or by a text with commas. Without ``obs``,
    ``action`` and ``reward``, the files are read as RLlib's.

    Args:
        files: Files, or folders that are searched for them.
        out: A new or empty folder. Nothing is written there unless the whole log can be read.
        obs: The observation's columns. They may hold words.
        action: The action's columns. They may hold words.
        reward: The reward's column.
        episode: The columns that name the episode. Without any, each file is one episode.
        time: The columns of dates or numbers, by which each episode's rows are sorted.
        prob: The column with the probability, or density, with which the action was chosen.
        terminated: A column that is true where an episode came to its own end.
        truncated: A column that is true where an episode was cut off.
        next_obs: The columns of the observation after the action. By default it is the next row's.
        spaces: The action space and the observation space. By default they are inferred.
        labels: The action's words, in the order of their numbers. By default they are sorted.
        episode_steps: Cut longer episodes into truncated ones of so many steps.
        decimal: ``"."`` or ``","``, if the numbers leave that open.
        time_format: A format for ``strptime``, if the dates leave that open.
        encoding: That of the CSV files.
        max_gap: Cut an episode where more time than this passes, in seconds or in the unit of a
            numeric time. By default it follows from the usual interval between rows.
        across_files: ``"join"`` if episodes go on from file to file, or ``"separate"`` if not.
        ends_are_terminal: Whether an episode that no column marks as truncated has terminated.

    Returns:
        What was read, what was left out, and what was written.

    Raises:
        ConfigurationError: The log cannot be read, or in two ways. The message names the line.

    Example:
        >>> import_logs("log.csv", "steps", obs="inside,outside", action="mode", reward="comfort")
    """
    columns = obs, action, reward, episode, time, prob, terminated, truncated, next_obs, labels
    settings = episode_steps, decimal, time_format, max_gap, across_files, ends_are_terminal
    options, out = Options(*map(listed, columns), *settings), Path(out)
    if out.is_file() or files_in(out):
        raise ConfigurationError(
            f"{out} is a file, or holds a recording already. Choose another --out."
        )
    given = [files] if isinstance(files, str | os.PathLike) else files
    paths, left_out = find(list(map(Path, given)), are_tables=bool(options.obs))
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".import-", dir=out.absolute().parent) as name:
            described = Spaces.single(*spaces) if spaces else None
            imported = _convert(paths, Path(name), options, described, encoding)
            out.mkdir(exist_ok=True)
            for file in files_in(Path(name)):
                shutil.move(file, out / file.name)
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {out}: {error.strerror or error}.") from error
    return replace(imported, files_left_out=left_out)


def _convert(
    files: list[Path], folder: Path, options: Options, described: Spaces | None, encoding: str
) -> Imported:
    import duckdb

    from external_env.offline._import import (
        columns,
        order,
        rllib_logs,
        spaces,
        steps,
        store,
        tables,
    )

    layouts = described.layouts[ONLY_AGENT] if described else None
    options = spaces.ordered_by_keys(options, described) if described else options
    obs_type = np.result_type(
        np.float32, *(leaf.dtype for leaf in layouts.observation.leaves) if layouts else ()
    )
    with duckdb.connect(config={"threads": 1, "temp_directory": str(folder)}) as database:
        read = tables.Tables(options.columns, encoding, database, folder)
        reader = columns.TableReader(files, options, read) if options.obs else None
        stored = store.Store(reader or rllib_logs.read(files, layouts), folder, obs_type)
        described = described or spaces.infer(stored, options, reader.counts if reader else [])
        database.execute("SET memory_limit = '100MB'")  # It sorts on the disk beyond that.
        options = options if reader else replace(options, across_files="join")
        ordered = order.Order(database, stored, options, reader.times if reader else None)
        writer = steps.StepWriter(stored, described, options)
        writer.write(ordered, folder)
    rows, words = stored.count + read.left_out.total(), reader.words if reader else {}
    left_out = dict(read.left_out + writer.left_out)
    written = writer.steps, writer.episodes, *described.as_declared()
    return Imported(*written, words, files, {}, rows, left_out, writer.notes)
