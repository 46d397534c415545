"""Tunes Python's garbage collector."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_garbage_less_often() -> None:
    """Is for a process of ours. At its default pace, the collector takes a third of an import."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # Spares the exit its last passes over all those modules.


@contextmanager
def existing_objects_frozen() -> Iterator[None]:
    """Keeps full collections short, once a runner is built.

    Each would otherwise walk the million objects of Ray and torch, and stop every thread for a
    third of a second. A caller that freezes objects itself is left to it.
    """
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
