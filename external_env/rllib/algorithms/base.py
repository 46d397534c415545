"""What all our algorithms share."""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import (
    COMPONENT_ENV_TO_MODULE_CONNECTOR,
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_MODULE_TO_ENV_CONNECTOR,
    COMPONENT_RL_MODULE,
)
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    WEIGHTS_SEQ_NO,
)

from external_env.errors import ConfigurationError
from external_env.rllib import internals
from external_env.rllib.runners.group import reported_failure

_CONNECTORS = [COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR]


class ServedAlgorithm(Algorithm):
    def setup(self, config: Any) -> None:
        """Nobody can stop an algorithm that failed to build, and its servers would listen on."""
        try:
            super().setup(config)
        except BaseException as error:
            for group in self._runner_groups():
                group.stop()
            # RLlib goes on without a runner that failed, and then finds no spaces.
            if isinstance(error, IndexError) and (cause := reported_failure(self.logdir)):
                raise ConfigurationError(f"A remote runner could not be built. {cause}") from None
            raise

    def restore_from_path(self, *args: Any, **kwargs: Any) -> None:
        super().restore_from_path(*args, **kwargs)
        self._restore_runners()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if COMPONENT_LEARNER_GROUP in state:
            self._restore_runners()

    def set_weights(self, weights: dict[str, Any]) -> None:
        """On the new API stack, RLlib's own also calls a deprecated method, which raises."""
        if self.config.enable_rl_module_and_learner:
            self.set_state(
                {COMPONENT_LEARNER_GROUP: {COMPONENT_LEARNER: {COMPONENT_RL_MODULE: weights}}}
            )
        else:
            super().set_weights(weights)

    def _restore_runners(self) -> None:
        """Returns once every runner has the restored weights, connectors and count of steps.

        RLlib drops its sync if another is under way, as the first one is after a build, and a
        runner ignores weights that are older than its own.
        """
        learner = self.learner_group.get_state(
            components=f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}", inference_only=True
        )[COMPONENT_LEARNER]
        state = {name: learner[name] for name in (COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO)}
        if self.env_runner is not None:
            local = self.env_runner.get_state(components=_CONNECTORS)
            state |= {name: local[name] for name in _CONNECTORS}
        steps = self.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0)
        state[NUM_ENV_STEPS_SAMPLED_LIFETIME] = int(steps)

        def restore(runner: Any) -> None:
            internals.set_weights_version(runner, 0)
            runner.set_state(state)

        for group in self._runner_groups():
            group.foreach_env_runner(restore)

    def _runner_groups(self) -> list[Any]:
        groups = (
            getattr(self, name, None) for name in ("env_runner_group", "eval_env_runner_group")
        )
        return [group for group in groups if group is not None]
