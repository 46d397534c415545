"""Policies that never choose an action which the observation's ``action_mask`` rules out."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.columns import Columns

from external_env.errors import ConfigurationError

MASK = "action_mask"
# Its probability is 0 in float32, yet it stays finite in an entropy or a KL divergence.
_RULED_OUT = -1e4


class MaskedRLModule(DefaultPPOTorchRLModule):
    """PPO's network, for flattened observations that begin with the mask."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return _masked(super()._forward(batch, **kwargs), batch)

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return _masked(super()._forward_train(batch, **kwargs), batch)


def _masked(outputs: dict[str, Any], batch: dict[str, Any]) -> dict[str, Any]:
    logits = outputs[Columns.ACTION_DIST_INPUTS]
    is_allowed = batch[Columns.OBS][..., : logits.shape[-1]] != 0
    return outputs | {Columns.ACTION_DIST_INPUTS: torch.where(is_allowed, logits, _RULED_OUT)}


def require_leading_mask(observation_space: Any, action_space: Any) -> None:
    """RLlib flattens a Dict in the order of its sorted keys."""
    is_dict = isinstance(observation_space, spaces.Dict)
    mask = observation_space[MASK] if is_dict and min(observation_space) == MASK else None
    if not (
        isinstance(action_space, spaces.Discrete)
        and isinstance(mask, spaces.Box | spaces.MultiBinary)
        and np.prod(mask.shape) == action_space.n
    ):
        raise ConfigurationError(
            f"Masking needs Discrete actions, and a Dict observation whose first key in "
            f"alphabetical order is {MASK!r}, a Box or MultiBinary with an entry for each action. "
            f"The spaces are {action_space} and {observation_space}."
        )
