"""PG's policy on the old API stack."""

from typing import Any

import torch
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.policy.torch_mixins import LearningRateSchedule, ValueNetworkMixin
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2
from ray.rllib.utils.torch_utils import apply_grad_clipping

from external_env.rllib._old_stack.policies import ActorCriticPolicy
from external_env.rllib.algorithms.configs import ActorCriticConfig
from external_env.rllib.pg.learner import CRITIC_WEIGHT


class _WithCritic(ValueNetworkMixin, LearningRateSchedule, TorchPolicyV2):
    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        longest = config["model"]["max_seq_len"]
        TorchPolicyV2.__init__(self, observation_space, action_space, config, max_seq_len=longest)
        for model in self.model_gpu_towers:
            if type(model).value_function is ModelV2.value_function:  # A user's has no critic.
                model.value_function = lambda model=model: 0 * model.last_output()[:, 0].detach()
        ValueNetworkMixin.__init__(self, {"use_gae": True})
        LearningRateSchedule.__init__(self, config["lr"], config.get("lr_schedule"))
        self._initialize_loss_from_dummy_batch()


class PGTorchPolicy(ActorCriticPolicy, _WithCritic):
    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        # A checkpoint of run format 1 or 2 has no settings for the critic.
        defaults = ActorCriticConfig().to_dict() | {"vf_loss_coeff": CRITIC_WEIGHT}
        super().__init__(observation_space, action_space, defaults | config)

    def extra_grad_process(self, optimizer: Any, loss: torch.Tensor) -> dict[str, Any]:
        return apply_grad_clipping(self, optimizer, loss)
