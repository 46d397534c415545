"""RLlib's default networks for the new API stack, with scales for observations and rewards.

They take observations in the user's own units, and a critic gives state values in the rewards' own
unit. Checkpoints name these classes, so they stay here.
"""

from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.sac_catalog import TorchSquashedGaussian
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule

from external_env.rllib.algorithms.scales import ObservationScale, RewardScale, ValueScale

Batch = dict[str, Any]

# A new policy's outputs are shrunk by this, so that it begins by trying every action alike.
_FIRST_OUTPUTS = 0.01


class ScaledRLModule(TorchRLModule):
    """A module with the scales that its config asks for. Our learners keep them up to date."""

    observation_scale: ObservationScale | None
    reward_scale: RewardScale | None
    value_scale: ValueScale | None

    def add_scales(self, *, for_values: bool = False) -> None:
        """``for_values`` scales a critic's outputs. Otherwise the learner scales the rewards."""
        scales_rewards = self.model_config.get("scale_rewards")
        self.value_scale = ValueScale() if scales_rewards and for_values else None
        size = self.model_config.get("scaled_reward_size", 1.0)
        self.reward_scale = RewardScale(size) if scales_rewards and not for_values else None
        self.observation_scale = None
        if self.model_config.get("normalize"):
            self.observation_scale = ObservationScale.for_network(self, self.observation_space)

    def scaled(self, batch: Batch) -> Batch:
        if self.observation_scale is None:
            return batch
        names = [name for name in (Columns.OBS, Columns.NEXT_OBS) if name in batch]
        return {**batch, **{name: self.observation_scale(batch[name]) for name in names}}

    def in_reward_units(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.value_scale is None else self.value_scale(values)

    @torch.no_grad()
    def start_undecided(self, head: torch.nn.Module) -> None:
        """Does nothing if the config says how the head's weights begin."""
        layers = [each for each in head.modules() if isinstance(each, torch.nn.Linear)]
        keeps = map(self.model_config.get, ("head_fcnet_kernel_initializer", "keeps_first_weights"))
        if layers and not any(keeps):
            for weights in layers[-1].parameters():
                weights.mul_(_FIRST_OUTPUTS)


class PPORLModule(ScaledRLModule, DefaultPPOTorchRLModule):
    """An actor and a critic, for PPO and IMPALA."""

    def setup(self) -> None:
        DefaultPPOTorchRLModule.setup(self)
        self.add_scales(for_values=True)
        self.start_undecided(self.pi)

    def _forward(self, batch: Batch, **kwargs: Any) -> Any:
        return super()._forward(self.scaled(batch), **kwargs)

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Any:
        return super()._forward_train(self.scaled(batch), **kwargs)

    def compute_values(self, batch: Batch, embeddings: Any = None) -> torch.Tensor:
        shown = self.scaled(batch) if embeddings is None else batch
        return self.in_reward_units(super().compute_values(shown, embeddings))


class APPORLModule(PPORLModule, DefaultAPPOTorchRLModule):
    def forward_target(self, batch: Batch) -> Any:
        return super().forward_target(self.scaled(batch))


class MARWILRLModule(PPORLModule):
    def add_scales(self, *, for_values: bool = False) -> None:
        super().add_scales(for_values=False)  # RLlib's loss for it depends on the values' size.


class BCRLModule(ScaledRLModule, DefaultBCTorchRLModule):
    def setup(self) -> None:
        DefaultBCTorchRLModule.setup(self)
        self.add_scales()

    def _forward(self, batch: Batch, **kwargs: Any) -> Any:
        return super()._forward(self.scaled(batch), **kwargs)


class DQNRLModule(ScaledRLModule, DefaultDQNTorchRLModule):
    """Its action values are in units of ``reward_scale.unit``."""

    def setup(self) -> None:
        DefaultDQNTorchRLModule.setup(self)
        self.add_scales()

    def compute_q_values(self, batch: Batch) -> Any:
        return super().compute_q_values(self.scaled(batch))

    def forward_target(self, batch: Batch) -> Any:
        return super().forward_target(self.scaled(batch))


class SquashedMeanGaussian(TorchSquashedGaussian):
    """RLlib's class squashes what it draws, but leaves tanh out of the greedy action."""

    @classmethod
    def from_logits(cls, *args: Any, **kwargs: Any) -> Any:
        distribution = super().from_logits(*args, **kwargs)
        distribution.__class__ = cls  # Early releases build their own class, whichever is asked.
        return distribution

    def to_deterministic(self) -> Any:
        deterministic = super().to_deterministic()
        deterministic.loc = torch.tanh(self.loc)
        return deterministic


class SACRLModule(ScaledRLModule, DefaultSACTorchRLModule):
    """Its critics take ``scaled(batch)``, and give values in units of ``reward_scale.unit``."""

    def setup(self) -> None:
        DefaultSACTorchRLModule.setup(self)
        self.add_scales()
        self.start_undecided(self.pi)

    def get_inference_action_dist_cls(self) -> Any:
        if isinstance(self.action_space, spaces.Box):
            return SquashedMeanGaussian
        return super().get_inference_action_dist_cls()

    def get_exploration_action_dist_cls(self) -> Any:
        return self.get_inference_action_dist_cls()

    def _forward_inference(self, batch: Batch) -> Any:
        return super()._forward_inference(self.scaled(batch))

    def _forward_train(self, batch: Batch) -> Any:
        return super()._forward_train(self.scaled(batch))
