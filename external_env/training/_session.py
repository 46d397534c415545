"""Starts Ray, builds or restores a run's algorithm, trains it, and sums it up."""

import dataclasses
import functools
import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import msgspec

from external_env._evaluation.evaluate import evaluate
from external_env._evaluation.results import Evaluation
from external_env._loading import HOLDS_OUT, LAUNCH, Launch
from external_env._messages import describe
from external_env._output import console
from external_env._process.garbage import existing_objects_frozen
from external_env._process.libraries import tuned_libraries
from external_env._process.signals import interruptible
from external_env._ray import store
from external_env._recording.reader import RecordingFiles
from external_env._spaces import json_format
from external_env._storage.checkpoints import REPLAY_FILE
from external_env.errors import ConfigurationError, RecordingFailed
from external_env.training import _agreement, pictures
from external_env.training.envs import own_env_to_evaluate, spaces_of
from external_env.training.folder import RunFolder
from external_env.training.record import Run
from external_env.training.result import RunResult
from external_env.training.settings import Settings, write

_FEWEST_COMPARED_SCENARIOS, _LONGEST_COMPARED_EPISODE = 30, 10_000
# A recording with fewer episodes than this cannot spare any from training.
_FEWEST_TO_HOLD_OUT = 20

_log = logging.getLogger(__name__)


def train_and_save(
    run: Run, source: RunFolder | None, folder: RunFolder, rllib: dict[str, Any]
) -> RunResult:
    """Adds to ``run``, and saves it in ``folder`` however the training ends."""
    # RLlib is imported only in here, since even importing it changes the process's settings.
    with tuned_libraries(), _ray_for(run.settings) as start_ray:
        recording = RecordingFiles.open(path) if (path := run.settings.recording) else None
        episodes = recording.count_episodes() if recording else None
        with _explained(run.settings):
            if source is None:
                config, warm_start, rllib = _new_config(run)
                config.env_config[HOLDS_OUT] = (episodes or 0) >= _FEWEST_TO_HOLD_OUT
            else:
                config, warm_start = _stored_config(source), None
        if baseline := _play_baseline(run):
            run.baseline = str(run.settings.against), baseline.mean_return.mean
        if run.settings.eval_every or _needs_ray(config):
            start_ray()
        with _built(run, config, folder) as algo:
            with _explained(run.settings):
                if source is not None:
                    algo.load_checkpoint(str(source.source))
                    _load_replay_buffer(algo, source)
                elif warm_start is not None:
                    warm_start.apply(algo)
            folder.start(run, source)
            _write_description(run, folder, rllib)
            result = _train(algo, run, source, folder, episodes)
        if result.stopped_by not in ("interrupt", "error"):
            try:
                if baseline:
                    result.evaluations = _play(run, folder.checkpoint), baseline
                    result.evaluations[0].minus(baseline)
                if recording:
                    holds_out = config.env_config.get(HOLDS_OUT, False)
                    result.agreement = _agreement.agreement(
                        folder.checkpoint, recording, holds_out=holds_out
                    )
            except Exception as error:  # The run is saved, and must still be reported.
                _log.error("The trained policy could not be judged. %s", describe(error))
                result.evaluations, result.stopped_by, result.error = None, "error", error
        try:
            pictures.draw_curve(run, folder.curve, result.agreement)
        except (ConfigurationError, OSError) as error:
            _log.error("%s", error)
    return result


def _new_config(run: Run) -> tuple[Any, Any, dict[str, Any]]:
    """Returns the config, its warm start and its settings, before Ray starts."""
    from external_env.rllib.checkpoints.warm_start import WarmStart
    from external_env.training.config import config_for, like_source, resolved

    spaces, path = spaces_of(run.settings), run.settings.init_from
    with suppress(ConfigurationError):  # JSON cannot hold a Dict whose keys are not strings.
        run.spaces = json_format.to_json(spaces)
    warm_start = None if path is None else WarmStart(path, spaces)
    settings = like_source(run.settings, warm_start) if warm_start else run.settings
    run.settings = dataclasses.replace(
        run.settings,
        normalize=settings.normalize is not False,
        scale_rewards=settings.scale_rewards is not False,
    )
    config = config_for(settings, spaces)
    return config, warm_start, resolved(config, run.settings)


def _stored_config(source: RunFolder) -> Any:
    """A resumed run has its own config, since a later release's recipe may not fit it."""
    from external_env.rllib.checkpoints.checkpoint import Checkpoint

    return Checkpoint.read(source.source).config(is_whole=True).copy(copy_frozen=False)


@contextmanager
def _ray_for(settings: Settings) -> Iterator[Callable[[], None]]:
    from external_env._ray.private import ray_for_run

    # Actors mostly wait for one another, so they may outnumber the cores.
    actors = settings.runners + settings.aggregators + bool(settings.eval_every)
    with ExitStack() as stack:
        try:
            cpus = max(os.cpu_count() or 1, actors + 1)
            start = stack.enter_context(ray_for_run(settings.ray_address, cpus))
        except ConnectionError as error:  # Ray's AuthenticationError is one too.
            raise ConfigurationError(f"Cannot use the Ray cluster: {error}") from error
        yield start


@contextmanager
def _built(run: Run, config: Any, folder: RunFolder) -> Iterator[Any]:
    """Yields the algorithm, and tells its envs what this start has for them."""
    settings = run.settings
    with ExitStack() as stack:
        key = config.env_config[LAUNCH] = uuid.uuid4().hex
        name = f"{folder.path}, as trained from step {run.steps} on (start {key[:8]})"
        launch = Launch(settings.record, settings.server, run.steps, name)
        launch.copies, launch.program_output = settings.copies or 1, str(folder.path / "programs")
        store.put(key, msgspec.json.encode(launch))
        stack.callback(store.delete_all, key)
        with _explained(settings):
            algo = config.build_algo()
        stack.enter_context(suppress(RecordingFailed))  # It has been reported.
        stack.callback(algo.stop)
        yield algo


def _load_replay_buffer(algo: Any, source: RunFolder) -> None:
    if (file := source.source / REPLAY_FILE).exists():
        algo.load_replay_buffer(file)


def _needs_ray(config: Any) -> bool:
    counts = (
        *("num_env_runners", "evaluation_num_env_runners", "num_offline_eval_runners"),
        *("num_learners", "num_aggregator_actors_per_learner"),
    )
    # APPO and IMPALA pass their samples through Ray, wherever those come from.
    return any(map(config.get, (*counts, "vtrace")))


def _train(
    algo: Any, run: Run, source: RunFolder | None, folder: RunFolder, recorded_episodes: int | None
) -> RunResult:
    from external_env.rllib.algorithms import iterations
    from external_env.training._events import Events
    from external_env.training._loop import TrainLoop

    stop = functools.partial(iterations.stop_serving, algo)
    with (
        existing_objects_frozen(),
        closing(Events(folder.path / "tensorboard")) as events,
        interruptible(stop) as interrupted,
    ):
        print(f"{'Resuming' if source else 'Training'} {run.settings.describe()}", file=sys.stderr)
        is_saved = source is not None and source.source == folder.checkpoint
        loop = TrainLoop(algo, run, folder, events, recorded_episodes, is_saved=is_saved)
        if source is not None:
            loop.save()  # A restart must not go back to what was rolled back.
        if run.settings.server is not None:
            _announce(iterations.server_addresses(algo), folder)
        stopped_by = loop.train(interrupted)
        is_saved = loop.save()
        waiting, problems = iterations.shut_down_all(algo)
    for problem in problems:
        _log.error("%s", problem)
    failure: BaseException | None = loop.error or next(map(RecordingFailed, problems), None)
    if not is_saved:
        failure = failure or OSError(f"Cannot save a checkpoint: {loop.status.checkpoint_problem}")
    untrained = loop.status.steps_dropped + loop.status.steps_lost
    return RunResult(
        run,
        folder,
        None if run.settings.stop_return is None else loop.goal.reached(loop.progress),
        stopped_by if is_saved and not problems else "error",
        untrained + (0 if run.settings.recording else waiting),
        failure,
        is_saved,
    )


def _play_baseline(run: Run) -> Evaluation | None:
    """Plays it before training, so that a comparison that would mislead is refused at once."""
    if run.settings.against is None:
        return None
    print(f"Playing {run.settings.against}, to compare with", file=sys.stderr)
    with _explained(run.settings):
        baseline = _play(run, run.settings.against)
    baseline.require_repeatable()
    return baseline


def _play(run: Run, policy: Any) -> Evaluation:
    seeds = range(max(run.settings.eval_episodes, _FEWEST_COMPARED_SCENARIOS))
    with console.progress(len(seeds)) as show:
        return evaluate(
            policy,
            scenarios=seeds,
            max_steps=_LONGEST_COMPARED_EPISODE,
            on_progress=lambda done, total: show(done, f"{done} of {total} scenarios"),
            **own_env_to_evaluate(run.settings, run.spaces),
        )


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


def _write_description(run: Run, folder: RunFolder, rllib: dict[str, Any]) -> None:
    try:
        write(folder.experiment, run.settings, rllib)
        if run.spaces is not None:
            (folder.path / "spaces.json").write_text(json.dumps(run.spaces, indent=1), "utf-8")
    except OSError as error:
        _log.error("Cannot write the run's settings to %s: %s", folder.path, error)


def _announce(addresses: list[str], folder: RunFolder) -> None:
    print(f"Listening on {', '.join(addresses)}", file=sys.stderr, flush=True)
    try:
        (folder.path / "address").write_text(f"{addresses[0]}\n")
    except OSError as error:
        _log.error("Cannot write the address to %s: %s", folder.path, error)
