"""How a client's call waits for work that goes on in the background, and for how long."""

import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from external_env.errors import ActionTimeout, EnvClosed, ServerUnreachable

deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
"""When the call in progress must return, on the clock of ``time.monotonic``."""

# Ctrl-C's handler runs on the main thread, but only once that is awake.
_LONGEST_SLEEP_S = 0.25
_JOIN_S = 0.5
_RESPONSIVE_S = 0.25


def timed_out(call: str) -> ActionTimeout:
    return ActionTimeout(
        f"{call}: the server did not answer within timeout_s. Nothing has changed."
    )


class Monitor:
    """Holds the client's one lock, its background threads, and what is known of the server.

    Whatever may block without bound runs on such a thread, so a call can always stop waiting.
    """

    def __init__(self, retry_timeout_s: float) -> None:
        self.retry_timeout_s = retry_timeout_s
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.closed = threading.Event()
        self.failure: str | None = None
        """Why the latest attempt to connect failed, if it did. The server is then away."""
        self._failed_at = self._heard_at = -math.inf
        self._threads: set[threading.Thread] = set()

    @property
    def is_responsive(self) -> bool:
        """Whether the server has answered a moment ago."""
        return time.monotonic() - self._heard_at < _RESPONSIVE_S

    def note_life(self) -> None:
        self._heard_at, self.failure = time.monotonic(), None

    def note_failure(self, failure: str) -> None:
        with self.lock:
            self._failed_at, self.failure = time.monotonic(), failure
            self.changed.notify_all()

    def spawn(self, work: Callable[[], object]) -> None:
        """Needs the lock held."""
        self._threads = set(filter(threading.Thread.is_alive, self._threads))
        thread = threading.Thread(target=work, name="external-env: client", daemon=True)
        thread.start()
        self._threads.add(thread)

    def wait_for(
        self, is_done: Callable[[], object], until: float, *, needs_server: bool = True
    ) -> bool:
        """Needs the lock held. Returns False if the time is up.

        Args:
            needs_server: If not, it also returns False as soon as the server is away.

        Raises:
            ServerUnreachable: It has waited ``retry_timeout_s`` without a sign of life.
        """
        started = time.monotonic()
        while not is_done():
            now = time.monotonic()
            if self.closed.is_set():
                raise EnvClosed("The client was closed.")
            if now >= until or (self.failure is not None and not needs_server):
                return False
            limit = math.inf
            if (failure := self.failure) is not None and self._failed_at >= started:
                limit = max(started, self._heard_at) + self.retry_timeout_s
                if now >= limit:
                    raise ServerUnreachable(
                        f"No server has answered for {self.retry_timeout_s:g} s at {failure}"
                    )
            self.changed.wait(min(until - now, limit - now, _LONGEST_SLEEP_S))
        return True

    def close(self) -> None:
        with self.lock:
            self.closed.set()
            self.changed.notify_all()

    def join(self) -> None:
        """Waits a moment for the threads. One that is still connecting ends by itself later."""
        until = time.monotonic() + _JOIN_S
        for thread in list(self._threads):
            thread.join(max(0.0, until - time.monotonic()))


class BackgroundCall:
    """Calls a function in the background. It must be made with the lock held."""

    def __init__(self, monitor: Monitor, work: Callable[[], object]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        monitor.spawn(lambda: self._run(monitor, work))

    def _run(self, monitor: Monitor, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error
        with monitor.lock:
            self.is_done = True
            monitor.changed.notify_all()
