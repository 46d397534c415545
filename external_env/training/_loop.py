"""The part of training that needs Ray."""

import dataclasses
import functools
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm

from external_env._core.state import TrainerStatus
from external_env._messages import describe
from external_env._output import console
from external_env._process.garbage import freeze_what_exists
from external_env._ray.private import daemons_in_own_session
from external_env._spaces import json_format
from external_env.errors import (
    ConfigurationError,
    PolicyFailed,
    RecordingFailed,
    ServingFailed,
    ServingFinished,
)
from external_env.rllib import private_ray
from external_env.rllib.algorithms.iterations import (
    Goal,
    iterations,
    keep_details,
    report,
    server_addresses,
    shut_down_all,
    stop_serving,
)
from external_env.rllib.algorithms.last_good import LastGood
from external_env.rllib.algorithms.on_policy import NeedsOwnActions
from external_env.rllib.checkpoints.warm_start import WarmStart
from external_env.rllib.runners.sampling import Progress
from external_env.training import _curve
from external_env.training._events import Events
from external_env.training._watching import evaluate_and_keep_best, live_progress
from external_env.training.config import config_for
from external_env.training.config import resolved as resolved_settings
from external_env.training.envs import spaces_of
from external_env.training.folder import Row, Run, RunFolder
from external_env.training.launch import own_settings
from external_env.training.settings import Job, Settings, write

# How long remote runners get to finish the iteration after Ctrl-C.
_GRACE_S = 5.0
# How long a server waits after an iteration that failed before it had sampled anything.
_PAUSE_S = 0.1

_log = logging.getLogger(__name__)


class _NotFinite(FloatingPointError):
    """An update has left NaN or infinity in the weights."""


@dataclass(frozen=True)
class Outcome:
    reached: bool | None
    """``None`` if no stop return was set."""
    stopped_by: str
    untrained_steps: int
    error: BaseException | None
    """Why ``stopped_by`` is ``"error"``."""
    is_saved: bool

    @property
    def exit_status(self) -> int:
        return {"interrupt": 130, "error": 3}.get(self.stopped_by, int(self.reached is False))


def train_and_save(run: Run, source: RunFolder | None, folder: RunFolder, job: Job) -> Outcome:
    """Adds to ``run``, and saves it in ``folder`` however the training ends."""
    console.quiet_libraries()
    use_one_thread()
    stop_return = job.stop_return
    goal = Goal(job.max_steps or sys.maxsize, stop_return)
    config: Any
    config, warm_start = (None, None) if source else _prepare(run, job)
    resolved = own_settings(source) if source else resolved_settings(config, run.settings)
    with ExitStack() as stack:
        try:
            # Actors mostly wait for one another, so they may outnumber the cores.
            actors = run.settings.runners + run.settings.aggregators + bool(job.eval_every)
            cpus = max(os.cpu_count() or 1, actors + 1)
            with daemons_in_own_session():
                stack.enter_context(private_ray(job.ray_address, num_cpus=cpus))
        except ConnectionError as error:  # Ray's AuthenticationError is one too.
            raise ConfigurationError(f"Cannot use the Ray cluster: {error}") from error
        with _explained(run.settings):
            # A resumed run has its own config, since a later release's recipe may not fit it.
            algo = Algorithm.from_checkpoint(str(source.source)) if source else config.build_algo()
            stack.callback(_stop, algo)
            if warm_start is not None:
                warm_start.apply(algo)
        keep_details(algo)
        freeze_what_exists()
        folder.start(run)
        _write_description(run, folder, job, resolved)
        events = stack.enter_context(closing(Events(folder.path / "tensorboard")))
        interrupted = stack.enter_context(
            console.interruptible(functools.partial(stop_serving, algo))
        )
        print(f"{'Resuming' if source else 'Training'} {run.settings.describe()}", file=sys.stderr)
        loop = _TrainLoop(algo, run, folder, job, events)
        if source is not None and source.source != folder.checkpoint:
            loop.save()  # A restart must not go back to what was rolled back.
        if job.server is not None:
            announce(server_addresses(algo), folder.path)
        stopped_by = loop.train(goal, interrupted)
        is_saved = loop.save()
        waiting, problems = shut_down_all(algo)
        try:
            _curve.draw(run, stop_return, folder.curve)
        except (ConfigurationError, OSError) as error:
            _log.error("%s", error)
        for problem in problems:
            _log.error("%s", problem)
    failure = loop.error or next(map(RecordingFailed, problems), None)
    if not is_saved:
        failure = failure or OSError(f"Cannot save a checkpoint: {loop.status.checkpoint_problem}")
    return Outcome(
        None if stop_return is None else goal.reached(loop.progress),
        stopped_by if is_saved and not problems else "error",
        loop.status.steps_dropped + (0 if run.settings.recording else waiting),
        failure,
        is_saved,
    )


def _explain(error: Exception) -> None:
    if isinstance(error, _NotFinite):
        _log.error("%s The run stops, and is saved with the weights before it.", error)
    elif isinstance(error, ConfigurationError):
        _log.error("%s", error)
    else:
        is_wrapped = isinstance(error, ServingFailed | PolicyFailed)
        traceback.print_exception((is_wrapped and error.__cause__) or error)


def _stop(algo: Any) -> None:
    with suppress(RecordingFailed):  # It has been reported.
        algo.stop()


def use_one_thread() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # The recipes' networks are small; more threads slow them down.


def _prepare(run: Run, job: Job) -> tuple[Any, WarmStart | None]:
    """Returns a new run's config. It starts no Ray, so that a mistake is refused quickly."""
    with _explained(run.settings):
        spaces = spaces_of(run.settings)
        with suppress(ConfigurationError):  # JSON cannot hold a Dict whose keys are not strings.
            run.spaces = json_format.to_json(spaces)
        path = run.settings.init_from
        warm_start = None if path is None else WarmStart(path, spaces)
        settings = warm_start.adopt(run.settings) if warm_start else run.settings
        run.settings = dataclasses.replace(
            run.settings,
            normalize=settings.normalize is not False,
            scale_rewards=settings.scale_rewards is not False,
        )
        return config_for(settings, spaces, job.max_steps), warm_start


@contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(
            f"Cannot set up {settings.describe()}: {describe(error)}"
        ) from error


def _write_description(run: Run, folder: RunFolder, job: Job, resolved: dict[str, Any]) -> None:
    try:
        write(folder.experiment, run.settings, job, resolved)
        if run.spaces is not None:
            (folder.path / "spaces.json").write_text(json.dumps(run.spaces, indent=1), "utf-8")
    except OSError as error:
        _log.error("Cannot write the run's settings to %s: %s", folder.path, error)


def announce(addresses: list[str], folder: Path | None) -> None:
    print(f"Listening on {', '.join(addresses)}", file=sys.stderr, flush=True)
    if folder is not None:
        try:
            (folder / "address").write_text(f"{addresses[0]}\n")
        except OSError as error:
            _log.error("Cannot write the address to %s: %s", folder, error)


class _TrainLoop:
    """Keeps the run's record in step with the algorithm, and undoes an update that fails.

    After such an update a server goes on with the next batch, and any other run stops.
    """

    def __init__(self, algo: Any, run: Run, folder: RunFolder, job: Job, events: Events) -> None:
        self._events = events
        self._algo, self._run, self._folder, self._job = algo, run, folder, job
        last = run.history[-1]
        self.progress = Progress(last.steps, last.episodes)
        self.progress.recent_returns.extend(run.recent_returns)
        self._saved = time.monotonic()
        self._started = self._saved - last.seconds
        self._last_good = LastGood(algo)
        self._accounted_steps = last.steps
        self.error: Exception | None = None
        self._is_saved = False
        """Whether the latest checkpoint has the present weights."""
        self.status = TrainerStatus(steps_trained=last.steps)
        if folder.has_checkpoint():
            self.status.checkpoint_time = folder.source.stat().st_mtime
        self._report()

    def train(self, goal: Goal, interrupted: threading.Event) -> str:
        """Returns what stopped it."""
        try:
            stopped_by = self._train(goal, interrupted)
        except Exception as error:
            self.error, stopped_by = error, "error"
            _explain(error)
        self._account(is_trained=False)
        if not self._last_good.update():
            self._last_good.restore()
        self._record()
        return "interrupt" if interrupted.is_set() else stopped_by

    def save(self) -> bool:
        """Returns whether it worked. If not, the operator is told, and the run may go on."""
        self._saved, status = time.monotonic(), self.status
        try:
            self._folder.save(self._run, self._algo.save, self._job.keep)
        except Exception as error:  # RLlib and its libraries have many errors for a full disk.
            status.checkpoint_problem = describe(error)
            _log.error("Cannot save a checkpoint in %s: %s", self._folder.path, describe(error))
        else:
            status.checkpoint_problem, status.checkpoint_time = None, time.time()
            self._is_saved = True
        self._report()
        return status.checkpoint_problem is None

    def _train(self, goal: Goal, interrupted: threading.Event) -> str:
        try:
            with console.broken_off(interrupted, _GRACE_S if self._run.settings.runners else None):
                self._iterate(goal, interrupted)
            stopped_by = "stop_return" if goal.reached(self.progress) else "max_steps"
        except ServingFinished:
            stopped_by = "serving_finished"
        if isinstance(self._algo, NeedsOwnActions) and not interrupted.is_set():
            self._algo.require_own_actions()
        return stopped_by

    def _iterate(self, goal: Goal, interrupted: threading.Event) -> None:
        with live_progress(self._algo, self._run, self._job.max_steps) as show:
            while not (goal.is_over(self.progress) or interrupted.is_set()):
                has_just_failed, result = False, {}
                try:
                    result = self._update(goal)
                except Exception as error:
                    if self._job.server is None or isinstance(error, ServingFinished):
                        raise
                    has_just_failed = self.status.learner_problem is None
                    self._recover(error, interrupted)
                self._record()
                self._report()
                self._events.add_iteration(self._run, self.progress, result)
                if not interrupted.is_set() and self._is_evaluation_due(goal):
                    evaluate_and_keep_best(
                        self._algo, self._run, self._folder, self._job, self._events
                    )
                show()
                is_due = time.monotonic() - self._saved >= self._job.checkpoint_every
                is_last = goal.is_over(self.progress) or interrupted.is_set()
                if (is_due or has_just_failed) and not (self._is_saved or is_last):
                    self.save()

    def _is_evaluation_due(self, goal: Goal) -> bool:
        if not (every := self._job.eval_every):
            return False
        *_, before, now = [0, *(row.steps for row in self._run.history[-2:])]
        return now // every > before // every or goal.is_over(self.progress)

    def _update(self, goal: Goal) -> dict[str, Any]:
        result = next(iterations(self._algo, goal, self.progress))
        if not self._last_good.update():
            raise _NotFinite("An update made the weights NaN or infinite.")
        if self.status.learner_problem is not None:
            _log.warning("The learner works again.")
        self.status.learner_problem, self._is_saved = None, False
        self._account(is_trained=True)
        return result

    def _recover(self, error: Exception, interrupted: threading.Event) -> None:
        self._last_good.restore()
        if self.status.learner_problem is None:
            _log.error(
                "An update failed, so its steps are dropped and the last good policy goes on "
                "serving. The cause: %s",
                error,
                exc_info=not isinstance(error, _NotFinite),
            )
        self.status.learner_problem = describe(error)
        if not self._account(is_trained=False):
            interrupted.wait(_PAUSE_S)

    def _account(self, *, is_trained: bool) -> int:
        """Counts the steps that were sampled since the last call, and returns their number."""
        steps, self._accounted_steps = (
            self.progress.steps - self._accounted_steps,
            self.progress.steps,
        )
        if is_trained:
            self.status.steps_trained += steps
        else:
            self.status.steps_dropped += steps
        return steps

    def _report(self) -> None:
        if self._job.server is not None:
            report(self._algo, self.status)

    def _record(self) -> None:
        progress = self.progress
        if progress.steps == self._run.history[-1].steps:
            return
        seconds = round(time.monotonic() - self._started, 2)
        # A recording's returns say nothing about the policy.
        mean_return = None if self._run.settings.recording else progress.mean_return
        row = Row(progress.steps, progress.episodes, mean_return, seconds)
        self._run.history.append(row)
        self._run.recent_returns = list(progress.recent_returns)
        if progress.agent_steps:
            self._run.logged_share = progress.logged_steps / progress.agent_steps
        # The checkpoint has the history too, and a failed save is reported.
        with suppress(OSError):
            self._folder.append(row)
