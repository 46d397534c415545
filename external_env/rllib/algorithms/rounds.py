"""The rounds of sampling and updating that DQN, SAC and CQL make on the new API stack."""

from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from external_env.rllib import _compat, internals
from external_env.rllib.algorithms import training_step


class Rounds:
    """Goes through RLlib's groups of runners and learners, which may be in other processes."""

    def __init__(self, algo: Any) -> None:
        self._algo, named = algo, algo.config.policies_to_train
        # A user may have given the runners other weights for a policy that is not trained.
        self._trained = [
            p for p in algo.config.policies if not named or callable(named) or p in named
        ]

    @property
    def is_done(self) -> bool:
        """Whether the training step should return after this round."""
        return True

    def sample(self) -> list[Any]:
        return training_step.sample_episodes(self._algo)

    def update(self, batch: Any) -> dict[str, np.ndarray]:
        """Returns each module's TD errors, at least if the buffer has priorities."""
        return training_step.update(self._algo, batch=batch)

    def sync_weights(self) -> None:
        training_step.sync_weights(self._algo, self._trained)

    def close(self) -> None:
        """Leaves the algorithm's metrics up to date."""


class LocalRounds(Rounds):
    """For a runner and a learner in this process.

    A round has only a few steps, and RLlib's metrics and its way to pass weights would take longer
    than the update. So it merges the metrics once in an iteration, and copies tensor to tensor.
    """

    def __init__(self, algo: Any) -> None:
        super().__init__(algo)
        self._runner, self._learner = algo.env_runner, internals.local_learner(algo.learner_group)
        self._has_priorities = bool(algo.config.replay_buffer_config["alpha"])
        key = ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
        self._lifetime = algo.metrics.peek(key, default=0)
        self._missing = algo.config.min_sample_timesteps_per_iteration or 0
        self._has_sampled = self._has_updated = False
        is_multi_agent, module = algo.config.is_multi_agent, self._runner.module
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, acting in module.items() if is_multi_agent else [(DEFAULT_MODULE_ID, module)]:
            if name in self._trained and name in self._learner.module:
                trained = self._learner.module[name].state_dict(keep_vars=True)
                own = acting.state_dict(keep_vars=True)
                self._pairs += [(own[key], trained[key]) for key in own if key in trained]

    @staticmethod
    def fits(algo: Any) -> bool:
        return (
            algo.learner_group.is_local
            and not algo.env_runner_group.num_remote_workers()
            and hasattr(algo.env_runner, "copy_weights")
        )

    @property
    def is_done(self) -> bool:
        return self._missing <= 0

    def sample(self) -> list[Any]:
        episodes: list[Any] = self._runner.sample()
        self._lifetime += sum(each.env_steps() for each in episodes)
        self._missing -= training_step.count_steps(self._algo.config, episodes)
        self._has_sampled = True
        return episodes

    def update(self, batch: Any) -> dict[str, np.ndarray]:
        timesteps = {NUM_ENV_STEPS_SAMPLED_LIFETIME: self._lifetime}
        internals.update_without_metrics(self._learner, batch=batch, timesteps=timesteps)
        self._has_updated = True
        return self._merge_learners_metrics() if self._has_priorities else {}

    def sync_weights(self) -> None:
        self._runner.copy_weights(self._pairs, internals.weights_version(self._learner))

    def close(self) -> None:
        if self._has_sampled:
            metrics = [self._runner.get_metrics()]
            _compat.merge_metrics(self._algo.metrics, metrics, ENV_RUNNER_RESULTS)
        if self._has_updated:
            self._merge_learners_metrics()

    def _merge_learners_metrics(self) -> dict[str, np.ndarray]:
        self._has_updated = False
        return training_step.merge_learner_results(self._algo, [self._learner.metrics.reduce()])
