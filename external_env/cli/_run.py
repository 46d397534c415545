"""What a training run leaves on disk, and how it is read back."""

import csv
import dataclasses
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from external_env.errors import ConfigurationError

FORMAT_VERSION = 1
SERVER = "server"
_RUN_FILE = "external_env_run.json"


@dataclass(frozen=True)
class Settings:
    """What cannot change when a run is resumed."""

    algo: str = "pg"
    serving: str = "simple"
    env: str | None = "CartPole-v1"
    """``None`` if the serving env has a simulator of its own."""
    stack: str = "new"
    seed: int = 0
    runners: int = 0
    aggregators: int = 0
    spaces: dict[str, Any] | None = None
    """If set, the env is a server with these, and ``serving`` is ``SERVER``."""

    def describe(self) -> str:
        task = self.serving if self.env is None else f"{self.env} ({self.serving})"
        return f"{self.algo.upper()} on {task}, {self.stack} API stack"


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


@dataclass(frozen=True)
class RunFolder:
    """``checkpoint`` is an RLlib checkpoint with one more file, which holds the ``Run``."""

    path: Path

    @classmethod
    def containing(cls, path: Path) -> "RunFolder":
        """Takes a run's folder or its checkpoint."""
        path = path.absolute()
        for folder in cls(path), cls(path.parent):
            if folder.has_checkpoint() and path in (folder.path, folder.checkpoint):
                return folder
        raise ConfigurationError(f"There is no run to resume in {path}: it has no checkpoint.")

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def curve(self) -> Path:
        return self.path / "learning_curve.png"

    @property
    def _previous(self) -> Path:
        return self.path / "checkpoint.previous"

    def has_checkpoint(self) -> bool:
        if self._previous.is_dir() and not self.checkpoint.exists():  # Killed in mid-swap.
            self._previous.rename(self.checkpoint)
        return self.checkpoint.exists()

    def read(self) -> Run:
        file = self.checkpoint / _RUN_FILE
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            if stored["format_version"] <= FORMAT_VERSION:
                history = [Row(**row) for row in stored["history"]]
                return Run(Settings(**stored["settings"]), history, stored["recent_returns"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigurationError(
                f"{self.checkpoint} is not a checkpoint of `external-env train` "
                f"({type(error).__name__}: {error}). Choose another folder."
            ) from error
        raise ConfigurationError(
            f"{file} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade external-env."
        )

    def start(self, run: Run) -> None:
        """Makes the folder, and sets the metrics back to what the checkpoint has seen."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.metrics.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(column.name for column in dataclasses.fields(Row))
                writer.writerows(map(dataclasses.astuple, run.history))
        except OSError as error:
            raise ConfigurationError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def append(self, row: Row) -> None:
        with self.metrics.open("a", newline="") as file:
            csv.writer(file).writerow(dataclasses.astuple(row))

    def save(self, run: Run, save_algorithm: Callable[[str], object]) -> None:
        """Replaces the checkpoint only once the new one is whole."""
        partial = self.path / "checkpoint.partial"
        for leftover in partial, self._previous:
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        save_algorithm(str(partial))
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
        (partial / _RUN_FILE).write_text(json.dumps(stored), encoding="utf-8")
        if self.checkpoint.exists():
            self.checkpoint.rename(self._previous)
        partial.rename(self.checkpoint)
        shutil.rmtree(self._previous, ignore_errors=True)
