"""Policies that never choose an action which the observation's ``action_mask`` rules out."""

import math
from typing import Any

import torch
from ray.rllib.core.columns import Columns

from external_env._inference.distributions import RULED_OUT
from external_env.rllib.modules import APPORLModule, Batch, DQNRLModule, PPORLModule

Q_VALUES = "qf_preds"


class MaskedRLModule(PPORLModule):
    """PPO's network, for flattened observations that begin with the mask."""

    masked_value = RULED_OUT

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        return _masked(self, super()._forward(batch, **kwargs), Columns.ACTION_DIST_INPUTS, batch)

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        outputs = super()._forward_train(batch, **kwargs)
        return _masked(self, outputs, Columns.ACTION_DIST_INPUTS, batch)


class MaskedAPPORLModule(MaskedRLModule, APPORLModule):
    """The same for APPO, whose target network is masked too."""

    def forward_target(self, batch: Batch) -> Batch:
        outputs = super().forward_target(batch)
        return _masked(self, outputs, next(iter(outputs)), batch)


class MaskedDQNRLModule(DQNRLModule):
    """DQN's network. RLlib neither explores nor bootstraps from a value of minus infinity."""

    masked_value = -math.inf

    def compute_q_values(self, batch: Batch) -> Batch:
        return _masked(self, super().compute_q_values(batch), Q_VALUES, batch)

    def forward_target(self, batch: Batch) -> Batch:
        return _masked(self, super().forward_target(batch), Q_VALUES, batch)


def apply_mask(
    values: torch.Tensor, observations: torch.Tensor, masked_value: float
) -> torch.Tensor:
    """Replaces the values of the actions that the leading entries of an observation rule out."""
    return torch.where(observations[..., : values.shape[-1]] != 0, values, masked_value)


def _masked(module: Any, outputs: Batch, name: str, batch: Batch) -> Batch:
    return outputs | {name: apply_mask(outputs[name], batch[Columns.OBS], module.masked_value)}
