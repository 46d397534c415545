"""The terminal during a long command: progress, quiet libraries, and Ctrl-C."""

import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 2.0


def quiet_libraries() -> None:
    """Hides RLlib's deprecation notices. Errors show, and so do our warnings and the user's."""
    import ray.rllib  # noqa: F401  (It sets its own log levels when first imported.)

    for name in "ray", "ray.rllib":
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(ray|torch|gymnasium)(\.|$)")
    warnings.filterwarnings("ignore", category=DeprecationWarning)


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields ``show(done, text)``: a live bar on a terminal, a line now and then in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        last_line = -_SECONDS_BETWEEN_LINES

        def show_line(done: int, text: str) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                print(text, file=sys.stderr, flush=True)

        yield show_line
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("waiting for the first batch", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text)


@contextmanager
def interruptible(wake: Callable[[], object]) -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event and a call of ``wake``; a second is real."""
    interrupted = threading.Event()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        interrupted.set()
        # Not from here: the interrupted code may hold a lock that wake needs.
        threading.Thread(target=wake, daemon=True).start()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        restore()
