"""Runs a request on the event loop for as far as it gets without waiting.

An asyncio task would cost each request two more turns of the loop, which take longer than the
request itself. So a request is a generator, which yields only when it must wait.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")

Resume = Callable[[], object]
Task = Generator[Callable[[Resume], object], None, _Result]
"""Each thing that it yields takes a function, and calls that on the loop when the wait is over."""


def run(task: Task[_Result], on_result: Callable[[_Result], object]) -> None:
    try:
        wait = next(task)
    except StopIteration as end:
        on_result(end.value)
    else:
        wait(lambda: run(task, on_result))


async def result_of(task: Task[_Result]) -> _Result:
    """The task goes on to its end even if this is cancelled."""
    future: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
    run(task, future.set_result)
    return await asyncio.shield(future)


def sleep(seconds: float) -> Task[None]:
    yield lambda resume: asyncio.get_running_loop().call_later(seconds, resume)


class Wakeups:
    """Resumes tasks on behalf of any thread, with one wake-up of the loop for a whole batch."""

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._due: deque[Resume] = deque()
        self._is_waking = False
        self.is_about_to_run = False
        """Set by the loop's own thread while it is sure to call ``run_due`` next."""

    def add(self, resume: Resume) -> None:
        self._due.append(resume)
        if not (
            self._is_waking or (self.is_about_to_run and threading.get_ident() == self._thread)
        ):
            self._is_waking = True
            with suppress(RuntimeError):  # The server has disconnected, so nobody is waiting.
                self._loop.call_soon_threadsafe(self.run_due)

    def run_due(self) -> None:
        self._is_waking = False  # First, so that a task which comes meanwhile is not missed.
        while self._due:
            self._due.popleft()()
