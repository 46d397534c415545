"""Writes the sorted rows as a recording's steps, and counts those that are none."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from external_env._inference.action_scale import ActionScale
from external_env._recording import table
from external_env._recording.writer import write_whole
from external_env._spaces.layout import Batch, Layout
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError
from external_env.offline._import.files import place
from external_env.offline._import.options import Options
from external_env.offline._import.store import NAME_SEPARATOR, Store

_ROWS_IN_A_FILE, _BYTES_IN_A_FILE = 32_768, 2**22
_NOTES = {
    "is_cut": "Episodes were cut at gaps in the times ({:,} in all, the first after {}). To set "
    "the longest interval of one step, pass --max-gap.",
    "is_tie": "Rows that share a time keep the file's order ({:,} in all, the first at {}). If "
    "they are of different episodes, add a column to --episode.",
    "is_lost": "An episode's last row has no next observation, so it is no step ({:,} in all, the "
    "first at {}). If those episodes terminated, pass --terminated or --ends-are-terminal.",
}


class StepWriter:
    """Counts the steps and episodes, and the rows that are ``left_out`` by reason.

    Only RLlib's logs have a ``scale``, which gives the env's actions for the logged ones.
    """

    def __init__(
        self, store: Store, spaces: Spaces, options: Options, scale: ActionScale | None
    ) -> None:
        self.steps = self.episodes = self._t = 0
        self._store, self._spaces, self._options, self._scale = store, spaces, options, scale
        self.left_out, self._layouts = Counter[str](), spaces.layouts[ONLY_AGENT]

    def write(self, outcomes: Any, folder: Path) -> list[str]:
        """Returns notes on what the user should check."""
        size = max(1, min(_ROWS_IN_A_FILE, _BYTES_IN_A_FILE // self._store.record.itemsize))
        marked, first = Counter[str](), dict[str, str]()
        for number, rows in enumerate(outcomes.to_arrow_reader(size)):
            steps, actions = rows.filter(rows["is_step"]), rows["has_action"].true_count
            self.left_out["only an episode's last observation"] += len(rows) - actions
            self.left_out["without a next observation"] += actions - len(steps)
            for mark in (each for each in _NOTES if rows[each].true_count):
                marked[mark] += rows[mark].true_count
                first.setdefault(mark, self._place(rows, np.asarray(rows[mark])))
            if len(steps):
                write_whole(self._table(steps), folder / f"imported-{number:08}.parquet")
        notes = [_NOTES[mark].format(count, first[mark]) for mark, count in marked.items()]
        if not self.steps:
            raise ConfigurationError(" ".join(["The log has no whole step.", *notes]))
        return notes

    def _table(self, rows: Any) -> Any:
        count, layouts, is_rllib = len(rows), self._layouts, not self._options.columns["obs"]
        both = self._store.read(np.concatenate([rows["row"], rows["next"]]))
        terminated, ends = np.asarray(rows["is_terminal"]), np.asarray(rows["is_end"])
        values = both[:count]
        following = values["next_obs"] if values["next_obs"].size else both[count:]["obs"]
        t, is_end = self._number(ends)
        serials = pa.array(self.episodes + np.cumsum(is_end) - is_end).cast(pa.string())
        self.steps, self.episodes = self.steps + count, self.episodes + int(is_end.sum())
        drawn, logps = split(layouts.action, values["action"]), values["logp"]
        actions = drawn
        if scale := self._scale:
            drawn, logps = scale.unsquash(drawn), scale.to_env_logp(logps)
            actions, drawn = scale.to_env(drawn), scale.to_env(drawn, clip=False)
        if not layouts.action.has_continuous:
            self._require(~(logps > 1e-6), rows, "the probability is above 1")
        names = pc.replace_substring(rows["name"], NAME_SEPARATOR, " ")
        if not (self._options.columns["episode"] or is_rllib):
            names = pa.array([f"file-{part + 1}" for part in rows["part"].to_pylist()])
        # Numbers that are no Unix times from 1973 to 2286, in some unit, only order the rows.
        scaled = [np.asarray(rows["time"]) / unit for unit in (1, 1e3, 1e6, 1e9)]
        times = np.select([(each > 1e8) & (each < 1e10) for each in scaled], scaled, np.nan)
        columns = {
            "eps_id": pc.binary_join_element_wise(table.IMPORTED, serials, ":", names, ""),
            "obs": self._array(layouts.observation, values["obs"], rows),
            "actions": self._array(layouts.action, actions, rows),
            "rewards": values["reward"].ravel(),
            "new_obs": self._array(layouts.observation, following, rows),
            "terminateds": terminated,
            "truncateds": is_end & ~terminated,
            "action_logp": pa.array(logps, mask=np.isnan(logps)),
            "t": t,
            "action_logged": np.ones(count, bool),
            "weights_version": pa.nulls(count, pa.int64()),
            "training_enabled": np.ones(count, bool),
            "infos": pa.repeat("{}", count),
            "time": pa.array(times, table.TIME_TYPE, mask=np.isnan(times)),
            "abandoned": is_rllib & ends & ~terminated & ~np.asarray(rows["is_truncated"]),
        }
        if layouts.action.has_continuous:
            unclipped = table.to_array(layouts.action, drawn) if is_rllib else columns["actions"]
            columns["unclipped_actions"] = unclipped
        return table.finished(pa.table(columns), self._spaces)

    def _number(self, is_end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each step's number in its episode, and the ends after long episodes are cut."""
        places = np.arange(len(is_end) + 1)
        starts = np.maximum.accumulate(np.append(-self._t, np.where(is_end, places[1:], -self._t)))
        t = (places - starts) % (self._options.episode_steps or 2**62)
        self._t = int(t[-1])
        return t[:-1], t[1:] == 0

    def _array(self, layout: Layout, values: np.ndarray | Batch, rows: Any) -> Any:
        parts = values if isinstance(values, list) else split(layout, values)
        typed = [part.astype(leaf.dtype) for part, leaf in zip(parts, layout.leaves, strict=True)]
        for part, cast, leaf in zip(parts, typed, layout.leaves, strict=True):
            is_exact = leaf.is_continuous or (cast == part).reshape(len(part), -1).all(axis=1)
            problem = f"{layout.label(leaf.path)} is outside {leaf.space}"
            self._require(leaf.contains(cast) & is_exact, rows, problem)
        return table.to_array(layout, typed)

    def _require(self, is_right: np.ndarray, rows: Any, problem: str) -> None:
        if not is_right.all():
            raise ConfigurationError(f"{self._place(rows, ~is_right)}: {problem}.")

    def _place(self, rows: Any, is_meant: np.ndarray) -> str:
        (row,) = rows.slice(int(is_meant.argmax()), 1).to_pylist()
        return place(self._store.files[row["file"]], row["line"])


def split(layout: Layout, matrix: np.ndarray) -> Batch:
    sizes = [leaf.size for leaf in layout.leaves]
    if sum(sizes) != matrix.shape[1]:
        found = f"The log has {matrix.shape[1]} numbers for each {layout.name}"
        raise ConfigurationError(f"{found}, but {layout.space} has {sum(sizes)}.")
    parts = zip(np.split(matrix, np.cumsum(sizes)[:-1], axis=1), layout.leaves, strict=True)
    return [part.reshape(-1, *leaf.shape) for part, leaf in parts]
