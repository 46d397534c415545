"""The critic's targets and the policy's advantages, for PG, PPO, APPO and IMPALA.

The estimator is V-trace with a lambda. If the steps come from the present weights, its importance
ratios are 1, and it is generalised advantage estimation.
"""

from dataclasses import dataclass

import numpy as np

from external_env.rllib.algorithms.logged import takes_turns

# The columns that `estimate` makes. The first two have RLlib's names.
ADVANTAGES, VALUE_TARGETS = "advantages", "value_targets"
TRAINS_POLICY, TRAINS_CRITIC = "trains_policy", "trains_critic"


@dataclass(frozen=True)
class BatchSteps:
    """One policy's batch, with a row for each step. A fragment's rows are adjacent and in order."""

    observations: np.ndarray
    rewards: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    is_terminated: np.ndarray
    is_last: np.ndarray
    """Whether its fragment ends here, for whatever reason."""
    is_logged: np.ndarray
    is_real: np.ndarray
    """False for padding."""


@dataclass(frozen=True)
class Estimator:
    gamma: float
    lambda_: float
    standardize: bool = True
    """Whether the advantages get a mean of 0 and a standard deviation of 1."""
    value_ratio_limit: float = 1.0
    policy_ratio_limit: float = 1.0
    rule_is_part_of_env: bool = False
    """Whether that is so in every state, and need not be found out."""

    def estimate(
        self, steps: BatchSteps, ratios: np.ndarray | float = 1.0
    ) -> dict[str, np.ndarray]:
        """``ratios`` are the actions' probabilities now, divided by those when they were drawn."""
        is_own, trains_critic = steps.is_real & ~steps.is_logged, steps.is_real.copy()
        if not self.rule_is_part_of_env:
            trains_critic[steps.is_real] = ~takes_turns(
                steps.observations[steps.is_real], steps.is_logged[steps.is_real]
            )
        # A ratio of 0 cuts the trace, so that the step before bootstraps from this step's value.
        ratios = np.where(is_own, ratios, trains_critic)
        discounts = np.where(steps.is_terminated, 0.0, self.gamma)
        errors = steps.rewards + discounts * steps.next_values - steps.values
        decays = np.where(steps.is_last, 0.0, discounts * self.lambda_)
        corrections = _sum_backwards(
            np.minimum(ratios, self.value_ratio_limit) * errors, np.minimum(ratios, 1) * decays
        )
        advantages = errors + decays * np.append(corrections[1:], 0)
        weights = np.minimum(ratios, self.policy_ratio_limit)
        if self.standardize and weights[is_own].any():
            # Before they are weighted. A mean that was subtracted afterwards would be no baseline,
            # and would push the policy on in whichever direction it had last moved.
            own = advantages[is_own]
            mean = np.average(own, weights=weights[is_own])
            advantages = (advantages - mean) / (own.std() + 1e-6 * abs(mean) or 1)
        return {
            ADVANTAGES: np.where(is_own, weights * advantages, 0).astype(np.float32),
            VALUE_TARGETS: (steps.values + corrections).astype(np.float32),
            TRAINS_POLICY: is_own.astype(np.float32),
            TRAINS_CRITIC: trains_critic.astype(np.float32),
        }


def _sum_backwards(terms: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Returns the sums ``s[t] = terms[t] + decays[t] * s[t + 1]``."""
    sums, total = [], 0.0
    for term, decay in zip(terms.tolist()[::-1], decays.tolist()[::-1], strict=True):
        sums.append(total := term + decay * total)
    return np.array(sums[::-1])
