"""Stops a run whose program has failed on a remote runner."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from external_env._loading import failure_key
from external_env._ray import store
from external_env.errors import ProgramFailed, ServingFailed
from external_env.training.settings import Settings

_POLL_S = 0.25


@contextmanager
def stopped_by_remote_programs(
    algo: Any, settings: Settings, interrupted: threading.Event
) -> Iterator[None]:
    """Sets ``interrupted`` when a runner reports a failure, and raises that after the block."""
    if settings.command is None or not settings.runners:
        yield
        return
    key, done, reports = failure_key(algo.config.env_config), threading.Event(), list[str]()

    def watch() -> None:
        while not (reports or done.wait(_POLL_S)):
            if report := store.get(key):
                reports.append(report.decode())
                interrupted.set()

    watcher = threading.Thread(target=watch, name="external-env: programs", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    if reports:
        raise ServingFailed(f"A runner's program has failed: {reports[0]}") from ProgramFailed(
            reports[0]
        )
