"""Finds and fires the user's callbacks on a runner."""

from typing import Any

from ray.rllib.callbacks.utils import make_callback

from external_env.rllib import internals
from external_env.rllib.runners.formats import overrides

CALLBACKS_ON_STEPS = ("on_episode_created", "on_episode_start", "on_episode_step")
"""These are shown an episode that is under way, and may change what the policy sees."""


def has_callback(runner: Any, name: str) -> bool:
    return bool(getattr(runner.config, f"callbacks_{name}")) or any(
        overrides(callback, name) for callback in internals.callbacks(runner)
    )


def call_back(runner: Any, name: str, **arguments: Any) -> None:
    make_callback(
        name,
        callbacks_objects=internals.callbacks(runner),
        callbacks_functions=getattr(runner.config, f"callbacks_{name}"),
        kwargs={"env_runner": runner, "metrics_logger": runner.metrics, **arguments},
    )
