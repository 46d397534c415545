"""The public call that imports logs."""

import csv
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from external_env._recording.reader import files_in
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError
from external_env.offline._import.files import find
from external_env.offline._import.options import Options

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Imported:
    """What ``import_logs`` has read and written. Each row became a step, or was left out."""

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
    normalize_actions: bool | None = None,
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
        normalize_actions: For RLlib's logs, the setting with which they were written. By default
            it is taken to be true, unless the actions look like the env's own.

    Returns:
        What was read, what was left out, and what was written.

    Raises:
        ConfigurationError: The log is damaged or has two readings. The message names the line.

    Example:
        >>> import_logs("log.csv", "steps", obs="inside,outside", action="mode", reward="comfort")
    """
    import duckdb

    given = {"obs": obs, "action": action, "reward": reward, "episode": episode, "time": time}
    given |= {"prob": prob, "terminated": terminated, "truncated": truncated, "next_obs": next_obs}
    columns, out = {role: _listed(names) for role, names in given.items()}, Path(out)
    settings = decimal, time_format, encoding, max_gap, across_files, ends_are_terminal
    options = Options(columns, _listed(labels), episode_steps, *settings, normalize_actions)
    if out.is_file() or files_in(out):
        raise ConfigurationError(f"{out} is a file, or holds a recording. Choose another --out.")
    try:
        paths = list(map(Path, [files] if isinstance(files, str | os.PathLike) else files))
        paths, left_out = find(paths, are_tables=bool(columns["obs"]))
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".import-", dir=out.absolute().parent) as name:
            config: Any = {"threads": 1, "temp_directory": name, "autoinstall_known_extensions": 0}
            with duckdb.connect(config=config) as database:
                described = Spaces.single(*spaces) if spaces else None
                imported = _convert(paths, options, described, database, Path(name))
            out.mkdir(exist_ok=True)
            for file in files_in(Path(name)):
                shutil.move(file, out / file.name)
    except (OSError, duckdb.OperationalError) as error:
        raise ConfigurationError(f"Cannot import to {out}: {error}.") from error
    return replace(imported, files_left_out=left_out)


def _listed(names: Names) -> list[str]:
    listed = next(csv.reader([names], skipinitialspace=True)) if isinstance(names, str) else names
    return [each.strip() for each in listed or () if each.strip()]


def _convert(
    files: list[Path], options: Options, given: Spaces | None, database: Any, folder: Path
) -> Imported:
    from external_env.offline._import import columns, order, rllib_logs, spaces, steps, store

    layouts, obs_type = given.layouts[ONLY_AGENT] if given else None, np.dtype(np.float32)
    if layouts:
        spaces.order_by_keys(options.columns, layouts)
        obs_type = np.result_type(obs_type, *(leaf.dtype for leaf in layouts.observation.leaves))
    reader = columns.TableReader(files, options, database, folder)
    if options.columns["obs"]:
        stored = store.Store(reader, folder, obs_type)
        stored = store.Store(reader, folder, obs_type) if reader.decide() else stored
    else:
        stored = store.Store(rllib_logs.read(files, layouts), folder, obs_type)
        options = replace(options, across_files=options.across_files or "join")
    given = given or spaces.infer(stored, options, reader.counts)
    scale, notes = None, list[str]()
    if not options.columns["obs"]:
        layout = given.layouts[ONLY_AGENT].action
        scale, notes = rllib_logs.action_scale(stored, layout, options.normalize_actions)
    writer = steps.StepWriter(stored, given, options, scale)
    copies, repeats = order.sort(database, stored, options, reader.times)
    writer.left_out["a copy of another row"] = copies
    notes += repeats + writer.write(order.outcomes(database, stored, options), folder)
    skipped, written = reader.tables.left_out, (writer.steps, writer.episodes, *given.as_declared())
    rows, left_out = stored.count + skipped.total(), dict(skipped + writer.left_out)
    return Imported(*written, reader.words, files, {}, rows, left_out, notes)
