"""The settings that our algorithms add to RLlib's."""

from numbers import Real
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from external_env.errors import ConfigurationError
from external_env.rllib.algorithms.adam import USUAL_MOMENTUM

# RLlib gives this value to a setting that it works out by itself.
_NOT_SET = -1


def require_share(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise ConfigurationError(f"{name} is {value!r}, but it must be at least 0 and below 1.")


class ScalingConfig(AlgorithmConfig):
    """Adds ``normalize`` and ``scale_rewards`` to ``training(...)``.

    Both are off here, because a checkpoint that predates them gets these values.
    """

    own_settings: tuple[str, ...] = ("normalize", "scale_rewards")

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.normalize = self.scale_rewards = False

    def training(self, **settings: Any) -> Any:
        schedule = self.get("lr_schedule")
        if "lr" in settings and schedule and schedule[0][1] == self.lr:
            settings.setdefault("lr_schedule", None)  # A recipe's, which would outrank the rate.
        for name in settings.keys() & self.own_settings:
            setattr(self, name, settings.pop(name))
        return super().training(**settings)

    def validate(self) -> None:
        if self.normalize and self.framework_str != "torch":
            self.observation_filter = "MeanStdFilter"  # Our own scales are layers in torch.
        super().validate()

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | {
            "normalize": self.normalize,
            "scale_rewards": self.scale_rewards,
            # RLlib's learner reads this one without its default.
            "max_seq_len": DefaultModelConfig.max_seq_len,
        }


class ActorCriticConfig(ScalingConfig):
    """What PG, PPO, APPO and IMPALA share."""

    simple_optimizer: Any
    own_settings: tuple[str, ...] = (
        *ScalingConfig.own_settings,
        *("lambda_", "vf_loss_coeff", "adam_beta1", "max_logged_steps", "rule_is_part_of_env"),
    )

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.lambda_, self.adam_beta1 = 1.0, USUAL_MOMENTUM
        self.max_logged_steps: int | None = 10_000
        self.rule_is_part_of_env = False

    def validate(self) -> None:
        require_share("adam_beta1", self.adam_beta1)
        # The old stack's optimizer for several GPUs leaves out the rows after the last whole batch.
        if self.simple_optimizer == _NOT_SET and self.num_gpus <= 1:
            self.simple_optimizer = True
        super().validate()


class VTraceConfig(ActorCriticConfig):
    """What APPO and IMPALA share."""

    takes_empty_samples = True

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.normalize = self.scale_rewards = True

    def validate(self) -> None:
        super().validate()
        is_new = self.enable_rl_module_and_learner
        if is_new and self.num_epochs > 1 and self.shuffle_batch_per_epoch:
            raise ConfigurationError(
                "V-trace needs the steps in their order. Set shuffle_batch_per_epoch to False."
            )
