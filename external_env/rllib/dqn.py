"""RLlib's DQN, which learns in any units and can be built on both API stacks."""

from typing import Any

from ray.rllib.algorithms import dqn
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib._learning.replay import ReplayConfig, Replaying
from external_env.rllib.learners import DQNLearner
from external_env.rllib.modules import DQNRLModule


class DQNConfig(ReplayConfig, dqn.DQNConfig):
    """RLlib's settings, and ``normalize`` and ``scale_rewards``, which the recipe turns on."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or DQN)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(DQNRLModule, model_config=self.model_config)

    def get_default_learner_class(self) -> type:
        return DQNLearner


class DQN(Replaying, dqn.DQN):
    """It has RLlib's loss, and a replay buffer that follows the config's seed."""

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import DQNPolicy

        return DQNPolicy
