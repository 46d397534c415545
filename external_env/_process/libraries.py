"""Settings of other libraries that suit a command, and that a caller's process must get back."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOGGERS = [logging.getLogger(name) for name in ("ray", "ray.rllib")]


def quiet_libraries() -> None:
    """Hides RLlib's deprecation notices. Errors show, and so do our warnings and the user's."""
    import ray.rllib  # noqa: F401  (It sets its own log levels when first imported.)

    for logger in _LOGGERS:
        logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(ray|torch|gymnasium)(\.|$)")
    warnings.filterwarnings("ignore", category=DeprecationWarning)


@contextmanager
def tuned_libraries() -> Iterator[None]:
    """Quiets them, and gives torch one thread, since more slow the recipes' small networks down."""
    with warnings.catch_warnings(), ExitStack() as restore:
        import ray.rllib  # noqa: F401
        import torch

        for logger in _LOGGERS:
            restore.callback(logger.setLevel, logger.level)
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        quiet_libraries()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)
        yield
