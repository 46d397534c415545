"""Puts our estimators into RLlib's offline evaluation."""

import os
from typing import Any

from external_env.errors import ConfigurationError
from external_env.offline._estimate import open_for_estimates


def add_estimates(
    config: Any, path: str | os.PathLike[str], *, interval: int = 1, explore: bool = False
) -> Any:
    """Has training estimate its policy's value from a recording, with the config's ``gamma``.

    Every ``interval`` iterations, ``result["evaluation"]["offline_eval_runners"]`` holds ``loss``,
    and each importance-sampling estimator with the fields of an ``Estimate``. They judge the
    policy's best actions, unless ``explore`` is set. Returns the config.
    """
    if not (hasattr(config, "offline_eval_runner_class") and config.enable_rl_module_and_learner):
        raise ConfigurationError("Offline evaluation needs the new API stack, and a newer Ray.")
    from external_env.offline._runner import EstimateRunner, Unread

    recording, steps, unknown = open_for_estimates(path, 1.0)
    if unknown:
        raise ConfigurationError(
            f"{unknown} of the {steps} steps in {path} have no behaviour probability, which the "
            "estimates during training need. Call estimate_value() on a checkpoint instead."
        )
    overrides = dict(config.evaluation_config or {})
    overrides |= {"input_": [str(file) for file in recording.files], "prelearner_class": Unread}
    overrides["explore"] = explore
    return config.evaluation(
        evaluation_config=overrides,
        offline_evaluation_interval=interval,
        offline_eval_runner_class=EstimateRunner,
    )
