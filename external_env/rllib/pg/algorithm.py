"""PG's settings and its training step."""

from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.errors import ConfigurationError
from external_env.rllib.algorithms.configs import ActorCriticConfig
from external_env.rllib.algorithms.on_policy import NeedsOwnActions, train_policies
from external_env.rllib.algorithms.training_step import sample_episodes, sync_weights, update
from external_env.rllib.pg.learner import CRITIC_WEIGHT, PGCatalog, PGTorchLearner, PGTorchRLModule


class PGConfig(ActorCriticConfig):
    """Settings for ``PG``. The defaults learn CartPole.

    Besides RLlib's general settings, ``training(...)`` takes ``lambda_``, ``vf_loss_coeff``,
    ``adam_beta1``, ``normalize``, ``scale_rewards`` and ``max_logged_steps``, as for PPO.
    On the old API stack it also takes ``lr_schedule``.
    """

    own_settings = (*ActorCriticConfig.own_settings, "lr_schedule")

    def __init__(self, algo_class: type | None = None) -> None:
        # Set first: the base class puts it aside for the old API stack.
        self.exploration_config = {"type": "StochasticSampling"}
        super().__init__(algo_class or PG)
        self.standardize_returns = True
        self.vf_loss_coeff = CRITIC_WEIGHT
        self.model["vf_share_layers"] = False
        self.lr, self.lr_schedule = 1e-3, None
        self.train_batch_size = 400
        self.batch_mode = "complete_episodes"
        self.rollout_fragment_length = "auto"
        self.num_env_runners = 0

    def training(self, *, standardize_returns: bool | None = None, **kwargs: Any) -> Any:
        """Takes RLlib's general training settings, and these.

        Args:
            standardize_returns: Give each batch's advantages a mean of 0 and a deviation of 1.
        """
        if standardize_returns is not None:
            self.standardize_returns = standardize_returns
        return super().training(**kwargs)

    def validate(self) -> None:
        super().validate()
        if self.lr_schedule and self.enable_rl_module_and_learner:
            raise ConfigurationError("On the new API stack, pass the schedule as lr.")
        if self.framework_str not in ("torch", "tf2"):
            raise ConfigurationError(f"PG runs on torch or tf2, not on {self.framework_str!r}.")

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        # With one update a batch, growing a policy head from almost 0 would take many batches.
        return super()._model_config_auto_includes | {"keeps_first_weights": True}

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=PGTorchRLModule, catalog_class=PGCatalog)

    def get_default_learner_class(self) -> type:
        return PGTorchLearner


class PG(NeedsOwnActions):
    """One gradient step on ``log pi(a|s) * advantage`` for each fresh batch.

    Its critic is the baseline, and completes a return where an episode or a fragment was cut.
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
            return train_policies(self)
        if episodes := sample_episodes(self, self.config.total_train_batch_size):
            update(self, episodes=episodes)
            sync_weights(self)
        return None
