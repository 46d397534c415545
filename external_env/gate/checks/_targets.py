"""Runners and algorithms for a target: ``new``, ``old``, or ``tf2`` for the old stack on that."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.view_requirement import ViewRequirement

from external_env import _loading
from external_env._importing import load
from external_env.env import ExternalEnv
from external_env.rllib import PG, recipe
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.testing import Rig
from external_env.testing.scripts import Script, creator


class NeedsConnectors(RLlibCallback):
    def on_episode_step(self, **_: Any) -> None:
        """A runner with this callback uses RLlib's connectors instead of the direct policy."""


def two_actions(script: Callable[[ExternalEnv], object]) -> ExternalEnv:
    return Script(script, gym.spaces.Discrete(2))


def scripted(script: Callable[[ExternalEnv], object]) -> type:
    return creator(lambda: two_actions(script))


def driving(
    make_env: Callable[[], gym.Env[Any, Any]], adapter: str = "simple", seed: int = 0
) -> Any:
    return _loading.build_env(load(adapter), seed, None, make_env)


def stack_of(target: str) -> str:
    return "new" if target == "new" else "old"


def set_framework(config: Any, target: str) -> Any:
    return config.framework("tf2", eager_tracing=True) if target == "tf2" else config


def rig(
    env: ExternalEnv,
    target: str,
    policy: str | None = None,
    *,
    explore: bool = True,
    uses_connectors: bool = False,
    **options: Any,
) -> Rig:
    """Uses a real network, unless ``policy`` names a mock."""
    old_policy = PG.get_default_policy_class({"framework": "tf2" if target == "tf2" else "torch"})
    real, is_real = PGTorchRLModule if target == "new" else old_policy, policy is None

    def configure(config: Any) -> None:
        config.env_runners(explore=explore)
        if uses_connectors:
            config.callbacks(NeedsConnectors)
        if is_real:
            set_framework(config, target)
            config.experimental(_disable_preprocessor_api=False, _disable_action_flattening=False)

    sampler = Rig(env, stack_of(target), policy=policy or real, configure=configure, **options)
    if is_real and target != "new":  # PG has no use for these, and would drop them.
        columns = sampler.runner.get_policy().view_requirements
        columns["new_obs"] = ViewRequirement("obs", shift=1, used_for_compute_actions=False)
        for name in "action_logp", "infos":
            columns[name] = ViewRequirement(used_for_compute_actions=False)
    return sampler


def config_for(target: str, algo: str) -> Any:
    return set_framework(recipe(algo, stack=stack_of(target), seed=0), target)


@contextmanager
def built(config: Any) -> Iterator[Any]:
    algo = config.build_algo()
    try:
        yield algo
    finally:
        algo.stop()


def fix_weights(algo: Any) -> None:
    """Gives the networks weights that depend on their shapes alone, not on how RLlib seeds."""

    def fixed(weights: Any) -> np.ndarray:
        shape = np.shape(weights)
        values = np.random.RandomState(zlib.crc32(repr(shape).encode())).normal(size=shape)
        return np.asarray(values / np.sqrt(max(shape, default=1)), np.asarray(weights).dtype)

    if algo.config.enable_env_runner_and_connector_v2:
        learners = algo.learner_group
        learners.set_weights(tree.map_structure(fixed, learners.get_weights()))
        algo.env_runner_group.sync_weights(
            from_worker_or_learner_group=learners, inference_only=True
        )
    else:
        algo.set_weights(tree.map_structure(fixed, algo.get_weights()))
