"""All that an env holds. It lives in one attribute, so that a subclass may use any other name."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from external_env._core.calls import CallValidator
from external_env._core.collector import Collector
from external_env._core.hooks import hook_of_new_envs, with_hook
from external_env._messages import describe
from external_env.errors import RecordingFailed

if TYPE_CHECKING:
    from external_env._inference.actor import ExportedPolicy


class Runner(Protocol):
    """What a server may know of the runner that samples it. Any thread may use it."""

    is_sampled: bool
    """False for a runner that is built only for its spaces."""
    is_evaluation: bool
    group_size: int
    """How many runners sample for the same trainer."""

    @property
    def weights_version(self) -> int: ...

    @property
    def policy_lag(self) -> int:
        """By how many versions the oldest action of the last batch was behind."""

    def publish(self, host: str, port: int) -> None:
        """Tells the group where this runner's server listens."""

    def published(self) -> list[tuple[str, int]]:
        """Returns where the other runners' servers listen."""

    def export_policy(self, *, for_one_row: bool = False) -> "ExportedPolicy":
        """Raises ``CannotExport``. ``for_one_row`` asks for ONNX graphs with a batch size of 1."""


@dataclass
class TrainerStatus:
    """What a training loop tells its servers, for their readiness route and their metrics."""

    learner_problem: str | None = None
    checkpoint_problem: str | None = None
    checkpoint_time: float | None = None
    """When the latest checkpoint was written, in Unix time."""
    steps_trained: int = 0
    steps_dropped: int = 0
    """The steps that were sampled for an update that failed."""


class Server(Protocol):
    """What a runner must tell and ask an env whose calls come over the network."""

    def meet_runner(self, runner: Runner) -> None:
        """Hears of the runner that has built the env, long before that samples it."""

    def listen(self) -> int: ...

    def report(self, status: TrainerStatus) -> None: ...

    def disconnect(self) -> None:
        """Stops listening and cuts every connection, so that clients wait for a restart."""

    def sample_timeout_s(self) -> float:
        """Returns how long a remote runner may keep the trainer waiting for this env's steps."""


class EnvState:
    """The env's calls, its collector, and the thread on which its ``run()`` goes."""

    def __init__(self, calls: CallValidator, collector: Collector, max_policy_lag: int) -> None:
        self.hook = hook_of_new_envs.get()
        self.calls = with_hook(calls, self.hook)
        self.collector, self.spaces = collector, calls.spaces
        self.max_policy_lag = max_policy_lag
        self.server: Server | None = None
        self._thread: threading.Thread | None = None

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
            thread.start()
            self._thread = thread

    def close(self, timeout_s: float) -> bool:
        """Wakes every waiting call. Returns False if ``run()`` is still going after the timeout."""
        self.collector.close("the env was closed")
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
