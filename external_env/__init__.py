"""Reinforcement learning on systems that run their own loop.

Importing this package loads neither Ray nor torch. The runners are in ``external_env.rllib``.
"""

from external_env.env import ExternalEnv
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
