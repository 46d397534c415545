"""Goes on serving between two calls of ``sample()``, for an env with a ``max_policy_lag``."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from external_env.core.batching import Quota
from external_env.core.broker import Broker
from external_env.core.sampler import Sampler
from external_env.errors import ServingFailed, ServingFinished


class RunAhead:
    """Only the runner's own thread may use it, and must pause it to touch the policy or metrics."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._work: tuple[Sampler, Quota] | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._pauses = 0

    def plan(self, sampler: Sampler, batch: Quota) -> None:
        """Says what to gather once the pause is over. Raises what the last gathering has."""
        if lag := self._broker.max_policy_lag:
            self._work = sampler, Quota(batch.amount * lag, batch.unit)
        error, self._error = self._error, None
        if error is not None:
            raise error

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._thread is not None:
            self._broker.nudge()
            self._thread.join()
            self._thread = None
            self._broker.nudge(False)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._work and not (self._pauses or self._error or self._broker.is_closed):
                self._thread = threading.Thread(
                    target=self._gather, args=self._work, name="external-env: ahead", daemon=True
                )
                self._thread.start()

    def _gather(self, sampler: Sampler, quota: Quota) -> None:
        try:
            sampler.gather(quota)
        except (ServingFinished, ServingFailed):
            pass  # sample() will be told the same.
        except Exception as error:
            self._error = error
