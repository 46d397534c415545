"""The line that shows how far a run has come."""

import datetime
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from external_env._output import console
from external_env.rllib.runners.sampling import sampling_of
from external_env.training.record import Run


@contextmanager
def live_progress(algo: Any, run: Run) -> Iterator[Callable[[], None]]:
    """Shows the steps, rate and time left each second. Yields a function that does it now."""
    max_steps = run.settings.max_steps
    started, first_steps, is_over = time.monotonic(), run.history[-1].steps, threading.Event()

    shown = first_steps, run.describe()

    def refresh() -> None:
        nonlocal shown
        steps = run.history[-1].steps
        sampling = sampling_of(algo.env_runner)
        # The next batch may be far from full. A recording is just read ahead.
        if sampling is not None and not run.settings.recording:
            steps += sampling.progress.steps + sampling.state.collector.count_untaken()
        rate = (steps - first_steps) / max(time.monotonic() - started, 1e-3)
        text = run.describe(steps)
        if rate:
            text += f", {rate:,.{0 if rate >= 10 else 1}f} steps/s"
            if max_steps and steps < max_steps:
                text += f", {datetime.timedelta(seconds=round((max_steps - steps) / rate))} left"
        if (state := (steps, run.describe())) != shown:  # An idle server would fill its log.
            shown = state
            show(steps, text)

    def keep_refreshing() -> None:
        while not is_over.wait(1.0):
            refresh()

    with console.progress(max_steps) as show:
        thread = threading.Thread(target=keep_refreshing, name="progress", daemon=True)
        thread.start()
        try:
            yield refresh
        finally:
            is_over.set()
            thread.join()
