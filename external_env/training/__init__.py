"""Training from an experiment's settings, as ``external-env train`` does it."""

import os
from pathlib import Path
from typing import Any

from external_env.training.launch import open_run
from external_env.training.settings import gather

__all__ = ["train"]


def train(
    config: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    record: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a policy, and saves the run. It uses the running Ray, or else starts a private one.

    Args:
        config: An experiment file.
        out: The run's folder. A run that is there already is resumed.
        resume: A run or a checkpoint to go on from.
        record: A folder that gets every step.
        settings: Any key of an experiment file. These outrank the file.

    Returns:
        What ``external-env train --json`` prints.

    Raises:
        ConfigurationError: A setting is unknown or cannot work.
        Exception: Whatever stopped the training, once the run has been saved.

    Example:
        >>> result = train(serving="plant:Plant", lr=3e-4, max_steps=20_000)
        >>> policy = Policy.load(result["checkpoint"])
    """
    file, folder, source = (Path(each) if each else None for each in (config, out, resume))
    named = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    given = gather(file, (), named) | {"record": record and os.fspath(record)}
    with open_run(given, folder, source) as opened:
        result = opened.train()
    if result.error is not None:
        raise result.error
    return result.as_json()
