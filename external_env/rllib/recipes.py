"""Tuned settings that learn CartPole in about 10,000 steps, and start other small tasks well."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from external_env.errors import ConfigurationError
from external_env.rllib.dqn import DQNConfig
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.pg import PGConfig
from external_env.rllib.rollout_worker import ExternalRolloutWorker


def recipe(algo: str = "pg", *, stack: str = "new", seed: int | None = None) -> AlgorithmConfig:
    """An ordinary RLlib config with our runner in it, local. Add ``.environment(...)``.

    Args:
        algo: ``"pg"``, ``"dqn"`` or ``"ppo"``.
        stack: RLlib's ``"new"`` or ``"old"`` API stack.
        seed: For the trainer. The env takes its own.
    """
    if algo not in _RECIPES:
        raise ConfigurationError(f"There is no recipe for {algo!r}. Choose from {list(_RECIPES)}.")
    if stack not in ("new", "old"):
        raise ConfigurationError(f"stack is {stack!r}. Choose 'new' or 'old'.")
    config, network = _RECIPES[algo](stack)
    config.debugging(seed=seed).env_runners(num_env_runners=0)
    if stack == "old":
        return config.training(model=network).env_runners(env_runner_cls=ExternalRolloutWorker)
    return config.rl_module(model_config=network).env_runners(
        env_runner_cls=ExternalEnvRunner, env_to_module_connector=flatten_unless_box
    )


def flatten_unless_box(env: Any, all_spaces: Any = None, device: Any = None) -> list[Any]:
    """The new stack's networks take only a Box; the old stack flattens by itself."""
    single = all_spaces["__env_single__"][0] if env is None else env.single_observation_space
    return [] if isinstance(single, spaces.Box) else [FlattenObservations()]


def _on(stack: str, config: AlgorithmConfig) -> Any:
    new = stack == "new"
    return config.api_stack(
        enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new
    )


def _pg(stack: str) -> tuple[AlgorithmConfig, dict[str, Any]]:
    return _on(stack, PGConfig()), {}


def _ppo(stack: str) -> tuple[AlgorithmConfig, dict[str, Any]]:
    config = _on(stack, PPOConfig()).training(
        train_batch_size=1000, minibatch_size=250, num_epochs=6, lr=1e-3, vf_loss_coeff=0.01
    )
    return config, {"fcnet_hiddens": [64, 64]}


def _dqn(stack: str) -> tuple[AlgorithmConfig, dict[str, Any]]:
    config = _on(stack, DQNConfig()).training(
        lr=2e-3,
        gamma=0.9,
        train_batch_size=32,
        target_network_update_freq=200,
        num_steps_sampled_before_learning_starts=500,
    )
    config.env_runners(rollout_fragment_length=8).reporting(min_sample_timesteps_per_iteration=400)
    if stack == "new":
        config.training(epsilon=[(0, 1.0), (1000, 0.02)])
    else:
        config.training(hiddens=[64])
        config.env_runners(exploration_config={"epsilon_timesteps": 1000, "final_epsilon": 0.02})
    return config, {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}


_RECIPES: dict[str, Callable[[str], tuple[AlgorithmConfig, dict[str, Any]]]] = {
    "pg": _pg,
    "dqn": _dqn,
    "ppo": _ppo,
}
