"""Writes an env's steps as they happen. Every file is whole, or not there."""

import atexit
import dataclasses
import itertools
import math
import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet

from external_env._recording import reader, table
from external_env.core import space_format, values
from external_env.core.records import End, Episode, Event, Exit, Step
from external_env.core.spaces import Spaces
from external_env.errors import ConfigurationError, RecordingFailed

_BYTES_IN_A_FILE = 2**25
_MOST_STEPS_IN_A_FILE = 50_000


class Recorder:
    """A ``broker.Witness``. Its thread starts with the first step."""

    def __init__(self, folder: str | os.PathLike[str], spaces: Spaces, interval_s: float) -> None:
        self._folder, self._spaces, self._interval_s = Path(folder).absolute(), spaces, interval_s
        _prepare(self._folder, spaces)
        numbers = max(
            sum(math.prod(leaf.shape or ()) for leaf in values.leaves(pair.observation))
            for pair in spaces.pairs.values()
        )
        self._enough = max(1, min(_MOST_STEPS_IN_A_FILE, _BYTES_IN_A_FILE // (4 * numbers + 1)))
        # Sorted by name, each writer's files come together and in order.
        self._name = time.strftime("%Y%m%dT%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:12]
        self._files, self._episodes = itertools.count(), itertools.count()
        self._ids: dict[Episode, str] = {}
        self._rows: list[tuple[str, Step]] = []
        self._failure: Exception | None = None
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._is_due, self._is_closed = threading.Event(), False
        self._thread: threading.Thread | None = None

    def admit(self) -> None:
        """Refuses a call while steps cannot be written, and slows one that outruns the disk."""
        if self._failure is not None or len(self._rows) >= 3 * self._enough:
            self._flush()

    def note(self, events: Sequence[Event]) -> None:
        with self._adding:
            for event in events:
                if isinstance(event, End):
                    self._ids.pop(event.episode, None)
                    continue
                if event.episode not in self._ids:
                    self._ids[event.episode] = self._new_id(event.episode)
                self._rows += [(self._ids[event.episode], step) for step in event.released]
                if isinstance(event, Exit) and event.completed is None:
                    self._mark_last_step(event)
        if self._thread is None and not self._is_closed:
            self._thread = threading.Thread(
                target=self._run, name="external-env: recorder", daemon=True
            )
            self._thread.start()
            atexit.register(self.close)
        if len(self._rows) >= self._enough:
            self._is_due.set()

    def close(self) -> None:
        """May be called again after a failure, once there is room."""
        self._is_closed = True
        self._is_due.set()
        if self._thread is not None:
            self._thread.join()
            atexit.unregister(self.close)
        self._flush()

    def _new_id(self, episode: Episode) -> str:
        """The caller's id may come again, so it only follows one that does not."""
        own = str(episode.id).encode(errors="backslashreplace").decode()
        return f"{self._name[-12:]}-{next(self._episodes)}:{own}"

    def _mark_last_step(self, exit_: Exit) -> None:
        for i in reversed(range(len(self._rows))):
            eps_id, step = self._rows[i]
            if step.episode is exit_.episode and step.agent == exit_.agent:
                self._rows[i] = eps_id, dataclasses.replace(step, ending=exit_.ending)
                return

    def _run(self) -> None:
        while not self._is_closed:
            self._is_due.wait(self._interval_s)
            self._is_due.clear()
            with suppress(RecordingFailed):  # The next call hears of it.
                self._flush()

    def _flush(self) -> None:
        with self._writing:
            with self._adding:
                rows, self._rows = self._rows, []
            try:
                if rows:
                    self._write(rows)
                self._failure = None
            except Exception as error:
                with self._adding:
                    self._rows[:0], self._failure = rows, error
                raise RecordingFailed(
                    f"Cannot write to the recording in {self._folder}: {error}. "
                    f"{len(rows):,} steps are kept in memory, and calls refused, until it works."
                ) from error

    def _write(self, rows: list[tuple[str, Step]]) -> None:
        # Readers of Parquet folders pass over a name that begins with a dot.
        partial = self._folder / f".{self._name}.partial"
        try:
            with partial.open("wb") as file:
                pyarrow.parquet.write_table(table.to_table(self._spaces, rows), file)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._folder / f"{self._name}-{next(self._files):08}.parquet")
        finally:
            partial.unlink(missing_ok=True)


def _prepare(folder: Path, spaces: Spaces) -> None:
    described = space_format.to_json(spaces)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot record to {folder}: {error.strerror}.") from error
    for file in reader.files_in(folder)[:1]:
        if space_format.to_json(reader.spaces_in(file)) != described:
            raise ConfigurationError(
                f"{folder} holds a recording with other spaces. Choose another."
            )
