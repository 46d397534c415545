"""The loss of PG, PPO, APPO and IMPALA."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from external_env.rllib.algorithms.scales import ValueScale
from external_env.rllib.algorithms.targets import (
    ADVANTAGES,
    TRAINS_CRITIC,
    TRAINS_POLICY,
    VALUE_TARGETS,
    BatchSteps,
    Estimator,
)

OWN_SHARE = "own_action_share"
"""The metric that says how many of a batch's rows hold an action of the policy's own."""
DIVERGENCE, MEAN_VALUE = "approx_kl", "vf_mean"

# A probability ratio beyond e to this power comes from no recent weights, and could overflow.
_LARGEST_LOG_RATIO = 20.0
# It is small enough to leave the mean beyond a bound wherever the bound is the best action.
_EXCESS_WEIGHT = 0.1


@dataclass(frozen=True)
class Outputs:
    """What the networks make of a batch, with an entry for each row."""

    logps: torch.Tensor
    entropies: torch.Tensor
    values: torch.Tensor
    excesses: torch.Tensor | None
    """The squares of how far the means and the entropies go beyond the bounds of the actions."""
    reference_logps: torch.Tensor | None = None
    """Of the policy that a clipped update stays near. Without one, the update is not clipped."""
    divergences: torch.Tensor | None = None
    """The KL divergences from that policy, if they are a part of the loss."""

    def near(self, reference_logps: torch.Tensor, divergences: torch.Tensor | None) -> "Outputs":
        return replace(self, reference_logps=reference_logps, divergences=divergences)


@dataclass(frozen=True)
class Objective:
    estimator: Estimator
    critic_weight: float
    ratio_clip: float
    critic_error_clip: float
    is_critic_relative: bool
    """Whether the critic's errors are measured against the spread of its targets."""

    @classmethod
    def of(cls, config: Any) -> "Objective":
        """Takes a config, or the dict that the old API stack makes of it."""
        standardize = config.get("standardize_returns")
        estimator = Estimator(
            config["gamma"],
            config["lambda"] if config.get("use_gae", True) else 1.0,
            standardize is not False,
            config.get("vtrace_clip_rho_threshold", 1.0) or math.inf,
            config.get("vtrace_clip_pg_rho_threshold", 1.0) or math.inf,
            config["rule_is_part_of_env"],
        )
        return cls(
            estimator,
            config["vf_loss_coeff"] if config.get("use_critic", True) else 0.0,
            config.get("clip_param", math.inf),
            config.get("vf_clip_param", math.inf),
            bool(config["scale_rewards"] or standardize),
        )

    def targets(
        self, steps: BatchSteps, scale: ValueScale | None, ratios: np.ndarray | float = 1.0
    ) -> dict[str, np.ndarray]:
        """Returns the columns that ``loss`` needs, and has the critic's scale learn from them."""
        columns = self.estimator.estimate(steps, ratios)
        if scale is not None:
            scale.update(torch.from_numpy(columns[VALUE_TARGETS][columns[TRAINS_CRITIC] > 0]))
        return columns

    def loss(
        self,
        outputs: Outputs,
        batch: Mapping[str, torch.Tensor],
        scale: ValueScale | None,
        *,
        entropy_weight: Any,
        divergence_weight: Any = 0.0,
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Returns the loss, and its terms under RLlib's names."""
        is_own, is_valued = batch[TRAINS_POLICY] > 0, batch[TRAINS_CRITIC] > 0
        advantages, targets = batch[ADVANTAGES][is_own], batch[VALUE_TARGETS][is_valued]
        figures = {OWN_SHARE: is_own.float().mean(), MEAN_VALUE: _mean(outputs.values[is_valued])}
        if outputs.reference_logps is None:
            gains = outputs.logps[is_own] * advantages
        else:
            ratios = ratio_of(outputs.logps[is_own], outputs.reference_logps[is_own])
            clipped = ratios.clamp(1 - self.ratio_clip, 1 + self.ratio_clip)
            gains = torch.minimum(ratios * advantages, clipped * advantages)
            figures[DIVERGENCE] = _mean((ratios - 1 - ratios.clamp(min=1e-20).log()).detach())
        errors, spread = outputs.values[is_valued] - targets, _deviation(targets)
        squared = (errors * self._critic_factor(scale, targets, spread)) ** 2
        divergences = gains[:0] if outputs.divergences is None else outputs.divergences[is_own]
        terms = {
            "policy_loss": -_mean(gains),
            "vf_loss": _mean(squared.clamp(max=self.critic_error_clip)),
            "entropy": _mean(outputs.entropies[is_own]),
            "mean_kl_loss": _mean(divergences),
        }
        loss = (
            terms["policy_loss"]
            + self.critic_weight * terms["vf_loss"]
            - entropy_weight * terms["entropy"]
            + divergence_weight * terms["mean_kl_loss"]
        )
        if outputs.excesses is not None:
            terms["bound_loss"] = _mean(outputs.excesses[is_own])
            loss = loss + _EXCESS_WEIGHT * terms["bound_loss"]
        explained = 1 - (_deviation(errors.detach()) / spread) ** 2
        figures["vf_explained_var"] = explained.nan_to_num(0).clamp(min=-1)
        return loss, {name: each.detach() for name, each in (terms | figures).items()}

    def _critic_factor(
        self, scale: ValueScale | None, targets: torch.Tensor, spread: torch.Tensor
    ) -> torch.Tensor | float:
        if scale is not None:
            return scale.factor.to(targets.device)
        if not self.is_critic_relative:
            return 1.0
        return 1 / (math.hypot(spread, _mean(targets)) or 1)


def ratio_of(logps: torch.Tensor, reference_logps: torch.Tensor) -> torch.Tensor:
    return (logps - reference_logps).clamp(max=_LARGEST_LOG_RATIO).exp()


def appo_reference(target_logps: torch.Tensor, drawn_logps: torch.Tensor, limit: float) -> Any:
    """APPO stays near its target network, unless the runner found the action far likelier."""
    return torch.maximum(target_logps, drawn_logps - math.log(limit))


def _mean(values: torch.Tensor) -> torch.Tensor:
    """Is 0 for no values, as when a whole minibatch is logged."""
    return values.sum() / max(1, len(values))


def _deviation(values: torch.Tensor) -> torch.Tensor:
    return _mean((values - _mean(values)) ** 2).sqrt()
