"""Recording a system that no trainer is watching."""

from collections.abc import Sequence
from contextlib import suppress

from external_env.core.batching import Quota, Unit
from external_env.core.records import Choice, Episode, Event, Exit, Turn
from external_env.core.sampler import Sampler
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError, PolicyFailed, ServingFinished


class _NoPolicy:
    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        if turns[0].logged is None:
            raise ConfigurationError("record_only() has no policy. Choose, and call log_action().")
        return [turn.logged for turn in turns if turn.logged]

    def keeps(self, episode: Episode) -> bool:
        return False

    def conclude(self, exit_: Exit) -> None: ...
    def confirm(self, events: Sequence[Event]) -> None: ...
    def retract(self, event: Turn | Exit) -> None: ...


def record_only(env: ExternalEnv) -> None:
    """Stands in for a trainer, for an env with ``record_to`` that logs all its actions.

    Starts ``run()``, and blocks until that returns or the env is closed. Needs no Ray.

    Raises:
        ServingFailed: ``run()`` raised.
    """
    sampler = Sampler(env._attach_sampler(), _NoPolicy())
    try:
        with suppress(ServingFinished):
            while True:
                with suppress(PolicyFailed):  # Its caller has been told.
                    sampler.sample(Quota(1, Unit.STEPS))
    finally:
        env._close_for_runner()
