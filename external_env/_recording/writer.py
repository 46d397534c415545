"""Writes an env's steps as they happen. Every file is whole, or not there."""

import atexit
import itertools
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet

from external_env._core import space_format
from external_env._core.collector import Collector
from external_env._core.records import Fragment
from external_env._core.spaces import Spaces
from external_env._recording import reader, table
from external_env.errors import ConfigurationError, RecordingFailed

_BYTES_IN_A_FILE = 2**25
_MOST_STEPS_IN_A_FILE = 50_000


class ParquetRecorder:
    """Takes the steps out of a collector, on a thread that starts with the env's first call."""

    def __init__(
        self, folder: str | os.PathLike[str], collector: Collector, interval_s: float
    ) -> None:
        self._folder, self._collector = Path(folder).absolute(), collector
        self._spaces, self._interval_s = collector.episodes.spaces, interval_s
        _prepare(self._folder, self._spaces)
        step_bytes = max(
            sum(leaf.size * leaf.dtype.itemsize for leaf in layouts.observation.leaves)
            for layouts in self._spaces.layouts.values()
        )
        self.steps_per_file = max(1, min(_MOST_STEPS_IN_A_FILE, _BYTES_IN_A_FILE // step_bytes))
        # Sorted by name, each writer's files come together and in order.
        self._name = time.strftime("%Y%m%dT%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:12]
        self._files = itertools.count()
        self._unwritten: list[Fragment] = []
        self._has_failed = self._is_closed = False
        self._writing, self._is_due = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def check(self) -> None:
        if self._thread is None:
            self._start()
        if self._has_failed:
            self.flush()

    def wake(self) -> None:
        self._is_due.set()

    def close(self) -> None:
        """May be called again after a failure, once there is room."""
        self._is_closed = True
        self._is_due.set()
        if self._thread is not None:
            self._thread.join()
            atexit.unregister(self.close)
        self.flush()

    def _start(self) -> None:
        with self._writing:
            if self._thread is None and not self._is_closed:
                thread = threading.Thread(
                    target=self._run, name="external-env: recorder", daemon=True
                )
                thread.start()
                self._thread = thread
                atexit.register(self.close)

    def _run(self) -> None:
        while not self._is_closed:
            self._is_due.wait(self._interval_s)
            self._is_due.clear()
            with suppress(RecordingFailed):  # The next call hears of it.
                self.flush()

    def flush(self) -> None:
        with self._writing:
            try:
                self._write_unwritten()  # What an earlier attempt left.
                self._unwritten = self._collector.take_unrecorded()
                self._write_unwritten()
                self._has_failed = False
            except Exception as error:
                self._has_failed = True
                count = sum(fragment.size for fragment in self._unwritten)
                raise RecordingFailed(
                    f"Cannot write to the recording in {self._folder}: {error}. "
                    f"{count:,} steps are kept in memory, and calls refused, until it works."
                ) from error

    def _write_unwritten(self) -> None:
        if not self._unwritten:
            return
        # Readers of Parquet folders pass over a name that begins with a dot.
        partial = self._folder / f".{self._name}.partial"
        try:
            with partial.open("wb") as file:
                steps = table.to_table(self._spaces, self._unwritten, self._name[-12:])
                pyarrow.parquet.write_table(steps, file)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._folder / f"{self._name}-{next(self._files):08}.parquet")
        finally:
            partial.unlink(missing_ok=True)
        self._unwritten = []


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
