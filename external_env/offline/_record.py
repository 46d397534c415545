"""Recording a system that no trainer is watching."""

from typing import NoReturn

from external_env._core.policy import FunctionPolicy
from external_env.env import ExternalEnv, close_for_runner, drive
from external_env.errors import ConfigurationError


def record_only(env: ExternalEnv) -> None:
    """Stands in for a trainer, for an env with ``record_to`` that logs all its actions.

    It starts ``run()``, and blocks until that returns or the env is closed. It needs no Ray.

    Raises:
        ServingFailed: ``run()`` raised.
    """
    try:
        drive(env, FunctionPolicy(_refuse))
    finally:
        close_for_runner(env)


def _refuse(_: object) -> NoReturn:
    raise ConfigurationError("record_only() has no policy. Choose, and call log_action().")
