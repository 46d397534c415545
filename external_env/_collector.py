"""For processes that are ours: the command, and the gate's workers."""

import atexit
import gc


def collect_garbage_less_often() -> None:
    """At its default pace, the collector takes a third of the time that importing RLlib does."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # Spares the exit its last passes over all those modules.
