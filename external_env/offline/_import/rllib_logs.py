"""Reads what RLlib's ``output=`` has written: JSON on its old API stack, and Parquet on the new."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tree
from gymnasium.spaces import flatdim

from external_env._core.layout import Layout
from external_env._core.messages import describe
from external_env.errors import ConfigurationError
from external_env.offline._import.arrays import decompressed, episode_state
from external_env.offline._import.files import is_parquet
from external_env.offline._import.store import Rows

_NESTS = "obs", "new_obs", "actions"
_USED = *_NESTS, "eps_id", "t", "rewards", "terminateds", "truncateds", "dones"
_USED += "action_logp", "action_prob"


def read(files: list[Path], layouts: Any) -> Iterator[Rows]:
    """Each row's time is its number in its episode, so that a step that comes twice is known."""
    counts, starts, write = Counter[str](), set[Any](), None
    for file in files:
        try:
            done = 0
            for columns in (_parquet_batches if is_parquet(file) else _json_batches)(file):
                names = [str(each) for each in columns["eps_id"]]
                # One write makes many files. By default, it starts over with the first row.
                if write != (write := (file.parent, file.name.rpartition("_")[0])):
                    start = names[0], *(each[0].tobytes() for each in tree.flatten(columns["obs"]))
                    counts = Counter() if start in starts else counts
                    starts.add(start)
                if "t" not in columns:
                    columns["t"] = [counts.update([name]) or counts[name] for name in names]
                yield _rows(file, done + 1 + np.arange(len(names)), names, columns, layouts)
                done += len(names)
        except ConfigurationError:
            raise
        except Exception as error:
            raise ConfigurationError(
                f"{file} cannot be read as a log of RLlib's ({describe(error)}). For any other "
                "table, name its columns with --obs, --action and --reward."
            ) from error


def _json_batches(file: Path) -> Iterator[dict[str, Any]]:
    with file.open(encoding="utf-8-sig") as lines:
        for batch in map(json.loads, filter(str.strip, lines)):
            first, *others = batch.get("policy_batches", {"": batch}).values()
            if others or np.any(decompressed(first.get("agent_index", 0))):
                raise ConfigurationError(f"{file} has many agents, and only one can be imported.")
            columns = {name: decompressed(first[name]) for name in _USED if name in first}
            yield columns | {name: _arrays(columns[name]) for name in _NESTS if name in columns}


def _parquet_batches(file: Path) -> Iterator[dict[str, Any]]:
    with pyarrow.parquet.ParquetFile(file) as opened:
        if opened.schema_arrow.names == ["item"]:
            yield from (
                _episode(episode_state(each[0][0].as_py())) for each in opened.iter_batches(1)
            )
            return
        for batch in opened.iter_batches(256):
            yield {
                name: own if name == "eps_id" else _stacked(list(map(decompressed, own)))
                for name, own in batch.to_pydict().items()
                if name in _USED
            }


def _episode(state: dict[str, Any]) -> dict[str, Any]:
    def column(buffer: dict[str, Any]) -> Any:
        data = _arrays(buffer["data"]) if buffer["finalized"] else _stacked(buffer["data"])
        return tree.map_structure(lambda leaf: leaf[buffer["lookback"] :], data)

    seen, rewards = column(state["observations"]), column(state["rewards"])
    is_last, outputs = (
        np.arange(len(rewards)) == len(rewards) - 1,
        state["extra_model_outputs"] or {},
    )
    return {name: column(outputs[name]) for name in outputs if name in _USED} | {
        "eps_id": [state["id_"]] * len(rewards),
        "t": state["t_started"] + np.arange(len(rewards)),
        "obs": tree.map_structure(lambda leaf: leaf[:-1], seen),
        "new_obs": tree.map_structure(lambda leaf: leaf[1:], seen),
        "actions": column(state["actions"]),
        "rewards": rewards,
        "terminateds": is_last & state["is_terminated"],
        "truncateds": is_last & state["is_truncated"],
    }


def _arrays(column: Any) -> Any:
    """JSON has a list where an array was, and an array of objects has a nest in each row."""
    if isinstance(column, dict):
        return {name: _arrays(each) for name, each in column.items()}
    return _stacked(column) if isinstance(column, list) else column


def _stacked(rows: list[Any]) -> Any:
    if (
        tree.is_nested(rows[0])
        and not all(isinstance(each, int | float) for each in tree.flatten(rows[0]))
        or isinstance(rows[0], dict)
    ):
        keys = rows[0] if isinstance(rows[0], dict) else range(len(rows[0]))
        return {key: _stacked([row[key] for row in rows]) for key in keys}
    return np.array(rows)


def _rows(
    file: Path, lines: np.ndarray, names: list[str], columns: dict[str, Any], layouts: Any
) -> Rows:
    def flat(*keys: str, default: float = 0.0) -> np.ndarray:
        values = next((columns[key] for key in keys if key in columns), default)
        return np.full(len(lines), np.ravel(np.asarray(values, float)))

    def matrix(key: str, layout: Layout | None) -> np.ndarray:
        leaves = [np.reshape(each, (len(lines), -1)) for each in tree.flatten(columns.get(key, ()))]
        values = np.hstack([np.empty((len(lines), 0)), *leaves])
        return _in_order_of(layout, values) if layout else values

    if not layouts and any(each.dtype.kind == "f" for each in tree.flatten(columns["actions"])):
        raise ConfigurationError(
            f"{file} has continuous actions, which RLlib logs on a scale from -1 to 1 if they are "
            "bounded. Pass --spaces, so that they get your env's scale."
        )
    obs, new_obs = (matrix(key, layouts and layouts.observation) for key in _NESTS[:2])
    actions, rewards = (
        matrix("actions", layouts and layouts.action),
        flat("rewards", default=np.nan),
    )
    if not (
        is_finite := np.isfinite(np.column_stack([obs, new_obs, actions, rewards])).all(axis=1)
    ).all():
        raise ConfigurationError(f"{file}: step {lines[is_finite.argmin()]} holds NaN or infinity.")
    with np.errstate(divide="ignore"):
        logps = (
            flat("action_logp")
            if "action_logp" in columns
            else np.log(flat("action_prob", default=np.nan))
        )
    truncated = flat("truncateds") > 0
    terminated = flat("terminateds", "dones") > 0
    return Rows(
        file,
        lines,
        pa.array(names),
        [flat("t")],
        obs,
        new_obs,
        actions,
        rewards,
        logps,
        terminated,
        truncated,
    )


def _in_order_of(layout: Layout, values: np.ndarray) -> np.ndarray:
    """RLlib sorts the keys of a Dict, and its old API stack logs a category as a one-hot vector."""
    leaves, parts, start = layout.leaves, {}, 0
    is_one_hot = values.shape[1] != sum(leaf.size for leaf in leaves)
    if is_one_hot and values.shape[1] != flatdim(layout.space):
        return values
    for i in layout.sorted_order():
        size = flatdim(leaves[i].space) if is_one_hot else leaves[i].size
        parts[i], start = values[:, start : start + size], start + size
        if is_one_hot and leaves[i].is_categorical:
            counts = np.ravel(leaves[i].high - leaves[i].low + 1)
            parts[i] = (
                np.nonzero(parts[i])[1].reshape(len(values), -1)
                - (counts.cumsum() - counts)
                + leaves[i].low.ravel()
            )
    return np.hstack([parts[i] for i in sorted(parts)])
