"""RLlib's PPO, with a critic that learns in any units, and right for logged actions."""

import math
from typing import Any

from ray.rllib.algorithms import ppo
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics.learner_info import LEARNER_STATS_KEY

from external_env.rllib.algorithms.configs import ActorCriticConfig
from external_env.rllib.algorithms.on_policy import NeedsOwnActions, train_policies
from external_env.rllib.learners import PPOLearner
from external_env.rllib.modules import PPORLModule


class PPOConfig(ActorCriticConfig, ppo.PPOConfig):
    """RLlib's settings, with ``normalize`` and ``scale_rewards`` on, and no ``vf_clip_param``."""

    minibatch_size: int | None

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or PPO)
        self.normalize = self.scale_rewards = True
        self.vf_clip_param = math.inf

    def validate(self) -> None:
        if self.minibatch_size:  # A user may have made the batch smaller than a recipe's minibatch.
            is_new = self.enable_rl_module_and_learner
            batch = self.train_batch_size_per_learner if is_new else self.train_batch_size
            self.minibatch_size = min(self.minibatch_size, batch)
        super().validate()

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(PPORLModule)

    def get_default_learner_class(self) -> type:
        return PPOLearner


class PPO(NeedsOwnActions, ppo.PPO):
    """It bootstraps at every truncation and fragment's end, and trains on every sampled step."""

    @classmethod
    def get_default_config(cls) -> PPOConfig:
        return PPOConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import PPOPolicy

        return PPOPolicy

    def training_step(self) -> Any:
        if self.config.enable_rl_module_and_learner:
            return super().training_step()
        results = train_policies(self)
        for policy_id, own in results.items() if self.config.use_kl_loss else ():
            self.get_policy(policy_id).update_kl(own[LEARNER_STATS_KEY]["kl"])
        return results
