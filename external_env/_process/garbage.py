"""Tunes Python's garbage collector in the processes that are ours: commands and workers."""

import atexit
import gc


def collect_garbage_less_often() -> None:
    """At its default pace, the collector takes a third of the time that importing RLlib does."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # Spares the exit its last passes over all those modules.


def freeze_what_exists() -> None:
    """Keeps full collections short, once a runner is built.

    Each would otherwise walk the million objects of Ray and torch, and stop every thread for a
    third of a second.
    """
    gc.freeze()
