"""A run's iterations, with their records, evaluations, findings and checkpoints."""

import dataclasses
import logging
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from external_env._diagnosis.measurement import pool
from external_env._evaluation.evaluate import evaluate
from external_env._messages import describe
from external_env._process.signals import broken_off
from external_env._storage.checkpoints import REPLAY_FILE
from external_env.errors import (
    ConfigurationError,
    PolicyFailed,
    ProgramFailed,
    ServingFailed,
    ServingFinished,
)
from external_env.net.trainer import TrainerStatus
from external_env.rllib.algorithms.figures import learner_figures, learner_of
from external_env.rllib.algorithms.iterations import Goal, iterations, report
from external_env.rllib.algorithms.last_good import LastGood
from external_env.rllib.algorithms.on_policy import NeedsOwnActions
from external_env.rllib.algorithms.replay import Replaying
from external_env.rllib.runners.progress import Progress
from external_env.training._events import Events
from external_env.training._programs import stopped_by_remote_programs
from external_env.training._progress_line import live_progress
from external_env.training.envs import own_env_to_evaluate
from external_env.training.folder import RunFolder
from external_env.training.record import Row, Run
from external_env.training.result import findings_as_text

# How long remote runners get to finish the iteration after Ctrl-C.
_GRACE_S = 5.0
# How long a server waits after an iteration that failed before it had sampled anything.
_PAUSE_S = 0.1
_SECONDS_BETWEEN_DIAGNOSES = 2.0
# Evaluation's scenarios have seeds far from those of training and of `external-env evaluate`.
_FIRST_EVALUATION_SEED = 2**30

_log = logging.getLogger(__name__)


class _NotFinite(FloatingPointError):
    def __init__(self, message: str = "An update made the weights NaN or infinite.") -> None:
        super().__init__(message)


class TrainLoop:
    """Keeps the run's record in step with the algorithm, and undoes an update that fails.

    After such an update a server goes on with the next batch, and any other run stops.

    Args:
        recorded_episodes: How many the recording has, if the run learns from one.
        is_saved: Whether the folder's latest checkpoint is what the algorithm was restored from.
    """

    def __init__(
        self,
        algo: Any,
        run: Run,
        folder: RunFolder,
        events: Events,
        recorded_episodes: int | None,
        *,
        is_saved: bool,
    ) -> None:
        self._algo, self._run, self._folder, self._events = algo, run, folder, events
        self._settings, self._recorded_episodes = run.settings, recorded_episodes
        last = run.history[-1]
        run.learner = learner_of(algo, is_warm_started=run.settings.init_from is not None)
        self.goal = Goal(run.settings.max_steps or sys.maxsize, run.settings.stop_return)
        self.progress = Progress(last.steps, last.episodes)
        self.progress.recent_returns.extend(run.recent_returns)
        self.error: Exception | None = None
        self.status = TrainerStatus(steps_trained=last.steps)
        self._saved = self._diagnosed = time.monotonic()
        self._started = self._saved - last.seconds
        self._is_saved, self._accounted_steps = is_saved, last.steps
        self._last_good, self._best_return = LastGood(algo), folder.best_return()
        self._told: set[str] = set()
        if folder.has_checkpoint():
            self.status.checkpoint_time = folder.source.stat().st_mtime
        self._report()

    def train(self, interrupted: threading.Event) -> str:
        """Returns what stopped it."""
        try:
            with stopped_by_remote_programs(self._algo, self._settings, interrupted):
                stopped_by = self._train(interrupted)
        except Exception as error:
            self.error, stopped_by = error, "error"
            _explain(error)
        self._account(is_trained=False)
        if not self._last_good.update():
            self._last_good.restore()
        self._record({})
        is_programs_fault = isinstance(self.error and self.error.__cause__, ProgramFailed)
        return "interrupt" if interrupted.is_set() and not is_programs_fault else stopped_by

    def save(self) -> bool:
        """Saves unless nothing has changed. A failure is logged, and returns False."""
        if self._is_saved:
            return True
        self._saved, status = time.monotonic(), self.status
        try:
            self._folder.save(self._run, self._save_algorithm)
        except Exception as error:  # RLlib and its libraries have many errors for a full disk.
            status.checkpoint_problem = describe(error)
            _log.error("Cannot save a checkpoint in %s: %s", self._folder.path, describe(error))
        else:
            status.checkpoint_problem, status.checkpoint_time = None, time.time()
            self._is_saved = True
        self._report()
        return self._is_saved

    def _save_algorithm(self, folder: str) -> None:
        self._algo.save(folder)
        # A run that learns from a recording can read its steps again.
        if isinstance(self._algo, Replaying) and self._settings.recording is None:
            self._algo.save_replay_buffer(Path(folder, REPLAY_FILE))

    def _train(self, interrupted: threading.Event) -> str:
        try:
            with broken_off(interrupted, _GRACE_S if self._settings.runners else None):
                self._iterate(interrupted)
            stopped_by = "stop_return" if self.goal.reached(self.progress) else "max_steps"
        except ServingFinished:
            stopped_by = "serving_finished"
        if isinstance(self._algo, NeedsOwnActions) and not interrupted.is_set():
            self._algo.require_own_actions()
        return stopped_by

    def _iterate(self, interrupted: threading.Event) -> None:
        with live_progress(self._algo, self._run) as show:
            while not (self.goal.is_over(self.progress) or interrupted.is_set()):
                has_just_failed, result, before = False, {}, self._run.history[-1]
                try:
                    result = self._update()
                except Exception as error:
                    if self._settings.server is None or isinstance(error, ServingFinished):
                        raise
                    has_just_failed = self.status.learner_problem is None
                    self._recover(error, interrupted)
                self._record(result)
                self._events.add_iteration(self._run, before, self.progress, result)
                is_last = self.goal.is_over(self.progress)
                every = self._settings.eval_every
                is_due = every and (is_last or self._run.steps // every > before.steps // every)
                if is_due and not interrupted.is_set():
                    self._evaluate()
                if not is_last:  # The result has the findings at the end.
                    self._diagnose()
                self._report()
                show()
                is_due = time.monotonic() - self._saved >= self._settings.checkpoint_every
                if (is_due or has_just_failed) and not (is_last or interrupted.is_set()):
                    self.save()

    def _update(self) -> dict[str, Any]:
        try:
            result = next(iterations(self._algo, self.goal, self.progress))
        except Exception as error:  # Broken weights fail the next minibatch, or the next action.
            if not isinstance(error, ServingFinished) and self._last_good.are_weights_broken():
                raise _NotFinite from error
            raise
        if not self._last_good.update():
            raise _NotFinite
        if self.status.learner_problem is not None:
            _log.warning("The learner works again.")
        self.status.learner_problem = None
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
        steps = self.progress.steps - self._accounted_steps
        self._accounted_steps += steps
        self.status.steps_trained += steps * is_trained
        self.status.steps_dropped += steps * (not is_trained)
        if lost := self.progress.lost_steps - self.status.steps_lost:
            _log.error("A runner died, and %s steps that it held are lost.", f"{lost:,}")
            self.status.steps_lost += lost
        return steps

    def _report(self) -> None:
        if self._settings.server is not None:
            report(self._algo, self.status)

    def _record(self, result: dict[str, Any]) -> None:
        progress, before = self.progress, self._run.history[-1]
        if progress.steps == before.steps:
            return
        seconds = round(time.monotonic() - self._started, 2)
        row = Row(progress.steps, progress.episodes, progress.mean_return, seconds)
        if self._recorded_episodes is not None:  # Its returns say nothing about the policy.
            row = Row(progress.steps, self._recorded_episodes, None, seconds)
        measured, progress.measurements = pool(progress.measurements), []
        measured = dataclasses.replace(
            measured,
            seconds=seconds - before.seconds,
            waiting_s=measured.waiting_s / max(1, self._settings.runners),
            **learner_figures(self._algo, result),
        )
        self._run.add(row, measured)
        self._run.recent_returns = list(progress.recent_returns)
        self._is_saved = False
        with suppress(OSError):  # The checkpoint has the history too, and its failure is reported.
            self._folder.append(row)

    def _diagnose(self) -> None:
        if time.monotonic() - self._diagnosed < _SECONDS_BETWEEN_DIAGNOSES:
            return
        self._diagnosed, findings = time.monotonic(), self._run.findings(is_over=False)
        self.status.findings = [each.id for each in findings]
        if new := [each for each in findings if each.id not in self._told]:
            _log.warning("%s", findings_as_text(new))
        self._told.update(self.status.findings)

    def _evaluate(self) -> None:
        """Plays the same scenarios each time, in another process, to leave training alone."""
        run, folder = self._run, self._folder
        seeds = range(_FIRST_EVALUATION_SEED, _FIRST_EVALUATION_SEED + run.settings.eval_episodes)
        try:
            where = own_env_to_evaluate(run.settings, run.spaces)
            with folder.draft(run, self._algo.save) as draft:
                mean = evaluate(draft, scenarios=seeds, workers=1, **where).mean_return.mean
                run.add_evaluation(mean)
                if self._best_return is None or mean >= self._best_return:
                    folder.keep_as_best(draft, run)
                    self._best_return = mean
        except Exception as error:
            _log.error("The evaluation at %s steps failed: %s", f"{run.steps:,}", describe(error))
        else:
            self._events.add(run.steps, {"evaluation/mean_return": mean})


def _explain(error: Exception) -> None:
    if isinstance(error, _NotFinite):
        _log.error("%s The run stops, and is saved with the weights before it.", error)
    elif isinstance(error, ConfigurationError):
        _log.error("%s", error)
    elif isinstance(error.__cause__, ProgramFailed):
        _log.error("%s", error.__cause__)
    else:
        is_wrapped = isinstance(error, ServingFailed | PolicyFailed)
        traceback.print_exception((is_wrapped and error.__cause__) or error)
