"""Finds a serving env by name, ours or a user's, and builds it."""

import copy
import importlib
import inspect
import json
import os
import ssl
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import gymnasium as gym

from external_env._messages import nearest
from external_env._spaces import json_format
from external_env.env import is_initialised, record
from external_env.errors import ConfigurationError
from external_env.multi_agent import ExternalMultiAgentEnv

ENTRY_POINT_GROUP = "external_env.serving"

_CONFIG_NAMES = {"config", "env_config", "cfg", "conf", "env_cfg", "context", "env_context", "ctx"}


def load(name: str) -> Callable[..., Any]:
    """Resolves an entry point's name or ``module:attribute``, looking in the current folder too."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    target = installed[name].value if name in installed.names else name
    module_name, _, attribute = target.partition(":")
    if not (module_name and attribute):
        raise ConfigurationError(
            f"{name!r} is neither module:attribute nor one of {', '.join(sorted(installed.names))}."
        )
    search_current_folder()
    try:
        found: Any = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except Exception as error:
        raise ConfigurationError(
            f"Cannot load {name!r}: {type(error).__name__}: {error}"
        ) from error
    if not callable(found):
        raise ConfigurationError(f"{name!r} is neither a class nor a function.")
    return found


def search_current_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def make_gym(env_id: Any, env_config: Mapping[str, Any] | None = None) -> gym.Env[Any, Any]:
    """Makes a gymnasium env. The module in ``module:Id`` may be in the current folder."""
    search_current_folder()
    return gym.make(env_id, **(env_config or {}))


def parse_env_config(text: str) -> dict[str, Any]:
    example = "such as '{\"rooms\": 4}'"
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ConfigurationError(f"--env-config must be JSON, {example}: {error}") from error
    if not isinstance(config, dict):
        raise ConfigurationError(f"--env-config must be a JSON object, {example}.")
    return config


def wraps_an_env(factory: Callable[..., Any]) -> bool:
    """Whether it is an adapter, rather than a serving env with a simulator of its own."""
    return _first_required(factory) not in {None, *_CONFIG_NAMES}


def is_multi_agent(factory: Callable[..., Any]) -> bool:
    """Tells from the factory's class or its return annotation, without calling it."""
    made = (
        factory
        if isinstance(factory, type)
        else getattr(factory, "__annotations__", {}).get("return")
    )
    return isinstance(made, type) and issubclass(made, ExternalMultiAgentEnv)


def build(
    factory: Callable[..., Any],
    make_env: Callable[[], gym.Env[Any, Any]],
    seed: int | None,
    env_config: Mapping[str, Any] | None = None,
) -> Any:
    """Calls the factory with what its signature asks for.

    A first required parameter gets ``make_env`` if it is called ``env_creator``, an empty dict if
    it is named like RLlib's env config, and otherwise an env. A parameter ``seed`` gets the seed.
    """
    if wraps_an_env(factory):
        return build_adapter(factory, make_env, seed)
    return build_alone(factory, seed, env_config)


def build_adapter(
    factory: Callable[..., Any], make_env: Callable[[], gym.Env[Any, Any]], seed: int | None
) -> Any:
    env = make_env if _first_required(factory) == "env_creator" else make_env()
    return factory(env, **_seed_keyword(factory, seed))


def build_alone(
    factory: Callable[..., Any], seed: int | None, env_config: Mapping[str, Any] | None = None
) -> Any:
    """Builds an env that has a simulator of its own.

    The env config goes to a parameter that is named like one. Without such a parameter, its keys
    are passed as keyword arguments.
    """
    parameters = inspect.signature(factory).parameters
    keywords: dict[str, Any] = _seed_keyword(factory, seed)
    name = next((name for name in parameters if name in _CONFIG_NAMES), None)
    config = {} if env_config is None else copy.copy(env_config)
    if name is None:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for key in () if takes_any else config.keys() - parameters.keys():
            raise ConfigurationError(
                f"The env config has the key {key!r}, but {getattr(factory, '__name__', factory)} "
                f"has no such parameter, and none called config.{nearest(key, parameters)}"
            )
        return factory(**{**config, **keywords})
    if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY:
        return factory(config, **keywords)
    if config or parameters[name].default is inspect.Parameter.empty:
        keywords[name] = config
    return factory(**keywords)


def build_for_runner(factory: Callable[..., Any], context: Any, seed: int | None) -> Any:
    """Builds an env from RLlib's env config, as ``build_alone`` does wherever the names allow.

    A first parameter of any other name gets the config by position, as is usual in RLlib.
    """
    parameters = inspect.signature(factory).parameters
    first = next(iter(parameters.values()), None)
    named = next((name for name in parameters if name in _CONFIG_NAMES), None)
    keywords = {} if seed is None else _seed_keyword(factory, seed)
    if first is None or named or first.name == "seed" or first.kind > first.VAR_POSITIONAL:
        is_positional = first is not None and first.name == named
    else:
        is_for_keywords = bool(context) and context.keys() <= parameters.keys()
        is_positional = first.default in (first.empty, None, {}) and not is_for_keywords
    if is_positional:
        return factory(context, **keywords)
    if named:
        return factory(**{named: context}, **keywords)
    return build_alone(factory, context.get("seed") if seed is None else seed, context)


def takes_seed(factory: Callable[..., Any]) -> bool:
    return "seed" in inspect.signature(factory).parameters


def _seed_keyword(factory: Callable[..., Any], seed: int | None) -> dict[str, Any]:
    return {"seed": seed} if takes_seed(factory) else {}


def _first_required(factory: Callable[..., Any]) -> str | None:
    for parameter in inspect.signature(factory).parameters.values():
        is_positional = parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        if is_positional and parameter.default is parameter.empty and parameter.name != "seed":
            return parameter.name
    return None


_SEEDS_APART = 1009
LAUNCH_VARIABLE = "EXTERNAL_ENV_LAUNCH"
"""JSON with what a command gives its envs, but not its checkpoints: ``record``, ``server``."""


class NamedServing:
    """An env creator that survives in a checkpoint, as a registered name does not.

    It is a class because RLlib takes nothing else. Checkpoints hold its name and the keys that it
    reads, so neither may change.
    """

    def __new__(cls, env_config: Mapping[str, Any]) -> Any:
        launch = json.loads(os.environ.get(LAUNCH_VARIABLE, "{}"))
        if env_config.get("spaces") is not None:
            env = build_server(env_config["spaces"], launch.get("server", {"port": 0}))
        elif env_config.get("recording") is not None:
            env = load("serving_adapters:ReplayServing")(env_config["recording"], epochs=None)
        else:
            worker_index = getattr(env_config, "worker_index", None) or 0
            own = env_config.get("env_config")
            # A resumed run must not replay the scenarios that it began with.
            offset = _SEEDS_APART * launch.get("steps_so_far", 0)
            seed = (env_config["seed"] + worker_index + offset) % 2**32
            env = build(
                load(env_config["serving"]), lambda: make_gym(env_config["env"], own), seed, own
            )
        if launch.get("record") and is_initialised(env):
            record(env, launch["record"])
        return env


def build_server(spaces: Any, options: Mapping[str, Any]) -> Any:
    """Builds a server from options in JSON, where ``tls`` names a certificate and its key."""
    from external_env.net.server import PolicyServer

    tls = None
    if options.get("tls"):
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(*options["tls"])
        except OSError as error:
            raise ConfigurationError(f"Cannot load the certificate and its key: {error}") from error
    described = json_format.from_json(spaces)
    if described.takes_any_agent:
        raise ConfigurationError('A server must know its agents. List them under "agents".')
    return PolicyServer(*described.as_declared(), **{**options, "tls": tls})
