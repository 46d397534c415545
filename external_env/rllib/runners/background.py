"""Goes on serving between two calls of ``sample()``, for an env with a ``max_policy_lag``."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from external_env._core.batching import BatchSize
from external_env._core.collector import Collector
from external_env._core.sampler import Sampler
from external_env.errors import ServingFailed, ServingFinished


class BackgroundSampling:
    """Only the runner's own thread may use it, and must pause it to touch the policy or metrics."""

    def __init__(self, collector: Collector, max_policy_lag: int) -> None:
        self._collector, self._max_policy_lag = collector, max_policy_lag
        self._work: tuple[Sampler, BatchSize] | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._pauses = 0

    def plan(self, sampler: Sampler, batch: BatchSize) -> None:
        """Says what to gather once the pause is over. Raises the last gathering's error."""
        if lag := self._max_policy_lag:
            self._work = sampler, BatchSize(batch.amount * lag, batch.unit)
        error, self._error = self._error, None
        if error is not None:
            raise error

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._thread is not None:
            self._collector.interrupt()
            self._thread.join()
            self._thread = None
            self._collector.interrupt(False)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._work and not (self._pauses or self._error or self._collector.is_closed):
                self._thread = threading.Thread(
                    target=self._gather,
                    args=self._work,
                    name="external-env: background sampling",
                    daemon=True,
                )
                self._thread.start()

    def _gather(self, sampler: Sampler, size: BatchSize) -> None:
        try:
            sampler.gather(size)
        except (ServingFinished, ServingFailed):
            pass  # sample() will raise the same.
        except Exception as error:
            self._error = error
