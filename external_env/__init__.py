"""Reinforcement learning on systems that run their own loop.

Importing this package loads neither Ray nor torch. The runners are in ``external_env.rllib``.
"""

from typing import TYPE_CHECKING

from external_env._importing import lazy_names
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
    ProgramFailed,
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
    from external_env._spaces.sampling import RandomActions
    from external_env.env import ExternalEnv
    from external_env.multi_agent import ExternalMultiAgentEnv
    from external_env.net.async_client import AsyncPolicyClient
    from external_env.net.client import PolicyClient
    from external_env.net.server import PolicyServer
    from external_env.policy import Policy
    from external_env.program import ProgramEnv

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
    "ProgramEnv",
    "ProgramFailed",
    "RandomActions",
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


# On first use: pytest imports this package for our plugin, in everybody's test runs.
__getattr__ = lazy_names(
    __name__,
    {
        ".env": "ExternalEnv",
        ".multi_agent": "ExternalMultiAgentEnv",
        ".net.async_client": "AsyncPolicyClient",
        ".net.client": "PolicyClient",
        ".net.server": "PolicyServer",
        ".policy": "Policy",
        ".program": "ProgramEnv",
        "._spaces.sampling": "RandomActions",
    },
)
