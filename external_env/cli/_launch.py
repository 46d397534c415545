"""What ``train`` and ``serve`` share: which run to go on with, and the report on it."""

import dataclasses
import json
import math
import os
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from external_env._loading import LAUNCH_VARIABLE
from external_env.cli._run import KEEP, SERVER, Run, RunFolder, Settings
from external_env.errors import ConfigurationError


@dataclass(frozen=True)
class Job:
    """What may change when a run is resumed."""

    max_steps: int | None
    stop_return: float | None
    checkpoint_every_s: float
    ray_address: str | None
    record: Path | None
    server: dict[str, Any] | None = None
    keep: int = KEEP

    def __post_init__(self) -> None:
        if self.stop_return is not None and not math.isfinite(self.stop_return):
            raise ConfigurationError(f"--stop-return is {self.stop_return}. Pass a finite number.")


def launch(run: Run, source: RunFolder | None, folder: RunFolder, job: Job, as_json: bool) -> int:
    """Trains, prints the result, and returns the exit status."""
    if job.ray_address and run.settings.runners and (job.record or job.server):
        raise ConfigurationError(
            "Runners on another cluster would not hear of --record, --port and the like. Leave out "
            "--ray-address, or set the env up in Python."
        )
    for_envs = {"record": job.record and str(job.record.absolute()), "server": job.server}
    os.environ[LAUNCH_VARIABLE] = json.dumps(for_envs)
    with redirect_stdout(sys.stderr):  # Whatever the user's code prints is not the result.
        from external_env.cli._train_loop import train_and_save

        outcome = train_and_save(run, source, folder, job)
    last = run.history[-1]
    if as_json:
        result = {
            "reached": outcome.reached,
            **dataclasses.asdict(last),
            "stopped_by": outcome.stopped_by,
            "checkpoint": str(folder.checkpoint),
            "untrained_steps": outcome.untrained_steps,
        }
        print(json.dumps(result))
    else:
        verdict = (
            ""
            if job.stop_return is None
            else f": {'reached' if outcome.reached else 'missed'} {job.stop_return:g}"
        )
        print(last.describe() + verdict)
        if outcome.untrained_steps:
            print(f"{outcome.untrained_steps:,} steps were received but not trained on.")
        if outcome.is_saved:
            print(f"Saved in {folder.path}: checkpoint, {folder.metrics.name}, {folder.curve.name}")
    return 0 if job.server and outcome.stopped_by == "interrupt" else outcome.exit_status


def plan(
    given: dict[str, Any], out: Path | None, resume: Path | None
) -> tuple[Run, RunFolder | None, RunFolder]:
    """The run so far, the folder that it comes from if any, and the folder that it goes to.

    That folder is locked from here on if it exists, and otherwise from when it is made.
    """
    given = {
        name: getattr(value, "value", value) for name, value in given.items() if value is not None
    }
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
        if (stored := getattr(run.settings, name)) != value:
            raise ConfigurationError(
                f"The run to resume has --{name} {stored}, not {value}. Leave the option out, or "
                "start a new run in another --out."
            )
    settings = run.settings
    if settings.aggregators and (
        settings.algo not in ("appo", "impala") or settings.stack == "old"
    ):
        raise ConfigurationError("--aggregators is for --algo appo or impala, on the new stack.")
    return run, source, folder or _new_folder(run.settings.algo)


def _new_folder(algo: str) -> RunFolder:
    # The process id keeps apart runs that start in the same second.
    name = f"{algo}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return RunFolder(Path("runs", name).absolute())
