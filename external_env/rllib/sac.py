"""RLlib's SAC, which learns in any units and can be built on both API stacks."""

from typing import Any

from ray.rllib.algorithms import sac
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib.algorithms.configs import require_share
from external_env.rllib.algorithms.replay import ReplayConfig, Replaying
from external_env.rllib.learners import SACLearner
from external_env.rllib.modules import SACRLModule


class SACConfig(ReplayConfig, sac.SACConfig):
    """RLlib's settings, and ``normalize`` and ``scale_rewards``, which the recipe turns on.

    ``target_entropy_share`` gives the target for discrete actions, as a share of the entropy of
    random play. A number for ``target_entropy`` outranks it.
    """

    own_settings = (*ReplayConfig.own_settings, "target_entropy_share")

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or SAC)
        self.target_entropy_share: float | None = None

    def validate(self) -> None:
        if self.target_entropy_share is not None:
            require_share("target_entropy_share", self.target_entropy_share)
        super().validate()

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(SACRLModule)

    def get_default_learner_class(self) -> type:
        return SACLearner


class SAC(Replaying, sac.SAC):
    """It has RLlib's loss. Its greedy action is the mean of its Gaussian, squashed by tanh."""

    @classmethod
    def get_default_config(cls) -> SACConfig:
        return SACConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import SACPolicy

        return SACPolicy
