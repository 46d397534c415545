"""The terminal during a long command: progress, quiet libraries, and Ctrl-C."""

import _thread
import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_SECONDS_BETWEEN_LINES = 2.0


def quiet_libraries() -> None:
    """Hides RLlib's deprecation notices. Errors show, and so do our warnings and the user's."""
    import ray.rllib  # noqa: F401  (It sets its own log levels when first imported.)

    for name in "ray", "ray.rllib":
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(ray|torch|gymnasium)(\.|$)")
    warnings.filterwarnings("ignore", category=DeprecationWarning)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=None, padding=(0, 3, 0, 0))
    for row in rows:
        table.add_row(*(Text(cell, overflow="fold") for cell in row))
    Console().print(table)


def print_json(document: Any) -> None:
    """Infinity and NaN become ``null``."""
    print(msgspec.json.encode(document).decode())


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yields ``show(done, text)``: a live bar on a terminal, a line now and then in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        show_line = _line_now_and_then()
        yield lambda done, text: show_line(text)
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("waiting for the first batch", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text)


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """``progress`` for work of unknown length."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _line_now_and_then()
        return
    with console.status("") as spinner:
        yield lambda text: spinner.update(Text(text))


def _line_now_and_then() -> Callable[[str], None]:
    last_line = -_SECONDS_BETWEEN_LINES

    def show(text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    return show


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

    is_main = threading.current_thread() is threading.main_thread()  # No other may handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield interrupted
    finally:
        restore()


class _BrokenOff(BaseException):
    pass


@contextmanager
def broken_off(interrupted: threading.Event, grace_s: float | None) -> Iterator[None]:
    """Leaves the block by force, if it is still going ``grace_s`` after the interruption."""
    # Windows has no SIGUSR1.
    number = getattr(signal, "SIGUSR1", None) or getattr(signal, "SIGBREAK", None)
    if (
        grace_s is None
        or number is None
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    done = threading.Event()

    def watch() -> None:
        interrupted.wait()
        if not done.wait(grace_s):
            _thread.interrupt_main(number)

    def leave(*_: object) -> None:
        if not done.is_set():
            raise _BrokenOff

    signal.signal(number, leave)
    threading.Thread(target=watch, daemon=True).start()
    with suppress(_BrokenOff):
        try:
            yield
        finally:
            done.set()
