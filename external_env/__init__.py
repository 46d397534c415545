"""Reinforcement learning on systems that run their own loop.

Importing this package loads neither Ray nor torch. The runners are in ``external_env.rllib``.
"""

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
    TooManyEpisodes,
    UnknownEpisode,
)

if TYPE_CHECKING:
    from external_env.env import ExternalEnv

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
    "InvalidAction",
    "InvalidCall",
    "InvalidInfo",
    "InvalidObservation",
    "InvalidReward",
    "PolicyFailed",
    "ServingFailed",
    "ServingFinished",
    "TooManyEpisodes",
    "UnknownEpisode",
]


def __getattr__(name: str) -> Any:
    # On first use: pytest imports this package for our plugin, in everybody's test runs.
    if name == "ExternalEnv":
        from external_env.env import ExternalEnv

        return ExternalEnv
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
