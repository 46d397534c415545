"""Runners that let RLlib sample an ``ExternalEnv``, and algorithms to go with them."""

from typing import TYPE_CHECKING

from external_env._importing import lazy_names
from external_env._ray.private import private_ray
from external_env.rllib.dqn import DQN, DQNConfig
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.multi_agent_runner import ExternalMultiAgentEnvRunner
from external_env.rllib.pg import PG, PGConfig
from external_env.rllib.ppo import PPO, PPOConfig
from external_env.rllib.recipes import recipe
from external_env.rllib.sac import SAC, SACConfig
from external_env.rllib.vtrace import APPO, IMPALA, APPOConfig, IMPALAConfig

if TYPE_CHECKING:
    from external_env.rllib.rollout_worker import ExternalRolloutWorker

# Checkpoints name our classes and functions by module, so whatever a config can hold stays put.
__all__ = [
    "APPO",
    "DQN",
    "IMPALA",
    "PG",
    "PPO",
    "SAC",
    "APPOConfig",
    "DQNConfig",
    "ExternalEnvRunner",
    "ExternalMultiAgentEnvRunner",
    "ExternalRolloutWorker",
    "IMPALAConfig",
    "PGConfig",
    "PPOConfig",
    "SACConfig",
    "private_ray",
    "recipe",
]


# On first use, so that the new API stack will still work once RLlib has removed the old one.
__getattr__ = lazy_names(__name__, {".rollout_worker": "ExternalRolloutWorker"})
