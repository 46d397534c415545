"""What the command line means by the adapters that need more than an env."""

from typing import Any

import gymnasium as gym
import numpy as np

from external_env import RandomActions
from serving_adapters.off_policy import SimpleOffPolicyServing
from serving_adapters.part_off_policy import PartOffPolicyServing


def part_off_policy(env: gym.Env[Any, Any], seed: int | None = None) -> PartOffPolicyServing:
    """One action in five is random."""
    return PartOffPolicyServing(env, 0.2, seed=seed)


def off_policy(env: gym.Env[Any, Any], seed: int | None = None) -> SimpleOffPolicyServing:
    """Every action is random."""
    actions = RandomActions(env.action_space, np.random.SeedSequence(seed).spawn(1)[0])
    return SimpleOffPolicyServing(env, actions.sample, seed=seed)
