"""The env that a run's settings describe."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from external_env import _loading
from external_env._importing import load
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import require_external_env, state_of
from external_env.errors import ConfigurationError
from external_env.training.settings import PROGRAM, Settings


def with_fitting_env(settings: Settings, *, is_env_given: bool) -> Settings:
    """Drops the default gymnasium env, if the serving env has a simulator of its own."""
    if settings.command is not None:
        return _with_program(settings, is_env_given=is_env_given)
    for name in "spaces", "copies", "program_folder", "program_timeout", "program_reward_window":
        if getattr(settings, name) is not None:
            flag = name.replace("_", "-").replace("program-reward", "reward")
            raise ConfigurationError(f"--{flag} is for a program. Name one with --command.")
    if _is_adapter(settings.serving, settings.env_config, is_env_given=is_env_given):
        return settings
    return dataclasses.replace(settings, env=None)


def _with_program(settings: Settings, *, is_env_given: bool) -> Settings:
    if is_env_given or settings.serving not in (PROGRAM, Settings.serving):
        raise ConfigurationError("The program is the env, so leave out --env and --serving.")
    if settings.spaces is None:
        raise ConfigurationError("Say what the program's spaces are, with --spaces FILE.")
    folder = str(Path(settings.program_folder or "").absolute())
    settings = dataclasses.replace(settings, serving=PROGRAM, env=None, program_folder=folder)
    # This refuses what cannot work before Ray starts, and starts no program.
    with closing(program_of(settings)(copies=settings.copies or 1)) as env:
        return dataclasses.replace(settings, spaces=json_format.to_json(state_of(env).spaces))


def program_of(settings: Settings) -> Callable[..., Any]:
    return _loading.program_factory(settings.spaces, **settings.program)


def build_env(settings: Settings) -> Any:
    if settings.command is not None:
        return _loading.build_env(program_of(settings), settings.seed, settings.env_config)
    return _loading.build_named(settings.serving, settings.env, settings.seed, settings.env_config)


def spaces_of(settings: Settings) -> Spaces:
    """Builds the env if need be, but does not start its loop."""
    if settings.spaces is not None:
        return json_format.from_json(settings.spaces)
    if settings.recording is not None:
        from external_env._recording.reader import RecordingFiles

        return RecordingFiles.open(settings.recording).spaces
    with closing(require_external_env(build_env(settings))) as env:
        return state_of(env).spaces


def env_to_evaluate(
    serving: str | None, env: str | None, env_config: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns ``evaluate``'s arguments ``env`` and ``env_config``."""
    if serving is None or not _is_adapter(serving, env_config, is_env_given=env is not None):
        return {"env": env if serving is None else load(serving), "env_config": env_config}
    if env is None:
        raise ConfigurationError(f"{serving!r} drives a gymnasium env. Name one with --env.")
    return {"env": functools.partial(_adapted, load(serving), env, env_config)}


def own_env_to_evaluate(settings: Settings, spaces: Mapping[str, Any] | None) -> dict[str, Any]:
    """A ready-made loop is left out, since all it can add is logged actions."""
    if settings.command is not None:
        return {"env": program_of(settings), "env_config": settings.env_config}
    is_ready_made = getattr(load(settings.serving), "__module__", "").startswith("serving_adapters")
    is_direct = is_ready_made and settings.env is not None and not (spaces or {}).get("agents")
    return env_to_evaluate(
        None if is_direct else settings.serving, settings.env, settings.env_config
    )


def _is_adapter(serving: str, env_config: Mapping[str, Any] | None, *, is_env_given: bool) -> bool:
    is_adapter = _loading.wrapped_parameter(load(serving), env_config) is not None
    if is_env_given and not is_adapter:
        raise ConfigurationError(f"{serving!r} takes no env. Leave out --env.")
    return is_adapter


def _adapted(factory: Any, env: str, env_config: Mapping[str, Any] | None, seed: int) -> Any:
    seeds = np.random.default_rng(seed)

    def make_seeded() -> Any:
        made = _loading.make_gym(env, env_config)
        made.reset(seed=int(seeds.integers(2**31)))  # The loop may not do that itself.
        return made

    return _loading.build_env(factory, seed, None, make_seeded)
