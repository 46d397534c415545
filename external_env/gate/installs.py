"""One live side: runs checks in an interpreter, and starts over whenever a check takes it down."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from external_env.gate.catalogue import PYTEST, PYTEST_LIMIT_S, Check
from external_env.gate.process import Worker, WorkerLost
from external_env.gate.results import CheckResult, CheckStatus, GateError, Side

_IMPORT_LIMIT_S = 300.0


class Install:
    """Use from one thread at a time; ``abort`` alone may come from another.

    Args:
        packages: A folder made by ``copy_our_packages``.
        limit_s: For every check, in place of its own.
    """

    def __init__(
        self, python: Path, log: Path, packages: Path, framework: str, limit_s: float | None
    ) -> None:
        self._python, self._packages = python, packages
        self._framework, self._limit_s = framework, limit_s
        self._log = log
        self._worker: Worker | None = None
        self._is_aborted = False

    def describe(self, spec: str) -> Side:
        """Raises ``GateError`` if the install is broken."""
        self._log.write_bytes(b"")
        try:
            return Side(spec, self._start())
        except WorkerLost as lost:
            raise GateError(f"The install at {self._python} is broken: {lost}") from None

    def run(self, check: Check, **options: Any) -> CheckResult:
        try:
            if self._worker is None:
                self._start()
            assert self._worker is not None
            self._worker.send(do="check", check_id=check.id, **options)
            return msgspec.convert(
                self._worker.receive(self._limit_s or check.limit_s)["result"], CheckResult
            )
        except WorkerLost as lost:
            self._worker = None
            return lost.result

    def run_tests(
        self, paths: Sequence[str], only: Sequence[str], on_progress: Callable[[str], object]
    ) -> dict[str, CheckResult]:
        """Runs the tests in a new process, since a ``conftest.py`` may need to precede Ray."""
        self.close()
        results: dict[str, CheckResult] = {}
        while PYTEST not in results:
            worker, running = self._spawn(Path.cwd()), PYTEST
            worker.send(do="pytest", paths=paths, only=only, done=list(results))
            try:
                while PYTEST not in results:
                    # Collection imports the user's modules, and Ray with them.
                    limit_s = (running != PYTEST and self._limit_s) or PYTEST_LIMIT_S
                    message = worker.receive(limit_s)
                    running = message.get("started", PYTEST)
                    if "ended" in message:
                        results[message["ended"]] = msgspec.convert(message["result"], CheckResult)
                    else:
                        on_progress(running)
            except WorkerLost as lost:
                results[running] = lost.result
            self.close()
        return results

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def abort(self) -> None:
        self._is_aborted = True
        if (worker := self._worker) is not None:
            worker.kill()

    def _start(self) -> dict[str, str]:
        worker = self._spawn(self._packages)
        worker.send(do="hello", framework=self._framework)
        reply = worker.receive(_IMPORT_LIMIT_S)
        if "broken" in reply:
            self.close()
            hint = (
                " Install the extra tf2."
                if "No module named 'tensorflow'" in reply["broken"]
                else ""
            )
            raise WorkerLost(CheckStatus.ERROR, f"{reply['broken']}.{hint}")
        return dict(reply["packages"])

    def _spawn(self, cwd: Path) -> Worker:
        if self._is_aborted:
            raise GateError("The run was interrupted.")
        self._worker = Worker(self._python, self._packages, cwd, self._log)
        return self._worker
