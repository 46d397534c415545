"""Values on the wire. They carry no type or shape: the declared spaces say those."""

import math
from collections.abc import Callable, Mapping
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

_Converter = Callable[[Any], Any]


class Codec:
    """``what`` is ``"observation"`` or ``"action"``. Agents go by their id as a string."""

    def __init__(self, described: Spaces) -> None:
        self._pairs, self._many = described.pairs, described.is_multi_agent
        self._agents = {str(agent): agent for agent in described.pairs}
        if len(self._agents) < len(self._pairs):
            raise ConfigurationError(f"The agents {list(self._pairs)} must differ as strings.")
        self._writers: dict[tuple[str, Agent, bool], _Converter] = {}
        self._readers: dict[tuple[str, Agent], _Converter] = {}
        for agent, pair in self._pairs.items():
            for what, space in ("observation", pair.observation), ("action", pair.action):
                self._readers[what, agent] = _reader(
                    space, f"{what}[{agent!r}]" if self._many else what
                )
                for binary in True, False:
                    self._writers[what, agent, binary] = _writer(space, binary)

    def encode(self, what: str, by_agent: Mapping[Agent, Any], *, binary: bool) -> Any:
        if not self._many:
            return self._writers[what, ONLY_AGENT, binary](by_agent[ONLY_AGENT])
        return {str(a): self._writers[what, a, binary](value) for a, value in by_agent.items()}

    def decode(self, what: str, call: Call, wire: Any) -> Any:
        """What a caller in this process would have passed. The desk still has to check it."""
        try:
            if not self._many:
                return self._readers[what, ONLY_AGENT](wire)
            if not isinstance(wire, dict):
                return type(wire).__name__
            return {
                agent: self._readers[what, agent](each) if agent in self._pairs else None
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


def _writer(space: Any, binary: bool) -> _Converter:
    if isinstance(space, spaces.Dict):
        by_key = {key: _writer(child, binary) for key, child in space.items()}
        return lambda value: {key: write(value[key]) for key, write in by_key.items()}
    if isinstance(space, spaces.Tuple):
        in_order = [_writer(child, binary) for child in space]
        return lambda value: [write(each) for write, each in zip(in_order, value, strict=True)]
    if isinstance(space, spaces.Discrete):
        return int
    if not binary:
        return lambda value: np.asarray(value).tolist()
    dtype = space.dtype.newbyteorder("<")
    return lambda value: np.asarray(value, dtype).tobytes()


def _reader(space: Space[Any], path: str) -> _Converter:
    if isinstance(space, spaces.Dict):
        return _dict_reader(space, path)
    if isinstance(space, spaces.Tuple):
        return _tuple_reader(space, path)
    shape, dtype = space.shape or (), np.dtype(space.dtype).newbyteorder("<")
    num_bytes = math.prod(shape) * dtype.itemsize

    def read(wire: Any) -> Any:
        if type(wire) is bytes and len(wire) == num_bytes:
            return np.ndarray(shape, dtype, wire)
        if _has_shape(wire, shape):  # NumPy could be made to allocate gigabytes for anything else.
            return wire
        raise values.Mismatch(
            f"{path} is {_sketch(wire)}, not numbers of shape {shape}, as in {values.brief(space)}"
        )

    return read


def _dict_reader(space: spaces.Dict, path: str) -> _Converter:
    children = {key: _reader(child, f"{path}[{key!r}]") for key, child in space.items()}

    def read(wire: Any) -> Any:
        if not isinstance(wire, dict) or wire.keys() != children.keys():
            raise values.Mismatch(f"{path} is {_sketch(wire)}, but the space has {list(children)}")
        return {key: child(wire[key]) for key, child in children.items()}

    return read


def _tuple_reader(space: spaces.Tuple, path: str) -> _Converter:
    children = [_reader(child, f"{path}[{i}]") for i, child in enumerate(space)]

    def read(wire: Any) -> Any:
        if not isinstance(wire, list) or len(wire) != len(children):
            raise values.Mismatch(
                f"{path} is {_sketch(wire)}, but the space is a Tuple of {len(children)}"
            )
        return tuple(child(each) for child, each in zip(children, wire, strict=True))

    return read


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
