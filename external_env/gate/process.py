"""A worker in another interpreter, which may hang or die at any moment."""

import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from external_env.gate.results import CheckResult, CheckStatus, GateError

_PACKAGES = ("external_env", "serving_adapters", "mock_envs")
_EXIT_TIMEOUT_S = 20.0


class WorkerLost(Exception):
    """The worker gave no answer, and has been killed."""

    def __init__(self, status: CheckStatus, detail: str) -> None:
        super().__init__(detail)
        self.result = CheckResult(status, detail)


def copy_our_packages(folder: Path) -> None:
    """Both sides run this release's code from here, and need not have it installed."""
    for name in _PACKAGES:
        shutil.copytree(str(resources.files(name)), folder / name)
    write_our_record(folder)


def write_our_record(folder: Path) -> None:
    """Makes this release count as installed in a folder on the search path."""
    ours = metadata.distribution("external-env")
    extras = "".join(f"Provides-Extra: {e}\n" for e in ours.metadata.get_all("Provides-Extra", []))
    info = folder / f"external_env-{ours.version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: external-env\nVersion: {ours.version}\n{extras}"
    )
    (info / "RECORD").write_text("")
    (info / "entry_points.txt").write_text(ours.read_text("entry_points.txt") or "")


class Worker:
    """Speaks JSON lines with ``worker.serve_requests``. All other output goes to ``log``."""

    def __init__(
        self,
        python: Path,
        packages: Path,
        cwd: Path,
        log: Path,
        module: str = "external_env.gate.worker",
    ) -> None:
        search_path = [str(packages), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {"OMP_NUM_THREADS": "1", "TF_USE_LEGACY_KERAS": "1"} | dict(os.environ)
        variables |= {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONDONTWRITEBYTECODE": "1"}
        try:
            with log.open("ab") as output:
                self._process = subprocess.Popen(
                    [python, "-m", module],
                    cwd=cwd,
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    start_new_session=True,  # So that all it starts can be killed with it.
                )
        except OSError as error:
            raise GateError(f"Cannot run {python}: {error.strerror}.") from error
        self._log = log
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, **request: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # It has died, as receive() will find.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, limit_s: float) -> dict[str, Any]:
        try:
            message = self._messages.get(timeout=limit_s)
        except queue.Empty:
            with suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGABRT)  # It logs every thread's stack.
            self.close()
            detail = f"no result after {limit_s:g} s; {self._log.name} shows where it hung"
            raise WorkerLost(CheckStatus.TIMED_OUT, detail) from None
        if message is None:
            status = self.close()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise WorkerLost(
                CheckStatus.ERROR, f"the process ended with {how}; see {self._log.name}"
            )
        return message

    def close(self) -> int:
        """Lets it finish, and returns its exit status."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self.kill()
        return self._process.wait()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # Start-up scripts may print before the worker has taken the stream for itself.
                if line.startswith(b'{"gate": '):
                    with suppress(ValueError):  # Cut short by its death.
                        self._messages.put(json.loads(line)["gate"])
        self._messages.put(None)
