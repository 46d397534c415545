"""Values on the wire. They carry no type or shape: the declared spaces say those."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from external_env.core import values
from external_env.core.intake import Call
from external_env.core.records import ONLY_AGENT, Agent
from external_env.core.spaces import Spaces
from external_env.errors import ConfigurationError, InvalidAction, InvalidInfo, InvalidObservation
from external_env.net.protocol import MAX_NESTING

_NUMBERS = (int, float, bool)
_ATOMS = (type(None), bool, float, str, bytes)


class Codec:
    """``what`` is ``"observation"`` or ``"action"``. Agents go by their id as a string."""

    def __init__(self, described: Spaces) -> None:
        self._pairs, self._many = described.pairs, described.is_multi_agent
        self._agents = {str(agent): agent for agent in described.pairs}
        if len(self._agents) < len(self._pairs):
            raise ConfigurationError(f"The agents {list(self._pairs)} must differ as strings.")

    def encode(self, what: str, by_agent: Mapping[Agent, Any], *, binary: bool) -> Any:
        leaf = _to_bytes if binary else _to_lists
        return self.name_agents(
            {
                agent: values.map_leaves(leaf, getattr(self._pairs[agent], what), value)
                for agent, value in by_agent.items()
            }
        )

    def decode(self, what: str, call: Call, wire: Any) -> Any:
        """What a caller in this process would have passed. The desk still has to check it."""
        try:
            if not self._many:
                return _read(getattr(self._pairs[ONLY_AGENT], what), wire, what)
            if not isinstance(wire, dict):
                return type(wire).__name__
            return {
                agent: _read(getattr(self._pairs[agent], what), each, f"{what}[{agent!r}]")
                if agent in self._pairs
                else None
                for agent, each in self.find_agents(wire).items()
            }
        except values.Mismatch as problem:
            error = InvalidAction if what == "action" else InvalidObservation
            raise error(
                f"{call}: {problem}. The episode is unchanged; fix the value or the declared "
                f"{what}_space."
            ) from None

    def name_agents(self, by_agent: Mapping[Agent, Any]) -> Any:
        if not self._many:
            return by_agent[ONLY_AGENT]
        return {str(agent): value for agent, value in by_agent.items()}

    def find_agents(self, wire: Any) -> Any:
        if not (self._many and isinstance(wire, dict)):
            return wire
        return {self._agents.get(name, name): value for name, value in wire.items()}


def _to_bytes(space: Any, value: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(value)
    return np.asarray(value, space.dtype.newbyteorder("<")).tobytes()


def _to_lists(space: Any, value: Any) -> Any:
    return np.asarray(value).tolist()


def _read(space: Space[Any], wire: Any, path: str) -> Any:
    if isinstance(space, spaces.Dict):
        if not isinstance(wire, dict) or wire.keys() != space.keys():
            raise values.Mismatch(f"{path} is {_sketch(wire)}, but the space has {list(space)}")
        return {key: _read(child, wire[key], f"{path}[{key!r}]") for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(wire, list) or len(wire) != len(space):
            raise values.Mismatch(
                f"{path} is {_sketch(wire)}, but the space is a Tuple of {len(space)}"
            )
        return tuple(_read(child, wire[i], f"{path}[{i}]") for i, child in enumerate(space))
    shape = space.shape or ()
    if isinstance(wire, bytes):
        dtype = np.dtype(space.dtype).newbyteorder("<")
        if len(wire) == math.prod(shape) * dtype.itemsize:
            return np.frombuffer(wire, dtype).reshape(shape)
    elif _has_shape(wire, shape):  # NumPy could be made to allocate gigabytes for anything else.
        return wire
    raise values.Mismatch(
        f"{path} is {_sketch(wire)}, not numbers of shape {shape}, as in {values.brief(space)}"
    )


def _has_shape(wire: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return type(wire) in _NUMBERS
    if type(wire) is not list or len(wire) != shape[0]:
        return False
    return all(_has_shape(item, shape[1:]) for item in wire)


def _sketch(wire: Any) -> str:
    """Unlike ``repr``, quick whatever it is given."""
    if isinstance(wire, dict):
        return f"an object with the keys {values.brief([str(key)[:20] for key in list(wire)[:9]])}"
    if isinstance(wire, list | bytes | str):
        return f"a {type(wire).__name__} of length {len(wire)}"
    return "null" if wire is None else values.brief(wire)


def plain_info(call: Call, info: Any, room: int) -> tuple[Any, int]:
    """The info as JSON's types and bytes, and its size. Raises unless it fits into ``room``."""
    used = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal used
        if isinstance(value, np.ndarray | np.generic) and value.size <= room:
            value = value.tolist()
        used += 8 + (len(value) if isinstance(value, str | bytes) else 0)
        if used > room or depth > MAX_NESTING:
            raise values.Mismatch("info is too large or too deeply nested for the server's limits")
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            return {plain(key, depth + 1): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if type(value) in _ATOMS or (type(value) is int and -(2**63) <= value < 2**64):
            return value
        raise values.Mismatch(f"info holds a {type(value).__name__}, which cannot be sent")

    try:
        return plain(info, 0), used
    except values.Mismatch as problem:
        raise InvalidInfo(
            f"{call}: {problem}. The episode is unchanged; put only a little plain data in it."
        ) from None
