"""What ``train`` and ``serve`` share: which run to go on with, and with which settings."""

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from external_env.errors import ConfigurationError
from external_env.training.envs import with_fitting_env
from external_env.training.folder import RunFolder
from external_env.training.record import Run
from external_env.training.result import RunResult
from external_env.training.settings import CHANGEABLE, FIXED, SERVER, Settings, gather, merge

MAX_STEPS = 50_000


@dataclass(frozen=True)
class OpenRun:
    run: Run
    source: RunFolder | None
    """What it goes on from."""
    folder: RunFolder
    rllib: dict[str, Any]
    """RLlib's settings as the source's experiment file has them, with those of its recipe."""

    def train(self) -> RunResult:
        from external_env.training._session import train_and_save  # Only now: it brings Ray.

        return train_and_save(self.run, self.source, self.folder, self.rllib)


@contextmanager
def open_run(given: dict[str, Any], out: Path | None, resume: Path | None) -> Iterator[OpenRun]:
    """Works out a run's settings, without Ray, and holds its folder's lock.

    Args:
        given: Fields of ``Settings``. The others are those of the resumed run, or the defaults.
    """
    paths = given.keys() & {"recording", "init_from", "record"}
    given = given | {name: str(Path(given[name]).absolute()) for name in paths if given[name]}
    source = None if resume is None else RunFolder.containing(resume)
    if out is None and source is not None and source.chosen != source.path:
        out = source.path
    folder = RunFolder(out.absolute() if out else _new_path(given.get("algo", Settings.algo)))
    try:
        if folder.path.is_dir():
            folder.lock()
        if folder.has_checkpoint():
            if source is not None and not source.path.samefile(folder.path):
                raise ConfigurationError(f"{folder.path} holds another run. Choose another --out.")
            source = source or folder
        run, rllib = (Run(Settings(**given)), {}) if source is None else _resumed(source, given)
        run.settings = _completed(run.settings, given, is_new=source is None)
        yield OpenRun(run, source, folder, rllib)
    finally:
        folder.unlock()


def _resumed(source: RunFolder, given: dict[str, Any]) -> tuple[Run, dict[str, Any]]:
    run = source.read()
    last = gather(source.experiment if source.experiment.is_file() else None, (), {})
    if (run.settings.serving == SERVER) != (given.get("serving") == SERVER):
        other = "serve" if run.settings.serving == SERVER else "train"
        raise ConfigurationError(f"This run can be resumed only by `external-env {other}`.")
    for name in given.keys() & FIXED - {"rllib"}:
        _require_unchanged(f"--{name.replace('_', '-')}", getattr(run.settings, name), given[name])
    rllib = merge(last.get("rllib", {}), run.settings.rllib)
    for key, value in merge(rllib, given.get("rllib", {})).items():
        _require_unchanged(key, rllib.get(key, "at its default"), value)
    kept = {name: last[name] for name in CHANGEABLE if name in last}
    # Whoever resumes a run that has met a goal wants it to go further.
    so_far = run.history[-1]
    if so_far.steps >= kept.get("max_steps", 0):
        kept.pop("max_steps", None)
    if so_far.mean_return is not None and so_far.mean_return >= kept.get("stop_return", 0):
        kept.pop("stop_return", None)
    changes = {name: value for name, value in given.items() if name not in FIXED}
    run.settings = dataclasses.replace(run.settings, **kept | changes)
    return run, dict(last.get("rllib", {}))


def _completed(settings: Settings, given: dict[str, Any], *, is_new: bool) -> Settings:
    """Fills in the defaults that depend on what is trained."""
    if settings.serving == SERVER:
        return dataclasses.replace(settings, env=given.get("env")) if is_new else settings
    settings, max_steps = with_fitting_env(settings, is_env_given="env" in given), MAX_STEPS
    if settings.recording is not None:
        from external_env._recording.reader import RecordingFiles

        max_steps = max(max_steps, RecordingFiles.open(settings.recording).count_steps()[0])
        if is_new and not given.keys() & {"env", "serving"}:
            settings = dataclasses.replace(settings, env=None)
        if settings.stop_return is not None:
            raise ConfigurationError(
                "A recording does not show the policy's return. Leave out --stop-return."
            )
    if (settings.eval_every or settings.against) and not settings.has_env:
        raise ConfigurationError(
            "A recording cannot be played. For --eval-every or --against, name an env with "
            "--serving or --env."
        )
    return dataclasses.replace(settings, max_steps=settings.max_steps or max_steps)


def _require_unchanged(name: str, stored: Any, given: Any) -> None:
    if given != stored:
        raise ConfigurationError(
            f"The run to resume has {name} {stored}, not {given}. Leave that out, or start a new "
            "run in another --out, with --init-from to keep the weights."
        )


def _new_path(algo: str) -> Path:
    # The process id keeps apart runs that start in the same second.
    return Path("runs", f"{algo}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}").absolute()
