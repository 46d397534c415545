"""Writes an env's steps as they happen. Every file is whole, or not there."""

import atexit
import logging
import os
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow.parquet

from external_env._core.collector import Collector
from external_env._core.records import Fragment, Trajectory
from external_env._recording import reader, table
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env._storage.files import atomic_write
from external_env.errors import ConfigurationError, RecordingFailed

_BYTES_IN_A_FILE = 2**25
_MOST_STEPS_IN_A_FILE = 50_000
# Where calls go on while nothing can be written, so many files' worth of steps stay in memory.
_FILES_KEPT = 4
# After so many files, each takes twice as many flushes as the one before, up to these limits.
_FILES_OF_ONE_FLUSH = 21
_MOST_FLUSHES_IN_A_FILE = 360
_BYTES_TO_REWRITE = 2**22

_log = logging.getLogger(__name__)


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
        self._number, self._flushes, self._file = -1, 0, self._folder
        self._latest: Any = None
        """The steps in the latest file, while it is small enough to be written again with more."""
        self._file_of: WeakKeyDictionary[Trajectory, Path] = WeakKeyDictionary()
        self._unwritten: deque[list[Fragment]] = deque()
        """The steps of each file that is still to be written."""
        self._status, self._is_closed = collector.recording, False
        self._writing, self._is_due = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def check(self) -> None:
        if self._thread is None:
            self._start()
        if self._status.problem and not self._status.is_optional:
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
        status = self._status
        with self._writing:
            try:
                if not status.is_optional:  # Otherwise the collector must never fill up.
                    self._write_unwritten()
                if fragments := self._collector.take_unrecorded():
                    self._unwritten.append(fragments)
                self._write_unwritten()
            except Exception as error:
                raise RecordingFailed(self._note_failure(error)) from error
            if status.problem and status.is_optional:
                _log.warning("The recording in %s is being written again.", self._folder)
            status.problem = None

    def _note_failure(self, error: Exception) -> str:
        status, count = self._status, sum(map(_count_steps, self._unwritten))
        while status.is_optional and count > _FILES_KEPT * self.steps_per_file:
            dropped = _count_steps(self._unwritten.popleft())
            status.steps_dropped += dropped
            count -= dropped
        calls = "serving goes on" if status.is_optional else "calls refused"
        outlook = f"are kept in memory, and {calls}, until it works"
        if status.is_optional and self._is_closed:
            count, outlook = count + status.steps_dropped, "are missing from it"
        problem = (
            f"Cannot write to the recording in {self._folder}: {error}. {count:,} steps {outlook}."
        )
        if status.is_optional and not status.problem:
            _log.error(problem)
        status.problem = problem
        return problem

    def _write_unwritten(self) -> None:
        while self._unwritten:
            self._write(self._unwritten[0])
            self._status.steps_written += _count_steps(self._unwritten.popleft())

    def _write(self, fragments: list[Fragment]) -> None:
        """If it raises, the same fragments can be written again without doubling a step."""
        prefix, late = self._name[-12:], dict[Path, list[Trajectory]]()
        for fragment in fragments:
            if (
                not fragment.size
                and (file := self._file_of.get(fragment.trajectory))
                and file.exists()
            ):
                late.setdefault(file, []).append(fragment.trajectory)
        for file, trajectories in late.items():
            steps = table.with_abandoned(
                pyarrow.parquet.ParquetFile(file).read(), trajectories, prefix
            )
            write_whole(steps, file)
            self._latest = steps if file == self._file and self._latest else self._latest
        if not (fragments := [each for each in fragments if each.size]):
            return
        policy = self._status.policy_name or f"the policy of the env that wrote {self._name}"
        steps, number = table.to_table(self._spaces, fragments, prefix, policy), self._number
        if self._has_room_for(steps):
            steps = pyarrow.concat_tables([self._latest.cast(steps.schema), steps])
        else:
            number += 1
        file = self._folder / f"{self._name}-{number:08}.parquet"
        write_whole(steps, file)
        self._flushes = 1 + self._flushes * (number == self._number)
        self._number, self._file = number, file
        self._latest = steps if steps.nbytes < _BYTES_TO_REWRITE else None
        self._file_of.update((each.trajectory, file) for each in fragments if each.ending is None)

    def _has_room_for(self, steps: Any) -> bool:
        """A long recording's steps join its latest file, so that a day makes a few dozen files."""
        most = min(2 ** min(self._number - _FILES_OF_ONE_FLUSH, 20), _MOST_FLUSHES_IN_A_FILE)
        if self._latest is None or self._flushes >= most or not self._file.exists():
            return False
        return bool(self._latest.nbytes + steps.nbytes < _BYTES_TO_REWRITE)


def write_whole(steps: Any, file: Path) -> None:
    with atomic_write(file) as opened:
        pyarrow.parquet.write_table(steps, opened, write_page_checksum=True)


def _count_steps(fragments: list[Fragment]) -> int:
    return sum(fragment.size for fragment in fragments)


def _prepare(folder: Path, spaces: Spaces) -> None:
    described = json_format.to_json(spaces)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot record to {folder}: {error.strerror}.") from error
    for file in reader.files_in(folder)[:1]:
        if json_format.to_json(reader.spaces_in(file)) != described:
            raise ConfigurationError(
                f"{folder} holds a recording with other spaces. Choose another."
            )
