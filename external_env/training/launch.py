"""What ``train`` and ``serve`` share: which run to go on with, and the report on it."""

import dataclasses
import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from external_env import _loading
from external_env._process.environ import variables
from external_env.errors import ConfigurationError
from external_env.training.folder import Run, RunFolder
from external_env.training.settings import SERVER, Job, Settings, gather, merge

if TYPE_CHECKING:
    from external_env.training._loop import Outcome

MAX_STEPS = 50_000


def plan_training(
    given: dict[str, Any], of_job: dict[str, Any], out: Path | None, resume: Path | None
) -> tuple[Run, RunFolder | None, RunFolder, Job]:
    """Does what ``plan`` does, for an env with a loop of its own or for a recording.

    It also returns the job.
    """
    for name in given.keys() & {"recording", "init_from"}:
        given[name] = str(Path(given[name]).absolute())
    run, source, folder = plan(given, out, resume)
    settings = run.settings = with_fitting_env(run.settings, is_env_given="env" in given)
    max_steps = MAX_STEPS
    if settings.recording is not None:
        from external_env._recording.reader import RecordingFiles

        max_steps = max(max_steps, RecordingFiles.open(settings.recording).count_steps()[0])
        if source is None and not given.keys() & {"env", "serving"}:
            run.settings = dataclasses.replace(settings, env=None)
        if "stop_return" in of_job or (of_job.get("eval_every") and not run.settings.has_env):
            raise ConfigurationError(
                "A recording does not show the policy's return. Leave out --stop-return, and for "
                "--eval-every name an env with --serving or --env."
            )
    return run, source, folder, dataclasses.replace(Job(max_steps), **of_job)


def with_fitting_env(settings: Settings, *, is_env_given: bool) -> Settings:
    """Drops the default gymnasium env, if the serving env has a simulator of its own."""
    with redirect_stdout(sys.stderr):  # Importing the user's code may print.
        if _loading.wraps_an_env(_loading.load(settings.serving)):
            return settings
    if is_env_given:
        raise ConfigurationError(f"{settings.serving!r} takes no env. Leave out --env.")
    return dataclasses.replace(settings, env=None)


def execute(run: Run, source: RunFolder | None, folder: RunFolder, job: Job) -> "Outcome":
    if job.ray_address and run.settings.runners and (job.record or job.server):
        raise ConfigurationError(
            "Runners on another cluster would not hear of --record, --port and the like. Leave out "
            "--ray-address, or set the env up in Python."
        )
    if job.eval_every and job.server is not None:
        raise ConfigurationError("A server has no env to evaluate on. Leave out eval_every.")
    for_envs = {
        "record": job.record and str(job.record.absolute()),
        "server": job.server,
        "steps_so_far": run.history[-1].steps,
    }
    with variables(**{_loading.LAUNCH_VARIABLE: json.dumps(for_envs)}):
        from external_env.training._loop import train_and_save

        return train_and_save(run, source, folder, job)


def summary(run: Run, folder: RunFolder, outcome: "Outcome") -> dict[str, Any]:
    best = max((mean for _, mean in run.evaluations), default=None)
    return {
        "reached": outcome.reached,
        **dataclasses.asdict(run.history[-1]),
        "stopped_by": outcome.stopped_by,
        "checkpoint": str(folder.checkpoint),
        "untrained_steps": outcome.untrained_steps,
        "logged_share": run.logged_share,
        "best_return": best,
        "best_checkpoint": str(folder.best) if folder.best.exists() else None,
    }


def launch(run: Run, source: RunFolder | None, folder: RunFolder, job: Job, as_json: bool) -> int:
    """Trains, prints the result, and returns the exit status."""
    with redirect_stdout(sys.stderr):  # Whatever the user's code prints is not the result.
        outcome = execute(run, source, folder, job)
    result = summary(run, folder, outcome)
    if as_json:
        print(json.dumps(result))
    else:
        verdict = (
            ""
            if job.stop_return is None
            else f": {'reached' if outcome.reached else 'missed'} {job.stop_return:g}"
        )
        print(run.describe() + verdict)
        if result["best_checkpoint"] and run.evaluations:
            print(f"The best evaluation, {result['best_return']:.4g}, is kept in {folder.best}")
        if outcome.untrained_steps:
            print(f"{outcome.untrained_steps:,} steps were received but not trained on.")
        if outcome.is_saved:
            names = "checkpoint", folder.metrics.name, folder.curve.name, folder.experiment.name
            print(f"Saved in {folder.path}: {', '.join(names)}, tensorboard")
    return 0 if job.server and outcome.stopped_by == "interrupt" else outcome.exit_status


def plan(
    given: dict[str, Any], out: Path | None, resume: Path | None
) -> tuple[Run, RunFolder | None, RunFolder]:
    """The run so far, the folder that it comes from if any, and the folder that it goes to.

    That folder is locked from here on if it exists, and otherwise from when it is made.
    """
    source = None if resume is None else RunFolder.containing(resume)
    folder = None if out is None else RunFolder(out.absolute())
    if folder is None and source is not None and source.chosen != source.path:
        folder = RunFolder(source.path)
    if folder is not None and folder.path.is_dir():
        folder.lock()
    if folder is not None and folder.has_checkpoint():
        if source is not None and not source.path.samefile(folder.path):
            raise ConfigurationError(f"{folder.path} holds another run. Choose another --out.")
        source = source or folder
    run = Run(Settings(**given)) if source is None else source.read()
    if (run.settings.serving == SERVER) != (given.get("serving") == SERVER):
        other = "serve" if run.settings.serving == SERVER else "train"
        raise ConfigurationError(f"This run can be resumed only by `external-env {other}`.")
    for name, value in given.items():
        stored = getattr(run.settings, name)
        if name != "rllib":
            _require_unchanged(f"--{name.replace('_', '-')}", stored, value)
        elif source is not None:  # The run's own file has the recipe's settings too.
            stored = merge(own_settings(source), stored)
            for key, each in merge(stored, value).items():
                _require_unchanged(key, stored.get(key, "at its default"), each)
    settings = run.settings
    if settings.aggregators and (
        settings.algo not in ("appo", "impala") or settings.stack == "old"
    ):
        raise ConfigurationError("--aggregators is for --algo appo or impala, on the new stack.")
    return run, source, folder or _new_folder(run.settings.algo)


def _require_unchanged(name: str, stored: Any, given: Any) -> None:
    if given != stored:
        raise ConfigurationError(
            f"The run to resume has {name} {stored}, not {given}. Leave that out, or start a new "
            "run in another --out, with --init-from to keep the weights."
        )


def own_settings(folder: RunFolder) -> dict[str, Any]:
    file = folder.experiment if folder.experiment.is_file() else None
    return dict(gather(file, (), {})[0].get("rllib", {}))


def _new_folder(algo: str) -> RunFolder:
    # The process id keeps apart runs that start in the same second.
    name = f"{algo}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return RunFolder(Path("runs", name).absolute())
