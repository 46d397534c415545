"""The part of ``external-env train`` that needs Ray."""

import functools
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm

from external_env._core import space_format
from external_env._gc import freeze_what_exists
from external_env._loading import NamedServing, is_multi_agent, load
from external_env.cli import _console, _curve
from external_env.cli._launch import Job
from external_env.cli._run import Row, Run, RunFolder
from external_env.errors import ConfigurationError, PolicyFailed, ServingFailed, ServingFinished
from external_env.rllib import private_ray, recipe
from external_env.rllib._sampling import Progress
from external_env.rllib._training import Goal, iterations, server_addresses, stop_serving
from external_env.rllib.recipes import own_policy

# How long remote runners get to finish the iteration after Ctrl-C.
_GRACE_S = 5.0


@dataclass(frozen=True)
class Outcome:
    reached: bool | None
    """``None`` if no stop return was set."""
    stopped_by: str

    @property
    def exit_status(self) -> int:
        return {"interrupt": 130, "error": 3}.get(self.stopped_by, int(self.reached is False))


def train_and_save(run: Run, source: RunFolder | None, folder: RunFolder, job: Job) -> Outcome:
    """Adds to ``run``, and saves it in ``folder`` however the training ends."""
    _console.quiet_libraries()
    use_one_thread()
    stop_return = job.stop_return
    goal = Goal(job.max_steps or sys.maxsize, stop_return)
    with ExitStack() as stack:
        try:
            # Actors mostly wait for one another, so they may outnumber the cores.
            actors = run.settings.runners + run.settings.aggregators
            cpus = max(os.cpu_count() or 1, actors + 1)
            stack.enter_context(private_ray(job.ray_address, num_cpus=cpus))
        except ConnectionError as error:  # Ray's AuthenticationError is one too.
            raise ConfigurationError(f"Cannot use the Ray cluster: {error}") from error
        algo = _build(run, source)
        stack.callback(algo.stop)
        freeze_what_exists()
        folder.start(run)
        interrupted = stack.enter_context(
            _console.interruptible(functools.partial(stop_serving, algo))
        )
        print(f"{'Resuming' if source else 'Training'} {run.settings.describe()}", file=sys.stderr)
        if job.server is not None:
            announce(server_addresses(algo), folder.path)
        loop = _TrainLoop(algo, run, folder, job)
        stopped_by = loop.train(goal, interrupted)
        folder.save(run, algo.save)
        _curve.draw(run, stop_return, folder.curve)
    return Outcome(None if stop_return is None else goal.reached(loop.progress), stopped_by)


def use_one_thread() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # The recipes' networks are small; more threads slow them down.


def _build(run: Run, source: RunFolder | None) -> Any:
    settings = run.settings
    try:
        if source is not None:  # With its own config: a later release's recipe may not fit it.
            return Algorithm.from_checkpoint(str(source.checkpoint))
        if settings.spaces is None:
            many = is_multi_agent(load(settings.serving))
        else:
            many = "agents" in settings.spaces
        config = recipe(settings.algo, stack=settings.stack, seed=settings.seed, multi_agent=many)
        config.env_runners(num_env_runners=settings.runners)
        config.learners(num_aggregator_actors_per_learner=settings.aggregators)
        serving: dict[str, Any] = {
            "serving": settings.serving,
            "env": settings.env,
            "seed": settings.seed,
        }
        if settings.spaces is not None:
            serving["spaces"] = settings.spaces
            _give_each_kind_a_policy(config, settings.spaces)
        config.environment(NamedServing, env_config=serving).debugging(log_level="ERROR")
        return config.build_algo()
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(
            f"Cannot set up {settings.describe()}: {type(error).__name__}: {error}"
        ) from error


def _give_each_kind_a_policy(config: Any, described: dict[str, Any]) -> None:
    """Agents share one policy, unless their spaces differ."""
    first, *others = space_format.from_json(described).pairs.values()
    if any(pair != first for pair in others):
        names = {str(agent["id"]) for agent in described["agents"]}
        config.multi_agent(policies=names, policy_mapping_fn=own_policy)


def announce(addresses: list[str], folder: Path | None) -> None:
    print(f"Listening on {', '.join(addresses)}", file=sys.stderr, flush=True)
    if folder is not None:
        (folder / "address").write_text(f"{addresses[0]}\n")


class _TrainLoop:
    """Keeps the run's record in step with the algorithm."""

    def __init__(self, algo: Any, run: Run, folder: RunFolder, job: Job) -> None:
        self._algo, self._run, self._folder, self._job = algo, run, folder, job
        last = run.history[-1]
        self.progress = Progress(last.steps, last.episodes)
        self.progress.recent_returns.extend(run.recent_returns)
        self._saved = time.monotonic()
        self._started = self._saved - last.seconds

    def train(self, goal: Goal, interrupted: threading.Event) -> str:
        """Returns what stopped it."""
        try:
            with _console.broken_off(interrupted, _GRACE_S if self._run.settings.runners else None):
                self._iterate(goal, interrupted)
            stopped_by = "stop_return" if goal.reached(self.progress) else "max_steps"
        except ServingFinished:
            stopped_by = "serving_finished"
        except (ServingFailed, PolicyFailed) as error:
            traceback.print_exception(error.__cause__ or error)
            stopped_by = "error"
        except Exception:
            traceback.print_exc()
            stopped_by = "error"
        self._record()
        return "interrupt" if interrupted.is_set() else stopped_by

    def _iterate(self, goal: Goal, interrupted: threading.Event) -> None:
        with _console.progress(self._job.max_steps) as show:
            for _ in iterations(self._algo, goal, self.progress):
                self._record()
                show(self.progress.steps, self._run.history[-1].describe())
                if interrupted.is_set():
                    return
                if time.monotonic() - self._saved >= self._job.checkpoint_every_s:
                    self._folder.save(self._run, self._algo.save)
                    self._saved = time.monotonic()

    def _record(self) -> None:
        progress = self.progress
        if progress.steps == self._run.history[-1].steps:
            return
        seconds = round(time.monotonic() - self._started, 2)
        row = Row(progress.steps, progress.episodes, progress.mean_return, seconds)
        self._run.history.append(row)
        self._run.recent_returns = list(progress.recent_returns)
        self._folder.append(row)
