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

from external_env._inference.action_scale import ActionScale
from external_env._messages import describe
from external_env._spaces.layout import Layout, Leaf
from external_env.errors import ConfigurationError
from external_env.offline._import.arrays import decompressed, episode_state
from external_env.offline._import.files import is_parquet
from external_env.offline._import.steps import split
from external_env.offline._import.store import Rows, Store

_NESTS = {"obs": "obs", "new_obs": "next_obs", "actions": "action", "rewards": "reward"}
_USED = *_NESTS, "t", "terminateds", "truncateds", "dones", "action_logp", "action_prob"


def read(files: list[Path], layouts: Any) -> Iterator[Rows]:
    """Each row's time is its number in its episode, so that a step that comes twice is known."""
    counts, starts, write = Counter[str](), set[Any](), None
    for file in files:
        try:
            done = 0
            for ids, columns in (_parquet_batches if is_parquet(file) else _json_batches)(file):
                names, values = list(map(str, ids)), _values(columns, len(ids), layouts)
                # One write makes many files. By default, it starts over with the first row.
                if write != (write := (file.parent, file.name.rpartition("_")[0])):
                    start = names[0], values["obs"][0].tobytes(), values["next_obs"][0].tobytes()
                    counts, starts = Counter() if start in starts else counts, starts | {start}
                if "t" not in columns:
                    columns["t"] = [counts.update([name]) or counts[name] for name in names]
                lines, done = done + 1 + np.arange(len(ids)), done + len(ids)
                yield Rows(file, lines, pa.array(names), [np.array(columns["t"], float)], values)
        except ConfigurationError as error:
            raise ConfigurationError(f"{file} {error}") from None
        except Exception as error:
            raise ConfigurationError(
                f"{file} cannot be read as a log of RLlib's ({describe(error)}). For any other "
                "table, name its columns with --obs, --action and --reward."
            ) from error


def action_scale(
    store: Store, layout: Layout, normalize: bool | None
) -> tuple[ActionScale, list[str]]:
    """Returns the actions' scale, which no log states, and a note if it had to be assumed."""
    scale = ActionScale(layout, normalize=normalize is not False, clip=True)
    count = min(store.count, 2000, 1 + 2**25 // store.record.itemsize)
    drawn = split(layout, store.read(np.linspace(0, store.count - 1, count, dtype=int))["action"])
    leaves = zip(layout.leaves, drawn, scale.unsquash(drawn), strict=True)
    changed = [(leaf, before) for leaf, before, after in leaves if (before != after).any()]
    if normalize is not None or not changed:
        return scale, []
    for leaf, actions in changed:
        if _is_on_envs_scale(leaf, actions):
            raise ConfigurationError(
                f"In the log, {layout.label(leaf.path)} runs from {actions.min():.4g} to "
                f"{actions.max():.4g}, so it may already be on the scale of {leaf.space}. Pass "
                "--no-normalize-actions if RLlib wrote the log with normalize_actions=False, or "
                "--normalize-actions if it had its default."
            )
    return scale, [
        "The actions were rescaled to your env's bounds, as RLlib's default requires. If the log "
        "was written with normalize_actions=False, import it again with --no-normalize-actions."
    ]


def _is_on_envs_scale(leaf: Leaf, actions: np.ndarray) -> bool:
    """Normalized actions lie around 0, and pay no heed to the env's bounds."""
    low, high, size = leaf.low, leaf.high, np.abs(actions)
    if not leaf.is_continuous:  # RLlib counts whole numbers from 0.
        return bool(((actions < 0) | (actions > high - low)).any())
    fits = (low <= actions) & (actions <= high)
    is_mostly_clipped = (fits & (size > 1)).mean(axis=0) > 0.5 + len(actions) ** -0.5
    is_far_out = (fits & (size > 6)).mean(axis=0) > 0.1
    is_at_bound = (size > 1) & (np.minimum(actions - low, high - actions) < 0.05 * (high - low))
    heeds_bounds = fits.all() and (is_at_bound.sum() >= 10 or ((low > -1) | (high < 1)).any())
    return bool(heeds_bounds or (is_mostly_clipped | is_far_out).any())


def _json_batches(file: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    with file.open(encoding="utf-8-sig") as lines:
        for batch in map(json.loads, filter(str.strip, lines)):
            own, *others = batch.get("policy_batches", {"": batch}).values()
            if others or np.any(decompressed(own.get("agent_index", 0))):
                raise ConfigurationError("has many agents, and only one can be imported.")
            columns = {name: decompressed(_stacked(own[name])) for name in _USED if name in own}
            yield decompressed(own["eps_id"]), columns


def _parquet_batches(file: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    with pyarrow.parquet.ParquetFile(file) as opened:
        has_episodes = opened.schema_arrow.names == ["item"]
        for rows in (each.to_pydict() for each in opened.iter_batches(1 if has_episodes else 256)):
            if has_episodes:
                yield _episode(episode_state(rows["item"][0]))
            else:
                used = {name: [*map(decompressed, rows[name])] for name in _USED if name in rows}
                yield rows["eps_id"], {name: _stacked(own) for name, own in used.items()}


def _episode(state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def column(buffer: dict[str, Any], first: int = 0, last: int | None = None) -> Any:
        rows = slice(buffer["lookback"] + first, last)
        return tree.map_structure(lambda leaf: leaf[rows], _stacked(buffer["data"]))

    count, seen = len(column(state["rewards"])), state["observations"]
    buffers, is_last = state | (state["extra_model_outputs"] or {}), np.arange(count) == count - 1
    columns = {n: column(buffers[n]) for n in ("actions", "rewards", "action_logp") if n in buffers}
    columns |= {"obs": column(seen, 0, -1), "new_obs": column(seen, 1)}
    columns |= {f"{end}s": is_last & state[f"is_{end}"] for end in ("terminated", "truncated")}
    return [state["id_"]] * count, columns | {"t": state["t_started"] + np.arange(count)}


def _stacked(rows: Any) -> Any:
    """Returns a nest of arrays, from a list of each row's values or a dict of such lists."""
    if isinstance(rows, dict) and b"nd" in rows:
        raise ConfigurationError("holds pickled objects, and only arrays of numbers are loaded.")
    if isinstance(rows, dict):
        return {name: _stacked(each) for name, each in rows.items()}
    if not isinstance(rows, list):
        return rows
    if isinstance(first := rows[0], dict):
        return _stacked({name: [row[name] for row in rows] for name in first})
    if isinstance(first, list | tuple) and any(isinstance(x, np.ndarray | dict) for x in first):
        return [_stacked(list(each)) for each in zip(*rows, strict=True)]
    return np.asarray(rows)


def _values(columns: dict[str, Any], count: int, layouts: Any) -> dict[str, np.ndarray]:
    if not layouts and any(each.dtype.kind == "f" for each in tree.flatten(columns["actions"])):
        raise ConfigurationError(
            "has continuous actions, which RLlib logs on a scale from -1 to 1 if they are bounded. "
            "Pass --spaces, so that they get your env's scale."
        )
    values, columns = {}, {"new_obs": (), "action_prob": np.full(count, np.nan), **columns}
    for name, role in _NESTS.items():
        leaves = [np.reshape(each, (len(each), -1)) for each in tree.flatten(columns[name])]
        values[role] = np.hstack([np.empty((count, 0)), *leaves])
        if not np.isfinite(values[role]).all():
            raise ConfigurationError(f"has NaN or infinity in {name}.")
        if layouts and role != "reward":
            layout = layouts.action if role == "action" else layouts.observation
            values[role] = _in_order_of(layout, values[role])
    logps = columns["action_logp"] if "action_logp" in columns else np.log(columns["action_prob"])
    for role, name in ("terminated", "dones"), ("truncated", ""):
        values[role] = np.full(count, columns.get(f"{role}s", columns.get(name, False)), bool)
    return values | {"logp": np.ravel(logps)}


def _in_order_of(layout: Layout, values: np.ndarray) -> np.ndarray:
    """RLlib sorts the keys of a Dict, and its old API stack logs a category as a one-hot vector."""
    is_one_hot, parts = values.shape[1] != sum(leaf.size for leaf in layout.leaves), {}
    if is_one_hot and values.shape[1] != flatdim(layout.space):
        return values
    for i, leaf in ((i, layout.leaves[i]) for i in layout.sorted_order()):
        parts[i], values = np.hsplit(values, [flatdim(leaf.space) if is_one_hot else leaf.size])
        if is_one_hot and leaf.is_categorical:
            counts, ones = np.ravel(leaf.high - leaf.low + 1), parts[i].nonzero()[1]
            parts[i] = ones.reshape(len(values), -1) - counts.cumsum() + counts + leaf.low.ravel()
    return np.hstack([parts[i] for i in sorted(parts)])
