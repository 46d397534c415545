"""The terminal during a long command: its progress, and its tables."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_SECONDS_BETWEEN_LINES = 2.0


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
        with _lines_now_and_then() as show_line:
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
        with _lines_now_and_then() as show_line:
            yield show_line
        return
    with console.status("") as spinner:
        yield lambda text: spinner.update(Text(text))


@contextmanager
def _lines_now_and_then() -> Iterator[Callable[[str], None]]:
    """The last text is printed in any case, so that a log ends with the final state."""
    last_line, held = -math.inf, ""

    def show(text: str) -> None:
        nonlocal last_line, held
        held = text
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line, held = time.monotonic(), ""
            print(text, file=sys.stderr, flush=True)

    yield show
    if held:
        print(held, file=sys.stderr, flush=True)
