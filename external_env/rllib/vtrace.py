"""RLlib's APPO and IMPALA, with a V-trace that bootstraps and that keeps episodes apart."""

from typing import Any

import ray
from ray.rllib.algorithms import appo, impala
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib import internals
from external_env.rllib.algorithms.configs import VTraceConfig
from external_env.rllib.algorithms.on_policy import NeedsOwnActions
from external_env.rllib.algorithms.pause import Pause
from external_env.rllib.learners import APPOLearner, IMPALALearner
from external_env.rllib.modules import APPORLModule, PPORLModule


class IMPALAConfig(VTraceConfig, impala.IMPALAConfig):
    """RLlib's settings and ``lambda_``, with ``normalize`` and ``scale_rewards`` on."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or IMPALA)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(PPORLModule)

    def get_default_learner_class(self) -> type:
        return IMPALALearner


class APPOConfig(VTraceConfig, appo.APPOConfig):
    """RLlib's settings, with ``normalize`` and ``scale_rewards`` on."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or APPO)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(APPORLModule)

    def get_default_learner_class(self) -> type:
        return APPOLearner


class _VTrace(NeedsOwnActions):
    """On the old API stack, new weights pause the learner thread until the next training step."""

    def setup(self, config: Any) -> None:
        self._pause = Pause()
        super().setup(config)
        if not self.config.enable_rl_module_and_learner:
            self._pause.attach(internals.learner_thread(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pause.begin()
        super().__setstate__(state)

    def set_weights(self, weights: Any) -> None:
        self._pause.begin()
        super().set_weights(weights)

    def training_step(self) -> Any:
        self._pause.end()
        return super().training_step()

    def _pre_queue_episode_refs(self, episode_refs: list[Any], package_size: int) -> Any:
        """An idle runner answers with no episodes, which RLlib would count as a full sample."""
        pairs = zip(episode_refs, ray.get(episode_refs), strict=True)
        return super()._pre_queue_episode_refs([ref for ref, own in pairs if own], package_size)


class IMPALA(_VTrace, impala.IMPALA):
    """Learns while its runners go on sampling, and corrects for their older weights."""

    @classmethod
    def get_default_config(cls) -> IMPALAConfig:
        return IMPALAConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import IMPALAPolicy

        return IMPALAPolicy


class APPO(_VTrace, appo.APPO):
    """IMPALA with PPO's clipped update."""

    @classmethod
    def get_default_config(cls) -> APPOConfig:
        return APPOConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import APPOPolicy

        return APPOPolicy
