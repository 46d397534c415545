"""Writes a run's events for TensorBoard."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from external_env.rllib.algorithms.figures import learner_statistics
from external_env.rllib.runners.progress import Progress
from external_env.training.record import Row, Run

_SECONDS_BETWEEN_FLUSHES = 2.0


class Events:
    """A full disk loses some events, and a new file begins once there is room.

    It writes on the caller's thread. ``SummaryWriter``'s own thread dies on a full disk, and then
    its caller blocks for ever.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._flushed = -math.inf

    def add_iteration(
        self, run: Run, before: Row, progress: Progress, result: Mapping[str, Any]
    ) -> None:
        now = run.history[-1]
        whose = "logged_" * (run.logged_share == 1)
        scalars: dict[str, Any] = {
            f"episodes/{whose}mean_return": now.mean_return,
            "episodes/count": now.episodes,
            "episodes/logged_share": run.logged_share,
            "speed/steps_per_second": (now.steps - before.steps)
            / max(now.seconds - before.seconds, 0.01),
        }
        scalars |= {
            f"info/{key}": total / count for key, (total, count) in progress.info_sums.items()
        }
        progress.info_sums.clear()
        for policy, path, value in learner_statistics(result):
            scalars["/".join(["learner", *[policy] * (policy != "default_policy"), *path])] = value
        self.add(now.steps, scalars)

    def add(self, steps: int, scalars: Mapping[str, Any]) -> None:
        try:
            if self._writer is None:
                self._begin_file(steps)
            for name, value in scalars.items():
                if isinstance(value, int | float | np.number) and math.isfinite(value):
                    summary = scalar(name, float(value))
                    self._writer.write_event(
                        Event(wall_time=time.time(), step=steps, summary=summary)
                    )
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._flushed = time.monotonic()
                self._writer.flush()
        except OSError:
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(OSError):
                writer.close()

    def _begin_file(self, steps: int) -> None:
        self._folder.mkdir(exist_ok=True)
        suffix = f".{time.time_ns()}"
        self._writer = EventsWriter(str(self._folder / "events"), suffix)
        # This makes TensorBoard drop the later steps of a run that has been rolled back.
        self._writer.write_event(Event(step=steps, session_log=SessionLog(status=SessionLog.START)))
