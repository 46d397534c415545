"""What a training run leaves on disk, and how it is read back."""

import csv
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import msgspec

from external_env.errors import ConfigurationError
from external_env.training.settings import KEEP, Settings

FORMAT_VERSION = 3
_RUN_FILE = "external_env_run.json"
_EARLIER = "checkpoints"
_EARLIER_NAME = re.compile(r"(\d+)-steps-\d+")


@dataclass(frozen=True)
class Row:
    """The totals after one iteration."""

    steps: int = 0
    episodes: int = 0
    mean_return: float | None = None
    seconds: float = 0.0

    def describe(self) -> str:
        mean = "none yet" if self.mean_return is None else f"{self.mean_return:.1f}"
        return f"{self.steps:,} steps, {self.episodes:,} episodes, mean return {mean}"


@dataclass
class Run:
    settings: Settings
    history: list[Row] = field(default_factory=lambda: [Row()])
    recent_returns: list[float] = field(default_factory=list)
    spaces: dict[str, Any] | None = None
    """The env's own spaces."""
    logged_share: float = 0.0
    """The share of the actions that came from ``log_action``."""
    evaluations: list[tuple[int, float]] = field(default_factory=list)
    """The steps so far, and the mean return of the policy's best actions then."""

    def who_acted(self) -> str:
        if not self.logged_share:
            return "played by the policy as it explores"
        if self.logged_share == 1:
            return "played by the loop's own rule, not by the policy"
        return f"with {self.logged_share:.0%} of the actions logged, not the policy's"

    def describe(self) -> str:
        last = self.history[-1]
        text = last.describe() + (f" ({self.who_acted()})" if self.logged_share else "")
        if self.settings.recording is not None:
            text = f"{last.steps:,} steps, from {last.episodes:,} recorded episodes"
        return text + (f", evaluation {self.evaluations[-1][1]:.4g}" if self.evaluations else "")


@dataclass
class RunFolder:
    """``checkpoint`` is an RLlib checkpoint with one more file, which holds the ``Run``.

    The ones before it are in ``checkpoints``. Only the holder of the lock changes anything.
    """

    path: Path
    chosen: Path | None = None
    """The checkpoint to read, if it is not the latest."""
    _lock: filelock.BaseFileLock | None = field(default=None, compare=False, repr=False)

    @classmethod
    def containing(cls, path: Path) -> "RunFolder":
        """Takes a run's folder, or any checkpoint of a run, wherever it has been copied to."""
        path = Path(os.path.abspath(path))  # noqa: PTH100  (Unlike resolve, it keeps links.)
        for folder in cls(path), cls(path.parent):
            if folder.has_checkpoint() and path in (folder.path, folder.checkpoint):
                return folder
        if (path / _RUN_FILE).is_file():
            return cls(path.parents[1] if path.parent.name == _EARLIER else path, path)
        raise ConfigurationError(f"There is no run to resume in {path}: it has no checkpoint.")

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def experiment(self) -> Path:
        return self.path / "experiment.yaml"

    @property
    def curve(self) -> Path:
        return self.path / "learning_curve.png"

    @property
    def source(self) -> Path:
        """The checkpoint to go on from. A save that was killed may have left no ``checkpoint``."""
        first_releases = self.path / "checkpoint.previous"
        candidates = [self.checkpoint, first_releases, *reversed(self.earlier())]
        return self.chosen or next(filter(Path.exists, candidates), self.checkpoint)

    def earlier(self) -> list[Path]:
        """Returns the kept checkpoints before the latest, oldest first."""
        found = [p for p in self.path.glob(f"{_EARLIER}/*") if _EARLIER_NAME.fullmatch(p.name)]
        return sorted(found, key=_serial)

    def has_checkpoint(self) -> bool:
        return self.source.exists()

    def lock(self) -> None:
        """Claims the folder, which must exist, until this object or its process is gone."""
        if self._lock is not None:
            return
        lock = filelock.FileLock(self.path / "run.lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ConfigurationError(
                f"Another run is using {self.path}. Stop that run, or choose another --out."
            ) from None
        except OSError as error:
            raise ConfigurationError(f"Cannot write to {self.path}: {error.strerror}.") from error
        self._lock = lock

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def read(self) -> Run:
        file = self.source / _RUN_FILE
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            if stored["format_version"] <= FORMAT_VERSION:
                # Before version 3, a run that does not mention these had neither.
                unscaled = {"normalize": False, "scale_rewards": False}
                return msgspec.convert(stored | {"settings": unscaled | stored["settings"]}, Run)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigurationError(
                f"{self.source} is not a checkpoint of `external-env train` "
                f"({type(error).__name__}: {error}). Choose another folder."
            ) from error
        raise ConfigurationError(
            f"{file} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade external-env."
        )

    def start(self, run: Run) -> None:
        """Makes and locks the folder, and sets the metrics back to what the checkpoint has seen."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            was_locked = self._lock is not None
            self.lock()
            if not was_locked and self.has_checkpoint():
                raise ConfigurationError(f"{self.path} holds another run. Choose another --out.")
            with self.metrics.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(column.name for column in dataclasses.fields(Row))
                writer.writerows(map(dataclasses.astuple, run.history))
        except OSError as error:
            raise ConfigurationError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def append(self, row: Row) -> None:
        with self.metrics.open("a", newline="") as file:
            csv.writer(file).writerow(dataclasses.astuple(row))

    def save(self, run: Run, save_algorithm: Callable[[str], object], keep: int = KEEP) -> None:
        """Replaces the checkpoint only once the new one is whole and on the disk.

        Args:
            keep: How many checkpoints remain, the new one included.
        """
        with self.draft(run, save_algorithm) as partial:
            self._set_aside(self.path / "checkpoint.previous")
            self._set_aside(self.checkpoint)
            partial.rename(self.checkpoint)
            _sync(self.path)
            self.chosen = None
            for old in self.earlier()[::-1][keep - 1 :]:
                shutil.rmtree(old.rename(partial))  # Half a checkpoint never has a proper name.

    @contextmanager
    def draft(self, run: Run, save_algorithm: Callable[[str], object]) -> Iterator[Path]:
        """Yields a whole checkpoint that is on the disk. It is deleted unless it is renamed."""
        partial = self.path / "checkpoint.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            save_algorithm(str(partial))
            stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
            (partial / _RUN_FILE).write_text(json.dumps(stored), encoding="utf-8")
            _sync(*partial.rglob("*"), partial)
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def keep_as_best(self, draft: Path) -> None:
        replaced = self.path / "best.replaced"
        shutil.rmtree(replaced, ignore_errors=True)
        if self.best.exists():
            self.best.rename(replaced)
        draft.rename(self.best)
        _sync(self.path)
        shutil.rmtree(replaced, ignore_errors=True)

    def _set_aside(self, checkpoint: Path) -> None:
        if not checkpoint.exists():
            return
        try:
            steps = RunFolder(self.path, checkpoint).read().history[-1].steps
        except ConfigurationError:  # A damaged checkpoint must not stand in a rollback's way.
            steps = 0
        serial = max(map(_serial, self.earlier()), default=0) + 1
        (self.path / _EARLIER).mkdir(exist_ok=True)
        checkpoint.rename(self.path / _EARLIER / f"{serial:06}-steps-{steps}")
        _sync(self.path / _EARLIER)


def _serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def _sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
