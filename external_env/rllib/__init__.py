"""Runners that let RLlib sample an ``ExternalEnv``, and algorithms to go with them."""

from external_env._private_ray import private_ray
from external_env.rllib.dqn import DQN, DQNConfig
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.pg import PG, PGConfig
from external_env.rllib.recipes import recipe
from external_env.rllib.rollout_worker import ExternalRolloutWorker

# Checkpoints name our classes and functions by module, so whatever a config can hold stays put.
__all__ = [
    "DQN",
    "PG",
    "DQNConfig",
    "ExternalEnvRunner",
    "ExternalRolloutWorker",
    "PGConfig",
    "private_ray",
    "recipe",
]
