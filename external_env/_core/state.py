"""All that an env holds. It lives in one attribute, so that a subclass may use any other name."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from external_env._core.calls import CallValidator
from external_env._core.collector import Collector
from external_env._core.hooks import hook_of_new_envs, with_hook
from external_env._messages import describe
from external_env.errors import RecordingFailed


class Server(Protocol):
    """What an env whose calls come over the network has besides."""

    def listen(self) -> int: ...

    def disconnect(self) -> None:
        """Stops listening and cuts every connection, so that clients wait for a restart."""


class EnvState:
    """The env's calls, its collector, and the thread on which its ``run()`` goes."""

    def __init__(self, calls: CallValidator, collector: Collector, max_policy_lag: int) -> None:
        self.hook = hook_of_new_envs.get()
        self.calls = with_hook(calls, self.hook)
        self.collector, self.spaces = collector, calls.spaces
        self.max_policy_lag = max_policy_lag
        self.server: Server | None = None
        self._thread: threading.Thread | None = None
        self._starting = threading.RLock()  # The loop may get far before Thread.start() returns.

    def start(self, run: Callable[[], object] | None, name: str) -> None:
        """Starts ``run`` on a thread of its own, and the server if there is one."""
        if self.collector.is_closed:
            return
        if self.server is not None:
            self.server.listen()
        if run is not None:
            thread = threading.Thread(
                target=self._run, args=(run,), name=f"external-env: {name}", daemon=True
            )
            with self._starting:
                thread.start()
                self._thread = thread

    def close(self, timeout_s: float) -> bool:
        """Wakes every waiting call. Returns False if ``run()`` is still going after the timeout."""
        self.collector.close("the env was closed")
        with self._starting:
            thread = None if self._thread is threading.current_thread() else self._thread
        if thread is not None:
            thread.join(timeout_s)
        self.collector.close_recorder()
        return thread is None or not thread.is_alive()

    def shut_down(self) -> None:
        """Closes the env at once. A server's clients are cut off first, to wait for a restart."""
        if self.server is not None:
            self.server.disconnect()
        with suppress(RecordingFailed):  # The collector's ``recording`` says what went wrong.
            self.close(timeout_s=0)

    def _run(self, run: Callable[[], object]) -> None:
        try:
            run()
        except BaseException as error:  # SystemExit too: no other thread would hear of it.
            self.collector.close(f"run() raised {describe(error)}", error)
        else:
            self.collector.close("run() has returned")
