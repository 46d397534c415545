"""Steps as an Arrow table, and back."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from external_env._core import buffer
from external_env._core.records import NO_VERSION, Ending, EpisodeState, Fragment, Trajectory
from external_env._messages import brief
from external_env._spaces import json_format
from external_env._spaces.layout import Batch, Layout, Leaf
from external_env._spaces.spaces import Agent, Pair, Spaces
from external_env._storage.files import require_version
from external_env.errors import ConfigurationError

FORMAT_VERSION = 3
TIME_TYPE = pa.float64()  # Unix seconds. RLlib's offline input fails on a timestamp column.
IMPORTED = "imported-"  # The start of an imported episode's id.
_METADATA_KEY = b"external_env"


def spaces_of(schema: Any, file: object) -> Spaces:
    try:
        stored = json.loads(schema.metadata[_METADATA_KEY])
        version = stored["format_version"]
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigurationError(f"{file} is not part of a recording of ours.") from error
    require_version(file, version, FORMAT_VERSION)
    return json_format.from_json(stored.get("spaces"))


def to_table(spaces: Spaces, fragments: Sequence[Fragment], prefix: str, policy: str) -> Any:
    """Returns the fragments' steps in the order that they were completed.

    Args:
        prefix: Sets this writer's episode ids apart from those of every other.
        policy: The name of the policy that acted.
    """
    groups: dict[Agent, list[Fragment]] = {}
    is_shared = shared_pair(spaces) is not None
    for fragment in fragments:
        agent = spaces.key(fragment.trajectory.agent)
        groups.setdefault(agent, []).append(fragment)
    parts = [_columns(spaces, agent, own, prefix, is_shared) for agent, own in groups.items()]
    table = pa.concat_tables(pa.table(part) for part in parts)
    order = table["order"].to_numpy()
    table = finished(table.drop_columns("order"), spaces, policy)
    return table if (np.diff(order) > 0).all() else table.take(order.argsort())


def finished(table: Any, spaces: Spaces, policy: str | None = None) -> Any:
    """Adds the metadata, and the policy's id. That is a number, since RLlib fails on text there."""
    number = int(hashlib.sha256(os.fsencode(policy or "")).hexdigest()[:12], 16)
    ids = pa.array(np.full(len(table), number), mask=np.asarray(table["action_logged"]))
    described = {"format_version": FORMAT_VERSION, "spaces": json_format.to_json(spaces)}
    metadata = {_METADATA_KEY: json.dumps(described | {"policy": policy})}
    return table.append_column("policy_id", ids).replace_schema_metadata(metadata)


def with_abandoned(table: Any, trajectories: Sequence[Trajectory], prefix: str) -> Any:
    """Marks the last steps of these trajectories, which were written before they were the last."""
    agents = (
        table["agent_id"] if "agent_id" in table.column_names else pa.repeat("null", len(table))
    )
    keys = pc.binary_join_element_wise(table["eps_id"], agents, table["t"].cast(pa.string()), " ")
    last = [
        f"{_episode_id(t.episode, prefix)} {json.dumps(t.agent)} {t.length - 1}"
        for t in trajectories
    ]
    is_last = pc.is_in(keys, pa.array(last))
    for name in "truncateds", "abandoned":
        table = table.set_column(table.column_names.index(name), name, pc.or_(table[name], is_last))
    return table


def _columns(
    spaces: Spaces, agent: Agent, fragments: list[Fragment], prefix: str, is_shared: bool
) -> dict[str, Any]:
    """Returns the columns of fragments that were gathered together, and ``order`` to sort by."""
    stored, trajectories = fragments[0].columns, [each.trajectory for each in fragments]
    sizes = np.array([each.size for each in fragments])
    owners = np.repeat(np.arange(len(fragments)), sizes)
    places = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
    rows = np.array([each.offset for each in fragments])[owners] + places
    is_last = places == sizes[owners] - 1

    def by_fragment(values: list[Any], kind: Any) -> Any:
        return pa.array(values, kind).take(owners)

    def ends_as(ending: Ending) -> np.ndarray:
        return np.asarray(is_last & np.array([f.ending is ending for f in fragments])[owners])

    def nested(what: str, name: str, rows: np.ndarray) -> Any:
        layout = getattr(spaces.layouts[agent], what)
        own = to_array(layout, [stored[name, i][rows] for i in range(len(layout.leaves))])
        if is_shared:
            return own
        fields = [
            own if other == agent else pa.nulls(len(rows), _type_of(getattr(layouts, what)))
            for other, layouts in spaces.layouts.items()
        ]
        return pa.StructArray.from_arrays(fields, list(map(str, spaces.layouts)))

    infos = ["{}"] * len(rows)
    for fragment, first in zip(fragments, sizes.cumsum() - sizes, strict=True):
        for t, info in fragment.infos.items():
            if t >= fragment.start:
                infos[first + t - fragment.start] = json.dumps(_json_safe(info, 0))
    logps, versions = stored[buffer.LOGP][rows], stored[buffer.VERSION][rows]
    episodes = [each.episode for each in trajectories]
    # The names are RLlib's, whose offline input fails on text in any column that it does not know.
    columns = {
        "eps_id": by_fragment([_episode_id(each, prefix) for each in episodes], pa.string()),
        "obs": nested("observation", buffer.OBSERVATION, rows),
        "actions": nested("action", buffer.ACTION, rows),
        "rewards": stored[buffer.REWARD][rows],
        "new_obs": nested("observation", buffer.OBSERVATION, rows + 1),
        "terminateds": ends_as(Ending.TERMINATED),
        "truncateds": ends_as(Ending.TRUNCATED),
        "action_logp": pa.array(logps, pa.float64(), mask=np.isnan(logps)),
        "t": np.array([each.start for each in fragments])[owners] + places,
        "action_logged": versions == NO_VERSION,
        "weights_version": pa.array(versions, pa.int64(), mask=versions == NO_VERSION),
        "training_enabled": by_fragment([each.training_enabled for each in episodes], pa.bool_()),
        "infos": pa.array(infos, pa.string()),
        "time": pa.array(stored[buffer.TIME][rows], TIME_TYPE),
        "abandoned": is_last
        & np.array(
            [
                t.is_abandoned and f.ending is not None
                for f, t in zip(fragments, trajectories, strict=True)
            ]
        )[owners],
    }
    if any(layouts.action.has_continuous for layouts in spaces.layouts.values()):
        has_own = spaces.layouts[agent].action.has_continuous
        name = buffer.UNCLIPPED if has_own else buffer.ACTION
        columns["unclipped_actions"] = nested("action", name, rows)
    if spaces.is_multi_agent:
        columns["agent_id"] = by_fragment([json.dumps(t.agent) for t in trajectories], pa.string())
        columns["env_t"] = stored[buffer.ENV_STEP][rows]
    return columns | {"order": stored[buffer.ORDER][rows + 1]}


def _episode_id(episode: EpisodeState, prefix: str) -> str:
    """The caller's id may come again, so it only follows a number that does not."""
    own = str(episode.id).encode(errors="backslashreplace").decode()
    return f"{prefix}-{episode.serial}:{own}"


def shared_pair(spaces: Spaces) -> Pair | None:
    """``None`` if the agents' spaces differ. Each agent then has a field of its own."""
    first, *others = spaces.pairs.values()
    return first if all(pair == first for pair in others) else None


def from_column(spaces: Spaces, agent: Agent, what: str, column: Any) -> Any:
    """One agent's rows, as a nest of arrays whose first axis is the row."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if shared_pair(spaces) is None:
        array = array.field(str(agent))
    layout = getattr(spaces.layouts[spaces.key(agent)], what)
    return layout.nest([_leaf_column(leaf, array) for leaf in layout.leaves])


def _leaf_column(leaf: Leaf, array: Any) -> np.ndarray:
    for key in leaf.path:
        array = array.field(str(key))
    for _ in leaf.shape:
        array = array.flatten()
    return np.array(array.to_numpy(zero_copy_only=False), leaf.dtype).reshape(-1, *leaf.shape)


def to_array(layout: Layout, batch: Batch) -> Any:
    leaves = []
    for rows in batch:
        array = pa.array(rows.reshape(-1))
        for size in reversed(rows.shape[1:]):
            array = pa.ListArray.from_arrays(
                np.arange(0, len(array) + 1, size, dtype=np.int32), array
            )
        leaves.append(array)
    return layout.nest(leaves, _struct, lambda children: _struct(list(enumerate(children))))


def _struct(fields: list[tuple[Any, Any]]) -> Any:
    return pa.StructArray.from_arrays([child for _, child in fields], [str(k) for k, _ in fields])


def _type_of(layout: Layout) -> Any:
    return to_array(layout, layout.allocate(0)).type


def _json_safe(value: Any, depth: int) -> Any:
    """What JSON cannot hold is kept as its ``repr``, because no info may stop a recording."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict) and depth < 50:
        return {str(key): _json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 50:
        return [_json_safe(item, depth + 1) for item in value]
    return value if isinstance(value, str | int | float | None) else brief(value)
