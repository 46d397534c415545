"""What the algorithms that learn only from their own actions have in common."""

from typing import Any

import tree
from ray.rllib.execution.rollout_ops import standardize_fields
from ray.rllib.policy.sample_batch import concat_samples
from ray.rllib.utils.metrics import (
    LEARNER_RESULTS,
    NUM_AGENT_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from external_env.errors import ConfigurationError
from external_env.rllib import internals
from external_env.rllib.algorithms.base import ServedAlgorithm
from external_env.rllib.algorithms.objective import OWN_SHARE
from external_env.rllib.algorithms.targets import ADVANTAGES
from external_env.rllib.algorithms.training_step import sample_batches

_HAS_ACTED = "external_env_has_acted"


class NeedsOwnActions(ServedAlgorithm):
    """Stops a run in which the policy never acts, since it could not change."""

    _has_acted = False
    _logged_steps = 0
    """How many steps have been trained on, while none of them was the policy's own."""

    def step(self) -> dict[str, Any]:
        result: dict[str, Any] = super().step()
        if not self._has_acted:
            metrics = tree.flatten_with_path(result.get(LEARNER_RESULTS) or result.get("info", {}))
            shares = [value for path, value in metrics if path[-1] == OWN_SHARE]
            self._has_acted = any(share > 0 for share in shares)
            if 0 in shares:
                self._logged_steps = int(result[NUM_ENV_STEPS_SAMPLED_LIFETIME])
            if self.config.max_logged_steps is not None:
                self.require_own_actions(self.config.max_logged_steps)
        return result

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**super().get_state(*args, **kwargs), _HAS_ACTED: self._has_acted}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._has_acted = state.get(_HAS_ACTED, True)

    # The old API stack saves through these two.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _HAS_ACTED: self._has_acted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._has_acted = state.get(_HAS_ACTED, True)

    def require_own_actions(self, patience: int = 1) -> None:
        """Raises ``ConfigurationError`` if at least so many steps came, and all were logged."""
        if not self._has_acted and self._logged_steps >= patience:
            raise ConfigurationError(
                f"Every action so far came from log_action, and {type(self).__name__} learns only "
                "from actions that it chose. Use dqn for discrete actions or sac for continuous "
                "ones, or train bc on a recording. If the loop goes on to call get_action, raise "
                "max_logged_steps."
            )


def train_policies(algo: Any) -> dict[str, Any]:
    """One training step of PG or PPO on the old API stack."""
    from ray.rllib.execution.train_ops import multi_gpu_train_one_step, train_one_step

    if not (batches := sample_batches(algo, algo.config.total_train_batch_size)):
        return {}
    batch = concat_samples(batches).as_multi_agent()
    for policy_id in algo.env_runner.get_policies_to_train(batch) & batch.policy_batches.keys():
        if add_targets := getattr(algo.get_policy(policy_id), "add_targets", None):
            add_targets(batch[policy_id])
        else:  # A policy of TensorFlow's or of the user's, whose worker has made the advantages.
            standardize_fields(batch[policy_id], [ADVANTAGES])
    train = train_one_step if algo.config.simple_optimizer else multi_gpu_train_one_step
    results: dict[str, Any] = train(algo, batch)
    algo.env_runner_group.sync_weights(
        policies=list(results),
        global_vars={
            "timestep": internals.counters(algo)[NUM_AGENT_STEPS_SAMPLED],
            "num_grad_updates_per_policy": {
                policy_id: algo.get_policy(policy_id).num_grad_updates for policy_id in results
            },
        },
    )
    return results
