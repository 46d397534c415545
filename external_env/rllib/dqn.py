"""RLlib's DQN, which learns in any units and can be built on both API stacks."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms import dqn
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from external_env.errors import ConfigurationError
from external_env.rllib.algorithms.replay import ReplayConfig, Replaying
from external_env.rllib.learners import DQNLearner
from external_env.rllib.masking import Q_VALUES
from external_env.rllib.modules import DQNRLModule


class DQNConfig(ReplayConfig, dqn.DQNConfig):
    """RLlib's settings, and ``normalize`` and ``scale_rewards``, which the recipe turns on."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or DQN)

    def validate(self) -> None:
        is_masked = hasattr(self.model.get("custom_model"), "masked_value")
        if is_masked and not self.enable_rl_module_and_learner and (self.dueling or self.hiddens):
            raise ConfigurationError(
                "On the old API stack, dueling and hiddens add layers after the mask, which undo "
                "it. Leave them out, or use the new API stack."
            )
        super().validate()

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(DQNRLModule, model_config=self.model_config)

    def get_default_learner_class(self) -> type:
        return DQNLearner


class DQN(Replaying, dqn.DQN):
    """It has RLlib's loss, and a replay buffer that follows the config's seed."""

    def would_take(self, module_id: str, observations: Any, actions: np.ndarray) -> Any:
        """A return stops before an action that is not the best one by the present weights."""
        with torch.no_grad():
            batch = convert_to_torch_tensor({Columns.OBS: observations})
            values = self.get_module(module_id).compute_q_values(batch)[Q_VALUES]
        return values.argmax(1).cpu().numpy() == actions

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()

    @classmethod
    def get_default_policy_class(cls, config: Any) -> Any:
        if config["framework"] != "torch":
            return super().get_default_policy_class(config)
        from external_env.rllib._old_stack.policies import DQNPolicy

        return DQNPolicy
