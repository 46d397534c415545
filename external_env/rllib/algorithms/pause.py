"""Keeps the learner thread of APPO and IMPALA away from weights that are being restored."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_ATTRIBUTE = "external_env_pause"


class Pause:
    """While it lasts, the thread's batches wait, so restored weights stay as they are."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_on = False

    def attach(self, thread: threading.Thread) -> None:
        """Makes this the pause that ``thread_unpaused`` obeys on that thread."""
        setattr(thread, _ATTRIBUTE, self)

    def begin(self) -> None:
        """Returns once the update that is under way has ended."""
        self._is_on = True  # Before the lock, which a busy thread would take again at once.
        with self._changed:
            pass

    def end(self) -> None:
        if self._is_on:
            with self._changed:
                self._is_on = False
                self._changed.notify_all()

    @contextmanager
    def unpaused(self) -> Iterator[None]:
        """Waits for the end of a pause, and lets none begin until the block is left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_on)
            yield


def thread_unpaused() -> AbstractContextManager[None]:
    pause: Pause | None = getattr(threading.current_thread(), _ATTRIBUTE, None)
    return nullcontext() if pause is None else pause.unpaused()
