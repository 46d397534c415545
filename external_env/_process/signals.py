"""Turns Ctrl-C and its kin into an orderly stop."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none.
_WATCH_S = 0.1


@contextmanager
def interruptible(wake: Callable[[], object]) -> Iterator[threading.Event]:
    """Turns the first SIGINT, SIGTERM or SIGHUP into an event and a call of ``wake``.

    A second of the first two is real. A terminal that closes sends several of the last.
    """
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        for number in before.keys() - {_HANG_UP}:
            signal.signal(number, before[number])
        if not interrupted.is_set():
            interrupted.set()
            # Not from here: the interrupted code may hold a lock that wake needs.
            threading.Thread(target=wake, daemon=True).start()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if _HANG_UP and signal.getsignal(_HANG_UP) is not signal.SIG_IGN:  # As it is under nohup.
        numbers.append(_HANG_UP)
    before = {number: signal.signal(number, handle) for number in numbers if _is_main_thread()}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def broken_off(interrupted: threading.Event, grace_s: float | None) -> Iterator[None]:
    """Leaves the block by force, if it is still going ``grace_s`` after the interruption."""
    number = getattr(signal, "SIGUSR1", None) or getattr(signal, "SIGBREAK", None)
    if grace_s is None or number is None or not _is_main_thread():
        yield
        return
    done, has_fired = threading.Event(), False

    def watch() -> None:
        while not (done.is_set() or interrupted.wait(_WATCH_S)):
            pass
        if not done.wait(grace_s):
            _thread.interrupt_main(number)

    def leave(*_: object) -> None:
        nonlocal has_fired
        if not done.is_set():
            has_fired = True
            raise KeyboardInterrupt  # Ray's waiting calls let no other exception through.

    before, watcher = signal.signal(number, leave), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        try:
            yield
        finally:
            done.set()
    except KeyboardInterrupt:
        if not has_fired:
            raise
    finally:
        watcher.join()
        signal.signal(number, before)


def _is_main_thread() -> bool:
    """No other may handle signals."""
    return threading.current_thread() is threading.main_thread()
