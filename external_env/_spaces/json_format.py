"""Spaces as JSON: in the protocol, in recordings, and in files that users write."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from external_env._messages import brief
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError

_FIELDS = {
    "Discrete": {"n", "start", "dtype"},
    "Box": {"low", "high", "shape", "dtype"},
    "MultiDiscrete": {"nvec", "start", "dtype"},
    "MultiBinary": {"n"},
    "Dict": {"spaces"},
    "Tuple": {"spaces"},
}
_PAIR = ("action_space", "observation_space")
_DEEPEST = 64
_MOST_NUMBERS = 2**25  # A 4K image in colour has 25 million.


def to_json(described: Spaces) -> dict[str, Any]:
    def both(agent: Any) -> dict[str, Any]:
        pair = described.pairs[agent]
        return {"observation_space": _dump(pair.observation), "action_space": _dump(pair.action)}

    if ONLY_AGENT in described.pairs:
        return both(ONLY_AGENT) | ({"agents": "any"} if described.is_multi_agent else {})
    return {"agents": [{"id": agent, **both(agent)} for agent in described.pairs]}


def from_json(document: Any) -> Spaces:
    """``agents`` is absent, ``"any"``, a list of ids, or a list of ids with their own spaces."""
    if not isinstance(document, dict):
        raise ConfigurationError(f"The spaces are {brief(document)}, not a JSON object.")
    _refuse_other_keys(document, "The spaces have", "agents")
    agents = document.get("agents")
    if isinstance(agents, list) and agents and all(isinstance(each, dict) for each in agents):
        if shared := sorted(document.keys() & _PAIR):
            raise ConfigurationError(f"Each agent has its own spaces, so leave out {shared}.")
        for i, each in enumerate(agents):
            _refuse_other_keys(each, f"agents[{i}] has", "id")
        ids = [each.get("id") for each in agents]
        pairs = [_pair(each, f"agents[{i}].") for i, each in enumerate(agents)]
        return Spaces.listed(ids, pairs)
    action, observation = _pair(document, "")
    if agents is None:
        return Spaces.single(action, observation)
    if agents == "any":
        return Spaces(Spaces.single(action, observation).pairs, is_multi_agent=True)
    if not isinstance(agents, list):
        raise ConfigurationError(f"agents is {brief(agents)}. Pass a list.")
    return Spaces.listed(agents, [(action, observation)] * len(agents))


def _refuse_other_keys(document: dict[str, Any], subject: str, extra: str) -> None:
    known = [*_PAIR, extra]
    if unknown := sorted(document.keys() - known):
        raise ConfigurationError(f"{subject} the unknown keys {unknown}. The keys are {known}.")


def _pair(document: dict[str, Any], path: str) -> tuple[Space[Any], Space[Any]]:
    action, observation = (_load(document.get(name), path + name) for name in _PAIR)
    return action, observation


def _whole(value: Any, path: str) -> Any:
    """Returns a number, or nested lists of them, as integers. 3.0 counts as 3."""
    if isinstance(value, list):
        return [_whole(each, f"{path}[{i}]") for i, each in enumerate(value)]
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ConfigurationError(f"{path} is {brief(value)}, but it must be a whole number.")


def _dump(space: Any) -> dict[str, Any]:
    kind = next(name for name in _FIELDS if isinstance(space, getattr(spaces, name)))
    fields: dict[str, Any]
    if kind == "Dict":
        if not all(isinstance(key, str) for key in space):
            raise ConfigurationError(f"The keys of {brief(space)} must be strings.")
        fields = {"spaces": {key: _dump(child) for key, child in space.items()}}
    elif kind == "Tuple":
        fields = {"spaces": [_dump(child) for child in space]}
    elif kind == "Box":
        fields = {"low": _bound(space.low), "high": _bound(space.high), "shape": list(space.shape)}
    else:
        names = sorted(_FIELDS[kind] - {"dtype"})
        fields = {name: np.asarray(getattr(space, name)).tolist() for name in names}
    # Stored spaces are compared as JSON, and have never named a Discrete's usual dtype.
    has_dtype = "dtype" in _FIELDS[kind] and (kind != "Discrete" or space.dtype != np.int64)
    return {"type": kind, **fields} | ({"dtype": space.dtype.name} if has_dtype else {})


def _bound(array: np.ndarray) -> Any:
    """One number if all are the same. JSON has no infinity, so that is ``null``."""
    json_safe = array.astype(object)
    json_safe[~np.isfinite(array)] = None
    return json_safe.flat[0] if (array == array.flat[0]).all() else json_safe.tolist()


def _load(document: Any, path: str) -> Space[Any]:
    given = str(document.get("type")).lower() if isinstance(document, dict) else None
    kind = next((name for name in _FIELDS if name.lower() == given), None)
    if kind is None:
        raise ConfigurationError(
            f'{path} is {brief(document)}. It needs a "type": one of {", ".join(_FIELDS)}.'
        )
    fields = {name: value for name, value in document.items() if name != "type"}
    if unknown := fields.keys() - _FIELDS[kind]:
        takes = f"{sorted(_FIELDS[kind] - {'dtype'})}{' and a dtype' * ('dtype' in _FIELDS[kind])}"
        raise ConfigurationError(f"{path} has {sorted(unknown)}, but takes {takes}.")
    try:
        return _build(kind, fields, path)
    except ConfigurationError:
        raise
    except Exception as error:  # gymnasium raises all kinds.
        raise ConfigurationError(f"{path} is no {kind}: {type(error).__name__}: {error}") from error


def _build(kind: str, fields: dict[str, Any], path: str) -> Space[Any]:
    for name in {"n", "nvec", "spaces"} & _FIELDS[kind] - fields.keys():
        raise ConfigurationError(f'{path} is a {kind}, so it needs the key "{name}".')
    for name in fields.keys() & {"n", "nvec", "start", "shape"}:
        fields[name] = _whole(fields[name], f"{path}.{name}")
    if kind == "Dict":
        children = fields["spaces"].items()
        return spaces.Dict([(key, _load(child, f"{path}.{key}")) for key, child in children])
    if kind == "Tuple":
        return spaces.Tuple(
            _load(child, f"{path}[{i}]") for i, child in enumerate(fields["spaces"])
        )
    if kind != "Box":
        space: Space[Any] = getattr(spaces, kind)(**fields)
        return space
    dtype = np.dtype(fields.get("dtype", "float32"))
    low, high = (np.array(fields.get(name), object) for name in ("low", "high"))
    shape = np.broadcast(low, high).shape or (1,)
    if "shape" in fields:
        shape = tuple(np.atleast_1d(fields["shape"]).tolist())
    bounds = []
    for name, bound, infinity in ("low", low, -np.inf), ("high", high, np.inf):
        is_open = np.equal(bound, None)  # type: ignore[call-overload]
        if dtype.kind in "iu":
            for each in bound[~is_open]:
                _whole(each, f"{path}.{name}")
        bound[is_open] = infinity
        exact = bound.astype(float if is_open.any() and dtype.kind != "f" else dtype)
        bounds.append(np.broadcast_to(exact, shape).copy())
    return spaces.Box(bounds[0], bounds[1], shape, dtype.type)


def read_file(file: Path) -> Spaces:
    try:
        document = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Cannot read {file} as JSON: {error}") from error
    return from_users_json(document)


def from_users_json(document: Any) -> Spaces:
    """Does what ``from_json`` does, after refusing spaces that would not fit into memory."""
    level, numbers = [document], 0.0
    for _ in range(_DEEPEST):
        objects = [each for each in level if isinstance(each, dict)]
        numbers += sum(map(_count_numbers, objects))
        level = [v for each in level if isinstance(each, list) for v in each]
        level += [value for each in objects for value in each.values()]
    if level:
        raise ConfigurationError(f"The spaces' JSON is nested more than {_DEEPEST} deep.")
    if numbers > _MOST_NUMBERS:
        raise ConfigurationError(
            f"The spaces hold {numbers:,.0f} numbers, and the limit is {_MOST_NUMBERS:,}."
        )
    return from_json(document)


def _count_numbers(space: dict[str, Any]) -> float:
    shape = space.get("n" if str(space.get("type")).lower() == "multibinary" else "shape")
    sides: list[Any] = shape if isinstance(shape, list) else [shape]
    return math.prod(float(min(abs(each), 1e30)) for each in sides if type(each) in (int, float))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times in one object.")
    return dict(pairs)
