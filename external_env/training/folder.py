"""What a training run leaves on disk, and how it is read back."""

import csv
import dataclasses
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import msgspec

from external_env._messages import describe
from external_env._storage import checkpoints
from external_env._storage.checkpoints import EARLIER, LATEST, RUN_FILE, SET_ASIDE
from external_env._storage.files import atomic_write, require_version, sync
from external_env.errors import ConfigurationError
from external_env.training.record import Row, Run
from external_env.training.settings import FIXED

FORMAT_VERSION = 3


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
        if (path / RUN_FILE).is_file():
            return cls(checkpoints.run_of(path) if path.parent.name == EARLIER else path, path)
        raise ConfigurationError(f"There is no run to resume in {path}: it has no checkpoint.")

    @property
    def checkpoint(self) -> Path:
        return self.path / LATEST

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
        """The checkpoint to go on from."""
        return self.chosen or next(iter(checkpoints.checkpoints_of(self.path)), self.checkpoint)

    def earlier(self) -> list[Path]:
        return checkpoints.earlier_checkpoints(self.path)

    def has_checkpoint(self) -> bool:
        return self.source.exists()

    def lock(self) -> None:
        """Claims the folder, which must exist, until ``unlock`` or the end of the process."""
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
        file = self.source / RUN_FILE
        try:
            stored = json.loads(file.read_bytes())
            require_version(file, stored["format_version"], FORMAT_VERSION)
            # Before version 3, a run that does not mention these had neither.
            unscaled = {"normalize": False, "scale_rewards": False}
            return msgspec.convert(stored | {"settings": unscaled | stored["settings"]}, Run)
        except ConfigurationError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            if file.exists():
                raise checkpoints.not_whole(self.source, f"{RUN_FILE} is damaged") from error
            raise ConfigurationError(
                f"{self.source} is not a checkpoint of `external-env train` ({describe(error)}). "
                "Choose another folder."
            ) from error

    def best_return(self) -> float | None:
        """Returns the evaluation of ``best``, which may come from steps that were rolled back."""
        with suppress(ConfigurationError):
            best = RunFolder(self.path, self.best).read()
            # Before format 3, only the run's later checkpoints hold this one's evaluation.
            own = dict(best.evaluations).get(best.steps)
            return dict(self.read().evaluations).get(best.steps) if own is None else own
        return None

    def start(self, run: Run, source: "RunFolder | None") -> None:
        """Makes and locks the folder, and sets the metrics back to what the checkpoint has seen."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            was_locked = self._lock is not None
            self.lock()
            if not was_locked and self.has_checkpoint():
                raise ConfigurationError(f"{self.path} holds another run. Choose another --out.")
            header = [column.name for column in dataclasses.fields(Row)]
            rows = (source and source._rows_up_to(run)) or map(dataclasses.astuple, run.history)  # noqa: SLF001
            csv.writer(text := io.StringIO()).writerows([header, *rows])
            with atomic_write(self.metrics) as file:
                file.write(text.getvalue().encode())
        except OSError as error:
            raise ConfigurationError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def append(self, row: Row) -> None:
        with self.metrics.open("a", newline="") as file:
            csv.writer(file).writerow(dataclasses.astuple(row))

    def save(self, run: Run, save_algorithm: Callable[[str], object]) -> None:
        """Replaces the checkpoint only once the new one is whole and on the disk."""
        with self.draft(run, save_algorithm) as partial:
            self._set_aside(self.path / SET_ASIDE)
            self._set_aside(self.checkpoint)
            partial.rename(self.checkpoint)
            sync(self.path)
            self.chosen = None
            for old in self.earlier()[::-1][run.settings.keep - 1 :]:
                shutil.rmtree(old.rename(partial))  # Half a checkpoint never has a proper name.

    @contextmanager
    def draft(self, run: Run, save_algorithm: Callable[[str], object]) -> Iterator[Path]:
        """Yields a whole checkpoint that is on the disk. It is deleted unless it is renamed."""
        partial = self.path / "checkpoint.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            save_algorithm(str(partial))
            sync(*partial.rglob("*"))
            _write_run(run, partial)
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def keep_as_best(self, draft: Path, run: Run) -> None:
        """Takes the run as it is now, with the draft's own evaluation."""
        _write_run(run, draft)
        replaced = self.path / "best.replaced"
        shutil.rmtree(replaced, ignore_errors=True)
        if self.best.exists():
            self.best.rename(replaced)
        draft.rename(self.best)
        sync(self.path)
        shutil.rmtree(replaced, ignore_errors=True)

    def _rows_up_to(self, run: Run) -> list[list[str]] | None:
        """Returns the metrics file's rows, if it has that of the run's last iteration."""
        last = ["" if each is None else str(each) for each in dataclasses.astuple(run.history[-1])]
        with suppress(OSError, ValueError, csv.Error), self.metrics.open(newline="") as file:
            rows = list(csv.reader(file))
            return rows[1 : rows.index(last) + 1]
        return None

    def _set_aside(self, checkpoint: Path) -> None:
        if not checkpoint.exists():
            return
        try:
            steps = RunFolder(self.path, checkpoint).read().steps
        except ConfigurationError:  # A damaged checkpoint must not stand in a rollback's way.
            steps = 0
        serial = max(map(checkpoints.serial_of, self.earlier()), default=0) + 1
        (self.path / EARLIER).mkdir(exist_ok=True)
        checkpoint.rename(self.path / EARLIER / f"{serial:06}-steps-{steps}")
        sync(self.path / EARLIER)


def _write_run(run: Run, checkpoint: Path) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
    stored["settings"] = {name: each for name, each in stored["settings"].items() if name in FIXED}
    stored[checkpoints.DIGESTS] = checkpoints.digests(checkpoint)
    with atomic_write(checkpoint / RUN_FILE) as file:
        file.write(json.dumps(stored).encode())
    sync(checkpoint)
