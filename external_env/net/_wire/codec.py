"""Values on the wire. They carry no type or shape, because the declared spaces say those."""

import datetime
import enum
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from gymnasium import spaces

from external_env._core.arguments import Site
from external_env._messages import brief
from external_env._spaces.layout import Batch, Layout, Leaf, ValidationError, Value
from external_env._spaces.spaces import ONLY_AGENT, Agent, Spaces
from external_env.errors import ConfigurationError, InvalidInfo
from external_env.net._wire.protocol import MAX_NESTING

_NUMBERS = (int, float, bool)
_ATOMS = (type(None), bool, float, bytes)


class Codec:
    """Reads the values of a call. With many agents, each goes by its id as a string."""

    def __init__(self, described: Spaces) -> None:
        self._layouts, self._has_many_agents = described.layouts, described.is_multi_agent
        self._agents = {str(agent): agent for agent in described.pairs}
        if len(self._agents) < len(self._layouts):
            raise ConfigurationError(f"The agents {list(self._layouts)} must differ as strings.")

    def decode(self, what: str, call: str, episode_id: Any, wire: Any) -> Value:
        """Returns what a caller in this process would have passed, which is still to be checked.

        Args:
            what: ``"observation"`` or ``"action"``.
        """
        if not self._has_many_agents:
            return self._decode(what, Site(call, episode_id), wire)
        if not isinstance(wire, dict):
            return type(wire).__name__
        return {
            agent: self._decode(what, Site(call, episode_id, agent), each)
            if agent in self._layouts
            else None
            for agent, each in self.find_agents(wire).items()
        }

    def name_agents(self, by_agent: Mapping[Agent, Any]) -> Any:
        if not self._has_many_agents:
            return by_agent[ONLY_AGENT]
        return {str(agent): value for agent, value in by_agent.items()}

    def find_agents(self, wire: Any) -> Any:
        if not (self._has_many_agents and isinstance(wire, dict)):
            return wire
        return {self._agents.get(name, name): value for name, value in wire.items()}

    def by_agent(self, wire: Any) -> Mapping[Agent, Any]:
        """Returns the values by agent, also for one agent. Bad input gives an empty dict."""
        if not self._has_many_agents:
            return {ONLY_AGENT: wire}
        return self.find_agents(wire) if isinstance(wire, dict) else {}

    def _decode(self, what: str, site: Site, wire: Any) -> Value:
        layout: Layout = getattr(self._layouts[site.agent], what)
        try:
            if not layout.is_nested:
                return _decode_leaf(layout, layout.leaves[0], wire)
            parts = zip(layout.leaves, layout.split(wire, _sketch), strict=True)
            return layout.nest([_decode_leaf(layout, leaf, part) for leaf, part in parts])
        except ValidationError as problem:
            raise site.refuse_value(layout, problem) from None


def encode(layout: Layout, batch: Batch, row: int = 0, *, binary: bool = True) -> Any:
    """Returns one row of a batch as it goes into a message."""
    parts = []
    for leaf, rows in zip(layout.leaves, batch, strict=True):
        if binary and not isinstance(leaf.space, spaces.Discrete):
            parts.append(rows[row, ...].astype(_on_wire(leaf), copy=False).tobytes())
        else:
            parts.append(rows[row].tolist())
    return layout.nest(parts, dict, list)


def encode_columns(layout: Layout, batch: Batch) -> list[bytes]:
    pairs = zip(layout.leaves, batch, strict=True)
    return [rows.astype(_on_wire(leaf), copy=False).tobytes() for leaf, rows in pairs]


def decode_columns(layout: Layout, columns: Sequence[bytes], rows: int) -> Batch:
    """Raises ``ValidationError`` unless each leaf has the bytes of so many rows."""
    sizes = [rows * leaf.size * leaf.dtype.itemsize for leaf in layout.leaves]
    if list(map(len, columns)) != sizes:
        raise ValidationError(f"the {layout.name}s of {rows} steps take {sizes} bytes")
    return [
        np.frombuffer(data, _on_wire(leaf)).reshape(rows, *leaf.shape)
        for leaf, data in zip(layout.leaves, columns, strict=True)
    ]


def _on_wire(leaf: Leaf) -> np.dtype[Any]:
    return leaf.dtype.newbyteorder("<")


def _decode_leaf(layout: Layout, leaf: Leaf, wire: Any) -> Any:
    if type(wire) is bytes and len(wire) == leaf.size * leaf.dtype.itemsize:
        return np.ndarray(leaf.shape, _on_wire(leaf), wire)
    if _has_shape(wire, leaf.shape):  # NumPy could be made to allocate gigabytes for anything else.
        return wire
    if (place := _find_null(wire, leaf.shape)) is not None:
        raise ValidationError(
            f"{layout.label(leaf.path)}{place or ''} is null, which is how JSON libraries write "
            "NaN and infinity"
        )
    raise ValidationError(
        f"{layout.label(leaf.path)} is {_sketch(wire)}, not numbers of shape {leaf.shape}, as in "
        f"{brief(leaf.space)}"
    )


def _has_shape(wire: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return type(wire) in _NUMBERS
    if type(wire) is not list or len(wire) != shape[0]:
        return False
    return all(_has_shape(item, shape[1:]) for item in wire)


def _find_null(wire: Any, shape: tuple[int, ...]) -> list[int] | None:
    """Returns the place of the first null that stands where a number belongs."""
    if not shape:
        return [] if wire is None else None
    for i, item in enumerate(wire[: shape[0]] if type(wire) is list else ()):
        if (place := _find_null(item, shape[1:])) is not None:
            return [i, *place]
    return None


def _sketch(wire: Any) -> str:
    """Describes a value. Unlike ``repr``, it is quick whatever it is given."""
    if isinstance(wire, dict):
        return f"an object with the keys {brief([str(key)[:20] for key in list(wire)[:9]])}"
    if isinstance(wire, list | bytes | str):
        return f"a {type(wire).__name__} of length {len(wire)}"
    return "null" if wire is None else brief(wire)


def encodable(text: str) -> str:
    """Writes lone surrogates, which UTF-8 cannot hold, as escapes."""
    return str.encode(text, errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    """Returns a value of one of the standard library's usual types as a number or as text."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | Fraction):
        return float(value)
    return str(value) if isinstance(value, UUID | PurePath) else value


def wire_safe_info(site: Site, info: Any, room: int) -> tuple[Any, int]:
    """Returns the info as JSON's types and bytes, and its size. Raises unless it fits ``room``."""
    used = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal used
        if isinstance(value, np.ndarray | np.generic) and value.size <= room:
            value = value.tolist()
        value = _plain(value)
        used += 8 + (len(value) if isinstance(value, str | bytes) else 0)
        if used > room or depth > MAX_NESTING:
            raise ValidationError(
                "info is too large for the server's limits={'info_bytes': ...}, or is nested "
                f"more than {MAX_NESTING} deep"
            )
        if isinstance(value, str):
            return encodable(value)
        if isinstance(value, Mapping) and all(isinstance(k, str | int | np.integer) for k in value):
            return {convert(k, depth + 1): convert(item, depth + 1) for k, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, depth + 1) for item in value]
        if type(value) in _ATOMS or (type(value) is int and -(2**63) <= value < 2**64):
            return value
        kind = "number of more than 64 bits" if type(value) is int else type(value).__name__
        raise ValidationError(f"info holds a {kind}, which cannot be sent")

    try:
        return convert(info, 0), used
    except ValidationError as problem:
        raise site.refuse(InvalidInfo, problem, "put only a little plain data in it") from None
