"""The env that a run's settings describe."""

import dataclasses
import functools
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from external_env import _loading
from external_env._importing import load
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import require_external_env, state_of
from external_env.errors import ConfigurationError
from external_env.training.settings import Settings


def with_fitting_env(settings: Settings, *, is_env_given: bool) -> Settings:
    """Drops the default gymnasium env, if the serving env has a simulator of its own."""
    if _is_adapter(settings.serving, settings.env_config, is_env_given=is_env_given):
        return settings
    return dataclasses.replace(settings, env=None)


def build_env(settings: Settings) -> Any:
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
    """A gymnasium env is played directly, since its adapter may choose actions of its own."""
    is_direct = settings.env is not None and not (spaces or {}).get("agents")
    return env_to_evaluate(
        None if is_direct else settings.serving, settings.env, settings.env_config
    )


def _is_adapter(serving: str, env_config: Mapping[str, Any] | None, *, is_env_given: bool) -> bool:
    is_adapter = _loading.wrapped_parameter(load(serving), env_config) is not None
    if is_env_given and not is_adapter:
        raise ConfigurationError(f"{serving!r} takes no env. Leave out --env.")
    return is_adapter


def _adapted(factory: Any, env: str, env_config: Mapping[str, Any] | None, seed: int) -> Any:
    return _loading.build_env(factory, seed, None, lambda: _loading.make_gym(env, env_config))
