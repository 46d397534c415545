"""Reinforcement learning on systems that run their own loop.

Importing this package loads neither Ray nor torch. The runners are in ``external_env.rllib``.
"""

import importlib
from typing import TYPE_CHECKING, Any

from external_env.errors import (
    ActionTimeout,
    BadRequest,
    CannotExport,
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
    RecordingFailed,
    ServerUnreachable,
    ServingFailed,
    ServingFinished,
    StepGone,
    TooManyEpisodes,
    Unauthorized,
    UnknownAgent,
    UnknownEpisode,
)

if TYPE_CHECKING:
    from external_env.env import ExternalEnv
    from external_env.multi_agent import ExternalMultiAgentEnv
    from external_env.net.async_client import AsyncPolicyClient
    from external_env.net.client import PolicyClient
    from external_env.net.server import PolicyServer
    from external_env.policy import Policy

__version__ = "0.2.0"

__all__ = [
    "ActionTimeout",
    "AsyncPolicyClient",
    "BadRequest",
    "CannotExport",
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
    "Policy",
    "PolicyClient",
    "PolicyFailed",
    "PolicyServer",
    "RecordingFailed",
    "ServerUnreachable",
    "ServingFailed",
    "ServingFinished",
    "StepGone",
    "TooManyEpisodes",
    "Unauthorized",
    "UnknownAgent",
    "UnknownEpisode",
]


_HOMES = {
    "ExternalEnv": "env",
    "ExternalMultiAgentEnv": "multi_agent",
    "AsyncPolicyClient": "net.async_client",
    "PolicyClient": "net.client",
    "PolicyServer": "net.server",
    "Policy": "policy",
}


def __getattr__(name: str) -> Any:
    # On first use: pytest imports this package for our plugin, in everybody's test runs.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
