"""Builds an env, by one rule for the commands, the test kit and RLlib's runners."""

import copy
import functools
import inspect
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import msgspec

from external_env._importing import load, search_current_folder
from external_env._messages import nearest
from external_env._spaces import json_format
from external_env.env import is_initialised, record, state_of
from external_env.errors import ConfigurationError
from external_env.multi_agent import ExternalMultiAgentEnv

LAUNCH = "launch"
"""The key of ``NamedServing``'s env config that says where Ray's store has its ``Launch``."""
HOLDS_OUT = "holds_out"
"""The key that says whether some episodes of a recording are kept from training."""
PROGRAM = "program"
"""The key that holds the arguments of ``program_factory``, if the env is a program."""

_CONFIG_NAMES = {"config", "env_config", "cfg", "conf", "env_cfg", "context", "env_context", "ctx"}
_SEEDS_APART = 1009


def make_gym(env_id: Any, env_config: Mapping[str, Any] | None = None) -> gym.Env[Any, Any]:
    """Makes a gymnasium env. The module in ``module:Id`` may be in the current folder."""
    search_current_folder()
    return gym.make(env_id, **(env_config or {}))


def build_env(
    factory: Callable[..., Any],
    seed: int | None,
    env_config: Mapping[str, Any] | None = None,
    make_env: Callable[[], gym.Env[Any, Any]] | None = None,
) -> Any:
    """Calls a factory with what its signature asks for.

    A parameter ``seed`` gets the seed. An adapter gets an env from ``make_env``, or that function
    itself if its parameter is called ``env_creator``. Any other factory gets the env config: whole
    if it has a parameter for that, and otherwise key by key.
    """
    parameters = inspect.signature(factory).parameters
    config: Any = {} if env_config is None else copy.copy(env_config)
    keywords: dict[str, Any] = {}
    if "seed" in parameters and (seed is not None or _is_required(parameters["seed"])):
        keywords["seed"] = config.get("seed") if seed is None else seed
    if make_env is not None and (wrapped := wrapped_parameter(factory, config)):
        return factory(make_env if wrapped == "env_creator" else make_env(), **keywords)
    if (whole := _config_parameter(parameters, config)) is not None:
        if whole.kind is whole.POSITIONAL_OR_KEYWORD or whole.kind is whole.KEYWORD_ONLY:
            return factory(**{whole.name: config}, **keywords)
        return factory(config, **keywords)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key in () if takes_any else config.keys() - parameters.keys():
        raise ConfigurationError(
            f"The env config has the key {key!r}, but {getattr(factory, '__name__', factory)} "
            f"has no such parameter, and none called config.{nearest(key, parameters)}"
        )
    return factory(**{**config, **keywords})


def wrapped_parameter(
    factory: Callable[..., Any], env_config: Mapping[str, Any] | None = None
) -> str | None:
    """Returns the parameter for which an adapter needs an env. Any other factory has none."""
    parameters = inspect.signature(factory).parameters
    name = next((n for n, p in parameters.items() if _is_required(p) and n != "seed"), None)
    is_configured = name in _CONFIG_NAMES or _has_keys_for(parameters, env_config or {})
    return None if is_configured and name not in ("env", "env_creator") else name


def takes_seed(factory: Callable[..., Any]) -> bool:
    return "seed" in inspect.signature(factory).parameters


def is_multi_agent(factory: Callable[..., Any]) -> bool:
    """Tells from the factory's class or its return annotation, without calling it."""
    annotated = getattr(factory, "__annotations__", {}).get("return")
    made = factory if isinstance(factory, type) else annotated
    return isinstance(made, type) and issubclass(made, ExternalMultiAgentEnv)


def _is_required(parameter: inspect.Parameter) -> bool:
    return (
        parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
    )


def _has_keys_for(parameters: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether a key names the first parameter, rightly or misspelt."""
    first = next((name for name in parameters if name != "seed"), "")
    return bool(nearest(first, config, least_likeness=0.8))


def _config_parameter(
    parameters: Mapping[str, inspect.Parameter], config: Mapping[str, Any]
) -> inspect.Parameter | None:
    """Returns the parameter that gets the whole env config. In RLlib's way, it is the first."""
    is_given = bool(config) or hasattr(config, "worker_index")  # RLlib's has that, even if empty.
    found = next((each for name, each in parameters.items() if name in _CONFIG_NAMES), None)
    if found is None:
        found = next(iter(parameters.values()), None)
        if found is None or found.name == "seed" or found.kind > found.VAR_POSITIONAL:
            return None
        is_by_key = _has_keys_for(parameters, config) or 0 < len(config) == len(
            config.keys() & parameters.keys()
        )
        if is_by_key or found.default not in (found.empty, None, {}):
            return None
    is_needed = found.default is found.empty and found.kind is not found.VAR_POSITIONAL
    return found if is_given or is_needed else None


class Launch(msgspec.Struct):
    """What one start of a run gives its envs. Checkpoints must not hold it, as it has the token."""

    record: str | None = None
    server: dict[str, Any] | None = None
    steps_so_far: int = 0
    policy_name: str | None = None
    copies: int = 1
    program_output: str | None = None


class NamedServing:
    """An env creator that survives in a checkpoint, as a registered name does not.

    It is a class because RLlib takes nothing else. Checkpoints hold its name and the keys that it
    reads, so neither may change.
    """

    def __new__(cls, env_config: Mapping[str, Any]) -> Any:
        from external_env._ray import store  # The light client has this module, but not that.

        stored = LAUNCH in env_config and store.get(env_config[LAUNCH])
        launch = msgspec.json.decode(stored, type=Launch) if stored else Launch()
        if env_config.get("recording") is not None:
            from external_env._recording.reader import is_held_out

            leave_out = is_held_out if env_config.get(HOLDS_OUT) else None
            replay = load("serving_adapters:ReplayServing")
            env = replay(env_config["recording"], epochs=None, leave_out=leave_out)
        elif env_config.get("spaces") is not None and PROGRAM not in env_config:
            env = build_server(env_config["spaces"], launch.server or {"port": 0})
        else:
            worker_index = getattr(env_config, "worker_index", None) or 0
            # A resumed run must not replay the scenarios that it began with.
            seed = env_config["seed"] + worker_index + _SEEDS_APART * launch.steps_so_far
            names = env_config["serving"], env_config["env"]
            if PROGRAM in env_config:
                env = _build_program(env_config, launch, seed, worker_index)
            else:
                env = build_named(*names, seed % 2**32, env_config.get("env_config"))
        if is_initialised(env):
            state_of(env).collector.recording.policy_name = launch.policy_name
            if launch.record:
                record(env, launch.record)
        return env


def failure_key(env_config: Mapping[str, Any]) -> str:
    """Where in Ray's store a remote runner leaves the report of a program that has failed."""
    return f"{env_config.get(LAUNCH)}/failure"


def _build_program(named: Mapping[str, Any], launch: Launch, seed: int, worker_index: int) -> Any:
    output = launch.program_output
    output = f"{output}/runner-{worker_index}" if output and worker_index else output
    make = program_factory(named["spaces"], **named[PROGRAM])
    config = named.get("env_config")
    return make(seed=seed, env_config=config, copies=launch.copies, output_to=output)


def program_factory(
    spaces: Any, command: Any, folder: str | None = None, **options: Any
) -> Callable[..., Any]:
    """Returns what builds a ``ProgramEnv``. An option that is ``None`` keeps its default.

    A run may have moved with its project, so the current folder replaces one that is gone.
    """
    from external_env.program import ProgramEnv

    home = Path(folder) if folder and Path(folder).is_dir() else Path.cwd()
    given = {name: value for name, value in options.items() if value is not None}
    return functools.partial(ProgramEnv, command, spaces, folder=home, **given)


def build_named(
    serving: str, env: str | None, seed: int, env_config: Mapping[str, Any] | None
) -> Any:
    """Builds a serving env by its name. An adapter gets the gymnasium env with this id."""
    make_env = None if env is None else lambda: make_gym(env, env_config)
    return build_env(load(serving), seed, env_config, make_env)


def build_server(spaces: Any, options: Mapping[str, Any]) -> Any:
    """Builds a server from options in JSON, where ``tls`` may name a certificate and its key."""
    from external_env.net.server import PolicyServer

    if tls := options.get("tls"):
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(*options["tls"])
        except OSError as error:
            raise ConfigurationError(f"Cannot load the certificate and its key: {error}") from error
    described = json_format.from_json(spaces)
    if described.takes_any_agent:
        raise ConfigurationError('A server must know its agents. List them under "agents".')
    return PolicyServer(*described.as_declared(), **{**options, "tls": tls})
