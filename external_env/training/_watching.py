"""What can be seen of a run as it goes: its progress and its evaluations."""

import datetime
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from external_env import offline
from external_env._messages import describe
from external_env._output import console
from external_env.rllib.runners.sampling import sampling_of
from external_env.training._events import Events
from external_env.training.envs import env_to_evaluate
from external_env.training.folder import Run, RunFolder
from external_env.training.settings import Job

# Evaluation's scenarios have seeds far from those of training and of `external-env evaluate`.
_FIRST_EVALUATION_SEED = 2**30

_log = logging.getLogger(__name__)


@contextmanager
def live_progress(algo: Any, run: Run, max_steps: int | None) -> Iterator[Callable[[], None]]:
    """Shows the steps, the rate and the time left each second.

    Yields a function that does it now.
    """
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
        text = f"{steps:,} steps, {run.describe().partition(' steps, ')[2]}"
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


def evaluate_and_keep_best(
    algo: Any, run: Run, folder: RunFolder, job: Job, events: Events
) -> None:
    """Plays the same scenarios each time, in another process, so that training is not disturbed."""
    settings, steps = run.settings, run.history[-1].steps
    # A gymnasium env is played directly, since its adapter may choose actions of its own.
    is_direct = settings.env is not None and not (run.spaces or {}).get("agents")
    env, env_config = env_to_evaluate(
        None if is_direct else settings.serving, settings.env, settings.env_config
    )
    seeds = range(_FIRST_EVALUATION_SEED, _FIRST_EVALUATION_SEED + job.eval_episodes)
    try:
        with folder.draft(run, algo.save) as draft:
            mean = offline.evaluate(
                draft, env, seeds, workers=1, env_config=env_config
            ).mean_return.mean
            if all(mean >= earlier for _, earlier in run.evaluations) or not folder.best.exists():
                folder.keep_as_best(draft)
    except Exception as error:
        _log.error("The evaluation at %s steps failed: %s", f"{steps:,}", describe(error))
        return
    run.evaluations.append((steps, mean))
    events.add(steps, {"evaluation/mean_return": mean})
