"""The env that a run's settings describe."""

import functools
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from external_env import _loading
from external_env._recording.reader import RecordingFiles
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import require_external_env, state_of
from external_env.errors import ConfigurationError
from external_env.training.settings import Settings


def build_env(settings: Settings) -> Any:
    make_gym = functools.partial(_loading.make_gym, settings.env, settings.env_config)
    factory = _loading.load(settings.serving)
    return _loading.build(factory, make_gym, settings.seed, settings.env_config)


def spaces_of(settings: Settings) -> Spaces:
    """Builds the env if need be, but does not start its loop."""
    if settings.spaces is not None:
        return json_format.from_json(settings.spaces)
    if settings.recording is not None:
        return RecordingFiles.open(settings.recording).spaces
    with closing(require_external_env(build_env(settings))) as env:
        return state_of(env).spaces


def env_to_evaluate(
    serving: str | None, env: str | None, env_config: Mapping[str, Any] | None
) -> tuple[Any, Mapping[str, Any] | None]:
    """Returns ``evaluate``'s arguments ``env`` and ``env_config``."""
    if serving is None:
        return env, env_config
    factory = _loading.load(serving)
    if not _loading.wraps_an_env(factory):
        if env is not None:
            raise ConfigurationError(f"{serving!r} takes no env. Leave out --env.")
        return factory, env_config
    if env is None:
        raise ConfigurationError(f"{serving!r} drives a gymnasium env. Name one with --env.")
    return functools.partial(_adapted, factory, env, env_config), None


def _adapted(factory: Any, env: str, env_config: Mapping[str, Any] | None, seed: int) -> Any:
    return _loading.build_adapter(factory, lambda: _loading.make_gym(env, env_config), seed)
