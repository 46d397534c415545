"""Runners that let RLlib sample an ``ExternalEnv``, and algorithms to go with them."""

from external_env._private_ray import private_ray
from external_env.rllib.dqn import DQN, DQNConfig
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.multi_agent_runner import ExternalMultiAgentEnvRunner
from external_env.rllib.pg import PG, PGConfig
from external_env.rllib.recipes import recipe
from external_env.rllib.rollout_worker import ExternalRolloutWorker
from external_env.rllib.sac import SAC, SACConfig

# Checkpoints name our classes and functions by module, so whatever a config can hold stays put.
__all__ = [
    "DQN",
    "PG",
    "SAC",
    "DQNConfig",
    "ExternalEnvRunner",
    "ExternalMultiAgentEnvRunner",
    "ExternalRolloutWorker",
    "PGConfig",
    "SACConfig",
    "private_ray",
    "recipe",
]
