"""Recording a system that no trainer is watching."""

from collections.abc import Sequence
from contextlib import suppress

from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.policy import Policy
from external_env._core.records import Observations, PolicyOutput
from external_env._core.sampler import Sampler
from external_env.env import ExternalEnv, close_for_runner, start_loop, state_of
from external_env.errors import ConfigurationError, PolicyFailed, ServingFinished


class _NoPolicy(Policy):
    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        raise ConfigurationError("record_only() has no policy. Choose, and call log_action().")


def record_only(env: ExternalEnv) -> None:
    """Stands in for a trainer, for an env with ``record_to`` that logs all its actions.

    Starts ``run()``, and blocks until that returns or the env is closed. Needs no Ray.

    Raises:
        ServingFailed: ``run()`` raised.
    """
    sampler = Sampler(state_of(env).collector, _NoPolicy(), BatchRules(keeps=()))
    try:
        start_loop(env)
        with suppress(ServingFinished):
            while True:
                with suppress(PolicyFailed):  # Its caller has the error too.
                    sampler.gather(BatchSize(1, Unit.STEPS))
    finally:
        close_for_runner(env)
