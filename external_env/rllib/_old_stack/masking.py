"""Action masks on the old API stack. Checkpoints name these classes, so they stay here."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.utils.torch_utils import FLOAT_MIN

from external_env._inference.distributions import RULED_OUT
from external_env.rllib.masking import apply_mask


class MaskedModel(FullyConnectedNetwork):
    """RLlib's default network, for flattened observations that begin with the mask."""

    masked_value = RULED_OUT

    def forward(
        self, input_dict: Any, state: list[Any], seq_lens: Any
    ) -> tuple[torch.Tensor, list[Any]]:
        values, state = super().forward(input_dict, state, seq_lens)
        return apply_mask(values, input_dict["obs_flat"], self.masked_value), state


class MaskedQModel(MaskedModel):
    masked_value = FLOAT_MIN


def use_masked_model(config: Any) -> None:
    is_dqn = isinstance(config, DQNConfig)
    if is_dqn:
        # Without DQN's own last layers, the model's outputs are the action values themselves.
        config.training(hiddens=[], dueling=False)
    config.training(model={"custom_model": MaskedQModel if is_dqn else MaskedModel})
