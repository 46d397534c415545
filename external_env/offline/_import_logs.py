"""The public call that imports logs."""

import csv
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from external_env._core.spaces import ONLY_AGENT, Spaces
from external_env._recording.reader import files_in
from external_env.errors import ConfigurationError

Names = str | Sequence[str] | None
_SUFFIXES = (".csv", ".tsv", ".json", ".parquet")


@dataclass(frozen=True)
class Imported:
    """What ``import_logs`` has written."""

    steps: int
    episodes: int
    action_space: Any
    observation_space: Any
    labels: dict[str, list[str]]
    """For each action column that held words, those words in the order of their numbers."""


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
) -> Imported:
    """Turns CSV or Parquet tables, or the logs of RLlib's ``output=``, into a recording.

    Each row holds an observation, the action that was taken on it, and that action's reward.
    Columns are named in any letter case, by a list or by a text with commas. Without ``obs``,
    ``action`` and ``reward``, the files are read as RLlib's, which hold pickles: trust them first.

    Args:
        files: Files, or folders that are searched for them.
        out: A new or empty folder. Nothing is written there unless the whole log can be read.
        obs: The observation's columns.
        action: The action's columns. They may hold words.
        reward: The reward's column.
        episode: The columns that name the episode. Without any, each file is one episode.
        time: A column of dates or numbers, by which each episode's rows are sorted.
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

    Returns:
        The numbers of steps and episodes, the spaces, and the labels.

    Raises:
        ConfigurationError: A file or a cell cannot be read. The message names its line and column.

    Example:
        >>> import_logs("log.csv", "steps", obs="inside,outside", action="mode", reward="comfort")
    """
    from external_env.offline._import import rllib_logs, steps
    from external_env.offline._import.columns import Columns, TableReader

    given = {"obs": obs, "action": action, "reward": reward, "episode": episode, "time": time}
    given |= {"prob": prob, "terminated": terminated, "truncated": truncated, "next_obs": next_obs}
    roles, out = {role: _listed(names) for role, names in given.items()}, Path(out)
    _require_arguments(roles, out, episode_steps, decimal)
    paths, words = _files(files), dict[str, list[str]]()
    rows: Iterable[steps.RawRows] = itertools.chain.from_iterable(map(rllib_logs.read, paths))
    if roles["obs"]:
        if spaces:
            _order_by_keys(roles, Spaces.single(*spaces))
        rows = reader = TableReader(
            paths, Columns(roles, encoding, decimal, time_format, _listed(labels))
        )
        words = reader.labels
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".import-", dir=out.absolute().parent) as name:
            staged = steps.Staged(rows, Path(name))
            described = (
                Spaces.single(*spaces)
                if spaces
                else staged.spaces(list(map(words.get, roles["action"])))
            )
            # RLlib logs a bounded action on the policy's scale, from -1 to 1.
            writer = steps.StepWriter(
                staged, described, episode_steps, bool(spaces and not roles["obs"])
            )
            writer.write(Path(name))
            out.mkdir(exist_ok=True)
            for file in files_in(Path(name)):
                shutil.move(file, out / file.name)
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {out}: {error.strerror or error}.") from error
    return Imported(writer.steps, writer.episodes, *described.as_declared(), words)


def _order_by_keys(roles: dict[str, list[str]], spaces: Spaces) -> None:
    from external_env.offline._import.keys import order_for

    layouts = spaces.layouts[ONLY_AGENT]
    of_obs = order_for(layouts.observation, roles["obs"], "--obs")
    of_action = order_for(layouts.action, roles["action"], "--action")
    for role, order in ("obs", of_obs), ("next_obs", of_obs), ("action", of_action):
        if len(roles[role]) == len(order):
            roles[role] = [roles[role][i] for i in order]


def _listed(names: Names) -> list[str]:
    listed = next(csv.reader([names], skipinitialspace=True)) if isinstance(names, str) else names
    return [each.strip() for each in listed or () if each.strip()]


def _require_arguments(
    roles: dict[str, list[str]], out: Path, episode_steps: int | None, decimal: str | None
) -> None:
    if any(roles.values()) and not all(roles[role] for role in ("obs", "action", "reward")):
        raise ConfigurationError("A table needs all of --obs, --action and --reward.")
    for role in "reward", "time", "prob", "terminated", "truncated":
        if len(roles[role]) > 1:
            raise ConfigurationError(f"--{role} takes one column, not {roles[role]}.")
    if decimal not in (None, ".", ",") or (episode_steps is not None and episode_steps < 1):
        raise ConfigurationError("--decimal must be . or , and --episode-steps 1 or more.")
    if out.is_file() or files_in(out):
        raise ConfigurationError(
            f"{out} is a file, or holds a recording already. Choose another --out."
        )


def _files(given: Any) -> list[Path]:
    found = []
    for path in map(Path, [given] if isinstance(given, str | os.PathLike) else given):
        inside = sorted(
            each for each in path.rglob("*") if each.suffix.lower() in _SUFFIXES and each.is_file()
        )
        if not (path.is_file() or inside):
            raise ConfigurationError(f"There is no CSV, Parquet or JSON file at {path}.")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise ConfigurationError(f"{path} is a workbook. Save its sheet as CSV first.")
        found += inside or [path]
    return list(dict.fromkeys(found))
