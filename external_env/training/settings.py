"""What a run is asked to do, from an experiment file, ``--set`` and the other options."""

import dataclasses
import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML, YAMLError

from external_env._messages import brief
from external_env._spaces import json_format
from external_env._storage.files import atomic_write, require_version
from external_env.errors import ConfigurationError

FORMAT_VERSION = 1
SERVER, PROGRAM = "server", "program"
KEEP = 3
ALGORITHMS = ("pg", "dqn", "ppo", "sac", "appo", "impala", "bc", "marwil", "cql")
OFFLINE_ALGORITHMS = ALGORITHMS[-3:]
_LARGEST_FILE = 2**20
_MOST_VALUES = 100_000
# RLlib's settings may stand under the names of the methods that set them.
_SECTIONS = (
    *("rllib", "training", "env_runners", "environment", "learners", "resources", "reporting"),
    *("evaluation", "debugging", "fault_tolerance", "experimental", "checkpointing"),
    *("rl_module", "multi_agent"),
)
_ALIASES = {
    **{"algorithm": "algo", "num_env_runners": "runners", "model_config": "model"},
    **{"lambda": "lambda_", "learning_rate": "lr"},
}
_TRUTH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


@dataclass(frozen=True)
class Settings:
    """All that a run is asked to do."""

    # These cannot change when a run is resumed. Its checkpoints hold them.
    algo: str = "ppo"
    serving: str = "simple"
    env: str | None = "CartPole-v1"
    """``None`` if the serving env has a simulator of its own."""
    stack: str = "new"
    seed: int = 0
    runners: int = 0
    aggregators: int = 0
    spaces: dict[str, Any] | None = None
    """Those of a server or a program. ``serving`` is then ``SERVER`` or ``PROGRAM``."""
    command: str | list[str] | None = None
    """If set, the env is this program."""
    program_folder: str | None = None
    program_timeout: float | None = None
    program_reward_window: int | None = None
    env_config: dict[str, Any] | None = None
    normalize: bool | None = None
    scale_rewards: bool | None = None
    """``None`` is on, for both, unless what ``init_from`` names was trained without it."""
    masked: bool = False
    init_from: str | None = None
    recording: str | None = None
    """If set, the run learns from this, and the env is only for evaluation."""
    policies: dict[str, Any] | None = None
    """For each policy, its agents, or a dict with its ``agents`` and its own settings."""
    rllib: dict[str, Any] = field(default_factory=dict)
    """RLlib's settings by name, and ``model``, where they differ from the recipe's."""

    # These may change. The run's experiment file holds their last values.
    max_steps: int | None = None
    stop_return: float | None = None
    eval_every: int | None = None
    eval_episodes: int = 10
    against: str | None = None
    checkpoint_every: float = 60.0
    keep: int = KEEP
    copies: int | None = None
    """How many copies of the program each runner has. ``None`` is one."""

    # These hold for one start, and are not stored.
    record: str | None = None
    ray_address: str | None = None
    server: dict[str, Any] | None = field(default=None, repr=False)
    """The options of ``PolicyServer``, with ``tls`` as the paths of its files."""

    def __post_init__(self) -> None:
        for name, known in ("algo", ALGORITHMS), ("stack", ("new", "old")):
            if (value := getattr(self, name)) not in known:
                raise ConfigurationError(f"{name} is {value!r}. Choose from {', '.join(known)}.")
        if self.algo in OFFLINE_ALGORITHMS and self.recording is None:
            raise ConfigurationError(
                f"{self.algo} learns from a recording. Name one with `train --recording`."
            )
        if min(self.runners, self.aggregators) < 0 or not 0 <= self.seed < 2**31:
            raise ConfigurationError("runners, aggregators and seed must be from 0 to 2**31 - 1.")
        if self.aggregators and (self.algo not in ("appo", "impala") or self.stack == "old"):
            raise ConfigurationError(
                "--aggregators is for --algo appo or impala, on the new stack."
            )
        if self.serving == SERVER and (self.eval_every or self.against):
            raise ConfigurationError(
                "A server has no env to play. Leave out eval_every and against."
            )
        if self.stop_return is not None and not math.isfinite(self.stop_return):
            raise ConfigurationError(f"--stop-return is {self.stop_return}. Pass a finite number.")
        for name in "max_steps", "eval_every", "eval_episodes", "keep", "copies":
            if (value := getattr(self, name)) is not None and value < 1:
                raise ConfigurationError(f"{name} is {value}. Pass a whole number, 1 or more.")

    @property
    def has_env(self) -> bool:
        """Whether there is an env that the policy can be played in."""
        return self.env is not None or self.serving not in (SERVER, Settings.serving)

    @property
    def program(self) -> dict[str, Any]:
        """The arguments of ``program_factory``, apart from the spaces."""
        return {
            "command": self.command,
            "folder": self.program_folder,
            "timeout_s": self.program_timeout,
            "reward_window": self.program_reward_window,
        }

    def describe(self) -> str:
        task = self.serving if self.env is None else f"{self.env} ({self.serving})"
        if self.command is not None:
            words = self.command if isinstance(self.command, str) else shlex.join(self.command)
            task = f"{self.copies} copies of `{words}`" if (self.copies or 1) > 1 else f"`{words}`"
        task = f"the recording {Path(self.recording).name}" if self.recording else task
        return f"{self.algo.upper()} on {task}, {self.stack} API stack"


_TYPES = {each.name: each.type for each in dataclasses.fields(Settings)}
_NAMES = list(_TYPES)
FIXED = frozenset(_NAMES[: _NAMES.index("max_steps")])
CHANGEABLE = _NAMES[len(FIXED) : _NAMES.index("record")]
OWN_KEYS = {name: _TYPES[name] for name in _NAMES[: _NAMES.index("record")] if name != "rllib"}
"""The keys of an experiment file that are not RLlib's, with their types."""


def gather(
    file: Path | None, assignments: Iterable[str], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the fields of ``Settings`` that were given.

    Options outrank ``--set``, which outranks the file. An option that is ``None`` is not given.
    """
    options = {name: getattr(v, "value", v) for name, v in options.items() if v is not None}
    layers = [_read(file) if file else {}, *map(_assignment, assignments), options]
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = merge(merged, _flattened(layer))
    require_version(file, merged.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if isinstance(merged.get("spaces"), str):
        merged["spaces"] = json_format.to_json(json_format.read_file(Path(merged["spaces"])))
    own = {name: _typed(name, merged.pop(name)) for name in OWN_KEYS if name in merged}
    own = {name: value for name, value in own.items() if value is not None}
    for name in own.keys() & {"algo", "stack"}:
        own[name] = own[name].lower()
    return own | ({"rllib": merged} if merged else {})


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        are_dicts = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if are_dicts else value
    return merged


def spelled(key: object) -> str:
    """Reads ``max-steps``, as an option is spelt, as ``max_steps``."""
    name = str(key).lower().replace("-", "_")
    return _ALIASES.get(name, name)


def as_bool(value: Any) -> Any:
    return _TRUTH.get(value.lower(), value) if isinstance(value, str) else value


def write(file: Path, settings: Settings, resolved: Mapping[str, Any]) -> None:
    """Writes the experiment file that repeats a run."""
    own = {name: getattr(settings, name) for name in OWN_KEYS}
    document = {"format_version": FORMAT_VERSION} | {k: v for k, v in own.items() if v is not None}
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.representer.sort_base_mapping_type_on_output = False, False
    with atomic_write(file) as opened:
        yaml.dump(document | {"rllib": dict(resolved)}, opened)


def _read(file: Path) -> dict[Any, Any]:
    try:
        with file.open("rb") as opened:
            data = opened.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from error
    if len(data) > _LARGEST_FILE:
        raise ConfigurationError(f"{file} is larger than 1 MiB, which no experiment file is.")
    document = _parse(data, str(file))
    if not isinstance(document, dict | None):
        raise ConfigurationError(
            f"{file} must have lines such as `lr: 3e-4`, with a space after the colon."
        )
    return document or {}


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        document = YAML(typ="safe", pure=True).load(text)
        pending = [document]
        for _ in range(_MOST_VALUES):  # An alias may repeat a value any number of times.
            if not pending:
                return msgspec.to_builtins(document)  # A date becomes text, so it can be stored.
            value = pending.pop()
            pending += (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list)
                else ()
            )
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = str(error).partition("\n\nTo suppress")[0].replace('"<byte string>"', origin)
        raise ConfigurationError(f"Cannot read {origin} as YAML: {problem}") from error
    raise ConfigurationError(f"{origin} holds more than {_MOST_VALUES:,} values.")


def _assignment(text: str) -> dict[str, Any]:
    path, equals, given = text.partition("=")
    if not (equals and path.strip()):
        raise ConfigurationError(f"--set is {text!r}. Pass KEY=VALUE, as in lr=3e-4.")
    value = _parse(given, f"--set {path}")
    for key in reversed(path.strip().split(".")):
        value = {key: value}
    return dict(value)


def _flattened(document: Mapping[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in document.items():
        name = spelled(key)
        if name in _SECTIONS and not isinstance(value, Mapping | None):
            raise ConfigurationError(f"{key} is {brief(value)}, but it must hold settings by name.")
        for own, each in (_flattened(value or {}) if name in _SECTIONS else {name: value}).items():
            if flat.setdefault(own, each) is not each and flat[own] != each:
                raise ConfigurationError(f"{own} is given twice, as {flat[own]!r} and {each!r}.")
    return flat


def _typed(name: str, value: Any) -> Any:
    kind: Any = OWN_KEYS[name]
    try:
        return msgspec.convert(
            as_bool(value) if kind in (bool, bool | None) else value, kind | None, strict=False
        )
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"{name} is {brief(value)}. {error}.") from None
