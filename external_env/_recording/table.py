"""Steps as an Arrow table, and back."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces as gym_spaces

from external_env.core import space_format, values
from external_env.core.records import Agent, Chooser, Step
from external_env.core.spaces import Pair, Spaces
from external_env.errors import ConfigurationError

FORMAT_VERSION = 1
_METADATA_KEY = b"external_env"


def spaces_of(schema: Any, file: object) -> Spaces:
    try:
        stored = json.loads(schema.metadata[_METADATA_KEY])
        if stored["format_version"] <= FORMAT_VERSION:
            return space_format.from_json(stored["spaces"])
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigurationError(f"{file} is not part of a recording of ours.") from error
    raise ConfigurationError(
        f"{file} has format version {stored['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade external-env."
    )


def to_table(spaces: Spaces, rows: Sequence[tuple[str, Step]]) -> Any:
    """``rows`` are steps, each with the id of its episode in the recording."""
    ids, steps = zip(*rows, strict=True)
    choices, agents = [step.choice for step in steps], [step.agent for step in steps]

    def nested(what: str, items: list[Any]) -> Any:
        if (shared := shared_pair(spaces)) is not None:
            return _to_array(getattr(shared, what), items)
        columns = {}
        for agent, pair in spaces.pairs.items():
            places = np.array([each == agent for each in agents])
            own = _to_array(getattr(pair, what), [items[i] for i in np.flatnonzero(places)])
            columns[str(agent)] = own.take(pa.array(places.cumsum() - 1, mask=~places))
        return pa.StructArray.from_arrays(list(columns.values()), list(columns))

    # The names are RLlib's, whose offline input fails on text in any column that it does not know.
    columns = {
        "eps_id": pa.array(ids, pa.string()),
        "obs": nested("observation", [step.observation for step in steps]),
        "actions": nested("action", [choice.action for choice in choices]),
        "rewards": pa.array([step.reward for step in steps], pa.float64()),
        "new_obs": nested("observation", [step.next_observation for step in steps]),
        "terminateds": pa.array([step.terminated for step in steps], pa.bool_()),
        "truncateds": pa.array([step.truncated for step in steps], pa.bool_()),
        "action_logp": pa.array([choice.logp for choice in choices], pa.float64()),
        "t": pa.array([step.index for step in steps], pa.int64()),
        "action_logged": pa.array([c.chooser is Chooser.CALLER for c in choices], pa.bool_()),
        "weights_version": pa.array([choice.weights_version for choice in choices], pa.int64()),
        "training_enabled": pa.array([step.episode.training_enabled for step in steps], pa.bool_()),
        "infos": pa.array([_json(step.info) for step in steps], pa.string()),
    }
    if any(
        values.is_continuous(leaf)
        for p in spaces.pairs.values()
        for leaf in values.leaves(p.action)
    ):
        drawn = [c.action if c.unclipped is None else c.unclipped for c in choices]
        columns["unclipped_actions"] = nested("action", drawn)
    if spaces.is_multi_agent:
        columns["agent_id"] = pa.array(map(json.dumps, agents), pa.string())
        columns["env_t"] = pa.array([step.env_t for step in steps], pa.int64())
    metadata = {"format_version": FORMAT_VERSION, "spaces": space_format.to_json(spaces)}
    return pa.table(columns, metadata={_METADATA_KEY: json.dumps(metadata)})


def shared_pair(spaces: Spaces) -> Pair | None:
    """``None`` if the agents' spaces differ. Each agent then has a field of its own."""
    first, *others = spaces.pairs.values()
    return first if all(pair == first for pair in others) else None


def from_column(spaces: Spaces, agent: Agent, what: str, column: Any) -> Any:
    """One agent's rows, as a nest of arrays whose first axis is the row."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if shared_pair(spaces) is None:
        array = array.field(str(agent))
    return _from_array(getattr(spaces.pairs[spaces.key(agent)], what), array)


def _to_array(space: Any, items: list[Any]) -> Any:
    if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        keys: Any = list(space) if isinstance(space, gym_spaces.Dict) else range(len(space))
        children = [_to_array(space[key], [item[key] for item in items]) for key in keys]
        return pa.StructArray.from_arrays(children, list(map(str, keys)))
    array = pa.array(np.array(items, space.dtype).reshape(-1))
    for size in reversed(space.shape):
        offsets = np.arange(0, len(array) + 1, size, dtype=np.int32)
        array = pa.ListArray.from_arrays(offsets, array)
    return array


def _from_array(space: Any, array: Any) -> Any:
    if isinstance(space, gym_spaces.Dict):
        return {key: _from_array(child, array.field(key)) for key, child in space.items()}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(_from_array(child, array.field(str(i))) for i, child in enumerate(space))
    for _ in space.shape:
        array = array.flatten()
    return np.array(array.to_numpy(zero_copy_only=False), space.dtype).reshape(-1, *space.shape)


def _json(info: dict[Any, Any]) -> str:
    return json.dumps(_plain(info, 0)) if info else "{}"


def _plain(value: Any, depth: int) -> Any:
    """What JSON cannot hold is kept as its ``repr``: no info may stop a recording."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict) and depth < 50:
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 50:
        return [_plain(item, depth + 1) for item in value]
    return value if isinstance(value, str | int | float | None) else values.brief(value)
