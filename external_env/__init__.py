"""Reinforcement learning on systems that run their own loop.

Importing this package loads neither Ray nor torch. The runners are in ``external_env.rllib``.
"""

import importlib
from typing import TYPE_CHECKING, Any

from external_env.errors import (
    ActionTimeout,
    ConfigurationError,
    DuplicateEpisode,
    EnvClosed,
    EpisodeBusy,
    EpisodeEnded,
    ExternalEnvError,
    ExternalEnvWarning,
    InvalidAction,
    InvalidCall,
    InvalidInfo,
    InvalidObservation,
    InvalidReward,
    PolicyFailed,
    ServingFailed,
    ServingFinished,
    StepGone,
    TooManyEpisodes,
    UnknownAgent,
    UnknownEpisode,
)

if TYPE_CHECKING:
    from external_env.env import ExternalEnv
    from external_env.multi_agent import ExternalMultiAgentEnv

__all__ = [
    "ActionTimeout",
    "ConfigurationError",
    "DuplicateEpisode",
    "EnvClosed",
    "EpisodeBusy",
    "EpisodeEnded",
    "ExternalEnv",
    "ExternalEnvError",
    "ExternalEnvWarning",
    "ExternalMultiAgentEnv",
    "InvalidAction",
    "InvalidCall",
    "InvalidInfo",
    "InvalidObservation",
    "InvalidReward",
    "PolicyFailed",
    "ServingFailed",
    "ServingFinished",
    "StepGone",
    "TooManyEpisodes",
    "UnknownAgent",
    "UnknownEpisode",
]


_HOMES = {"ExternalEnv": "env", "ExternalMultiAgentEnv": "multi_agent"}


def __getattr__(name: str) -> Any:
    # On first use: pytest imports this package for our plugin, in everybody's test runs.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
