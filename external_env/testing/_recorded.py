"""Reads a recording as the calls that would have made it."""

import itertools
import os
from typing import Any

import numpy as np
import tree

from external_env._recording.reader import RecordingFiles
from external_env._recording.table import IMPORTED
from external_env._spaces.spaces import Spaces
from external_env.testing._call_log import Entry
from external_env.testing._reported import ReportedEpisode, ReportedStep


def read_recording(
    path: str | os.PathLike[str], steps: int
) -> tuple[Spaces, list[ReportedEpisode], bool]:
    """Returns the spaces, the first steps' trajectories, and whether their ends were observed.

    An imported log may lack its episodes' last observations, and then repeats the ones before.
    """
    files, has_last_observations = RecordingFiles.open(path), True
    serials: dict[str, int] = {}
    trajectories: dict[tuple[str, Any], ReportedEpisode] = {}
    for row in itertools.islice(files.rows(), steps):
        key = row["eps_id"], row["agent_id"]
        if key not in trajectories:
            serial = serials.setdefault(row["eps_id"], len(serials))
            start = _entry(path, row, "start_episode")
            trajectories[key] = ReportedEpisode(start, row["agent_id"], serial=serial)
        _add_step(trajectories[key], path, row)
        if row["eps_id"].startswith(IMPORTED) and row["truncateds"]:
            pairs = zip(tree.flatten(row["obs"]), tree.flatten(row["new_obs"]), strict=True)
            has_last_observations &= not all(np.array_equal(*pair) for pair in pairs)
    return files.spaces, list(trajectories.values()), has_last_observations


def _add_step(trajectory: ReportedEpisode, path: object, row: dict[str, Any]) -> None:
    if row["action_logged"]:
        logged = {"action": row["actions"], "action_logp": row["action_logp"]}
        calls = [_entry(path, row, "log_action", observation=row["obs"], **logged)]
    else:
        calls = [_entry(path, row, "get_action", observation=row["obs"])]
        calls[0].result = row["actions"]
    if trajectory.steps:
        trajectory.steps[-1].entries.append(calls[0])
    if row["rewards"]:
        calls.append(_entry(path, row, "log_returns", reward=row["rewards"]))
    if row["terminateds"] or row["truncateds"]:
        last = {"observation": row["new_obs"], "truncated": row["truncateds"]}
        trajectory.end, trajectory.has_left = _entry(path, row, "end_episode", **last), True
        calls.append(trajectory.end)
    trajectory.steps.append(
        ReportedStep(
            row["obs"], row["actions"], calls, row["rewards"], row["new_obs"], row["action_logp"]
        )
    )


def _entry(path: object, row: dict[str, Any], name: str, **arguments: Any) -> Entry:
    own_id = row["eps_id"].partition(":")[2] or row["eps_id"]
    agent = "" if row["agent_id"] is None else f", agent {row['agent_id']!r}"
    location = f"{path}, episode {row['eps_id']!r}{agent}, step {row['t']}"
    return Entry(name, {"episode_id": own_id, **arguments}, location=location)
