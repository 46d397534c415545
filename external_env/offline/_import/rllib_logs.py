"""Reads what RLlib's ``output=`` has written: JSON on its old API stack, and Parquet on the new."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tree

from external_env._core.messages import describe
from external_env.errors import ConfigurationError
from external_env.offline._import.steps import RawRows


def read(file: Path) -> Iterator[RawRows]:
    try:
        done = 0
        for columns in (
            _json_batches(file) if file.suffix.lower() != ".parquet" else _parquet_batches(file)
        ):
            yield (rows := _rows(file, columns, done))
            done += len(rows.rewards)
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(
            f"{file} is not a log of RLlib's ({describe(error)}). For any other table, name its "
            "columns with --obs, --action and --reward."
        ) from error


def _json_batches(file: Path) -> Iterator[dict[str, Any]]:
    from ray.rllib.offline.json_reader import from_json_data

    with file.open(encoding="utf-8-sig") as lines:
        for line in filter(str.strip, lines):
            batch = from_json_data(json.loads(line), None)
            batches = list(getattr(batch, "policy_batches", {"": batch}).values())
            if len(batches) > 1 or np.any(batches[0].get("agent_index", 0)):
                raise ConfigurationError(f"{file} has many agents, and only one can be imported.")
            yield dict(batches[0])


def _parquet_batches(file: Path) -> Iterator[dict[str, Any]]:
    from ray.rllib.utils.compression import unpack_if_needed

    with pyarrow.parquet.ParquetFile(file) as opened:
        for batch in opened.iter_batches(1024):
            if batch.schema.names == ["item"]:
                yield from map(_episode, batch["item"].to_pylist())
            else:
                yield {
                    name: own if name == "eps_id" else _stacked(list(map(unpack_if_needed, own)))
                    for name, own in batch.to_pydict().items()
                    if name in _USED
                }


_USED = (
    "eps_id",
    "obs",
    "new_obs",
    "actions",
    "rewards",
    "terminateds",
    "truncateds",
    "action_logp",
)


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], dict | tuple):
        return tree.map_structure(lambda *leaves: np.array(leaves), *values)
    return np.array(values)


def _episode(packed: bytes) -> dict[str, Any]:
    import msgpack
    import msgpack_numpy
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    episode = SingleAgentEpisode.from_state(
        msgpack.unpackb(packed, object_hook=msgpack_numpy.decode)
    )
    episode = episode if episode.is_numpy else episode.to_numpy()
    count, is_last = len(episode), np.arange(len(episode)) == len(episode) - 1
    columns = {
        "eps_id": [episode.id_] * count,
        "t": episode.t_started + np.arange(count),
        "obs": episode.get_observations(slice(0, count)),
        "new_obs": episode.get_observations(slice(1, count + 1)),
        "actions": episode.get_actions(),
        "rewards": episode.get_rewards(),
        "terminateds": is_last & episode.is_terminated,
        "truncateds": is_last & episode.is_truncated,
    }
    if "action_logp" in episode.extra_model_outputs:
        columns["action_logp"] = episode.get_extra_model_outputs("action_logp")
    return columns


def _rows(file: Path, columns: dict[str, Any], done: int) -> RawRows:
    count = len(columns["rewards"])

    def matrix(name: str) -> Any:
        leaves = [
            np.asarray(leaf, float).reshape(count, -1) for leaf in tree.flatten(columns[name])
        ]
        return np.hstack(leaves)

    def flags(*names: str) -> np.ndarray:
        return np.asarray(next((columns[n] for n in names if n in columns), np.zeros(count)), bool)

    return RawRows(
        file,
        done + 1 + np.arange(count),
        pa.array([str(each) for each in columns["eps_id"]]),
        matrix("t")[:, 0] if "t" in columns else None,
        matrix("obs"),
        matrix("actions"),
        matrix("rewards")[:, 0],
        matrix("action_logp")[:, 0] if "action_logp" in columns else None,
        flags("terminateds", "dones"),
        flags("truncateds"),
        matrix("new_obs") if "new_obs" in columns else None,
    )
