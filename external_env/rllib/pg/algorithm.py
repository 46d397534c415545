"""PG's settings and its training step."""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.sample_batch import concat_samples
from ray.rllib.utils.metrics import (
    NUM_AGENT_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED,
)

from external_env.errors import ConfigurationError
from external_env.rllib._training_step import sample_episodes, update_on_episodes
from external_env.rllib.pg.learner import PGCatalog, PGTorchLearner, PGTorchRLModule


class PGConfig(AlgorithmConfig):
    """Settings for ``PG``. The defaults learn CartPole."""

    def __init__(self, algo_class: type | None = None) -> None:
        # Set first: the base class puts it aside for the old API stack.
        self.exploration_config = {"type": "StochasticSampling"}
        super().__init__(algo_class=algo_class or PG)
        self.standardize_returns = True
        self.lr = 1e-3
        self.train_batch_size = 400
        self.batch_mode = "complete_episodes"
        self.rollout_fragment_length = "auto"
        self.num_env_runners = 0

    def training(self, *, standardize_returns: bool | None = None, **kwargs: Any) -> "PGConfig":
        """Takes RLlib's general training settings, and one more.

        Args:
            standardize_returns: Shift and scale each batch's returns to mean 0 and deviation 1.
        """
        super().training(**kwargs)
        if standardize_returns is not None:
            self.standardize_returns = standardize_returns
        return self

    def validate(self) -> None:
        super().validate()
        if self.framework_str not in ("torch", "tf2"):
            raise ConfigurationError(f"PG runs on torch or tf2, not on {self.framework_str!r}.")

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=PGTorchRLModule, catalog_class=PGCatalog)

    def get_default_learner_class(self) -> type:
        return PGTorchLearner


class PG(Algorithm):
    """One gradient step on ``log pi(a|s) * return`` for each fresh batch.

    It has no critic, so it cannot bootstrap: a return stops where its episode or fragment was cut.
    It has no importance weights either, so it takes logged actions for its own.
    """

    @classmethod
    def get_default_config(cls) -> PGConfig:
        return PGConfig()

    @classmethod
    def get_default_policy_class(cls, config: AlgorithmConfig) -> type:
        if config["framework"] == "torch":
            from external_env.rllib.pg.policy import PGTorchPolicy

            return PGTorchPolicy
        from external_env.rllib.pg.tf_policy import PGTF2Policy  # TensorFlow is an extra.

        return PGTF2Policy

    def training_step(self) -> dict[str, Any] | None:
        if not self.config.enable_env_runner_and_connector_v2:
            return self._train_policy()
        update_on_episodes(self, sample_episodes(self))
        return None

    def _train_policy(self) -> dict[str, Any]:
        from ray.rllib.execution.train_ops import train_one_step

        batch = self._sample_batch()
        if not batch:
            return {}
        self._counters[NUM_ENV_STEPS_SAMPLED] += batch.env_steps()
        self._counters[NUM_AGENT_STEPS_SAMPLED] += batch.agent_steps()
        results = train_one_step(self, batch)
        updates = {pid: self.get_policy(pid).num_grad_updates for pid in results}
        self.env_runner_group.sync_weights(
            global_vars={
                "timestep": self._counters[NUM_AGENT_STEPS_SAMPLED],
                "num_grad_updates_per_policy": updates,
            }
        )
        return results

    def _sample_batch(self) -> Any:
        """RLlib's helper drops the other workers' batches once it has enough; this keeps them."""
        group = self.env_runner_group
        batches: list[Any] = []
        while sum(batch.env_steps() for batch in batches) < self.config.total_train_batch_size:
            sampled = group.foreach_env_runner(
                lambda worker: worker.sample(),
                local_env_runner=group.num_remote_workers() == 0,
                timeout_seconds=self.config.sample_timeout_s,
            )
            if not sampled:  # Every worker is down; the next step restores them.
                break
            batches += sampled
        return concat_samples(batches) if batches else None
