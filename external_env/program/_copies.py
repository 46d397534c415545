"""Keeps the copies of a program running, and reports those that fail."""

import logging
import selectors
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from external_env.errors import ProgramFailed
from external_env.net.server.hosting import Guest, HostServer, handler_of
from external_env.program._output import ProgramOutput
from external_env.program._process import ProgramCommand, ProgramProcess, how_it_ended

SEEDS = 2**31
# This is odd, so no seed comes twice. As it is SEEDS over the golden ratio, the seeds also stay
# clear of those of an env whose own seed is near, such as the next runner's.
_SEED_STRIDE = 1_327_217_885
MOST_FAILURES = 3
# A start that has lasted so long shows that the program works, however it then ends.
_PROVEN_S = 600.0
_POLL_S = 0.05

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProgramPlan:
    command: ProgramCommand
    seed: int
    copies: int
    config: str
    timeout_s: float
    output_to: Path | None


@dataclass(eq=False)
class _Copy:
    number: int
    starts: int
    """How often this copy was started before."""
    failures: int
    """How many of those starts have failed in a row."""
    seed: int
    guest: Guest
    process: ProgramProcess
    silence: str | None = None
    """Why it is being stopped, if it has made no call for too long."""


class Copies:
    """``run`` does all the work, on one thread. The other methods are for any thread."""

    def __init__(self, plan: ProgramPlan, server: HostServer) -> None:
        self._plan, self._server, self._handler = plan, server, handler_of(server)
        self._running: dict[int, _Copy] = {}
        self._latest: _Copy | None = None
        self._is_stopping, self._is_idle = False, threading.Event()
        self._is_idle.set()

    def run(self, is_closed: Callable[[], bool]) -> None:
        """Returns once the env is closed and no process is left.

        Raises:
            ProgramFailed: A program has failed, and during training it has done so repeatedly.
        """
        self._is_idle.clear()
        with selectors.DefaultSelector() as self._selector:
            try:
                for number in range(self._plan.copies):
                    if not (self._is_stopping or is_closed()):
                        self._start(number, starts=0, failures=0)
                while not (self._is_stopping or is_closed()):
                    for copy in self._wait():
                        self._replace(copy, is_closed)
                    self._stop_silent()
            finally:
                self._stop_all()
                self._is_idle.set()

    def stop(self, patience_s: float) -> None:
        self._is_stopping = True
        for copy in list(self._running.values()):
            copy.process.ask_to_stop()
        self._is_idle.wait(patience_s)

    def latest_output(self) -> list[str]:
        return self._latest.process.output.tail if self._latest else []

    def _start(self, number: int, starts: int, failures: int) -> None:
        plan, guest = self._plan, self._handler.invite(number)
        seed = (plan.seed + _SEED_STRIDE * (number + plan.copies * starts)) % SEEDS
        variables = {
            "EXTERNAL_ENV_ADDRESS": self._server.address,
            "EXTERNAL_ENV_TOKEN": guest.token,
            "EXTERNAL_ENV_SEED": str(seed),
            "EXTERNAL_ENV_CONFIG": plan.config,
        }
        file = plan.output_to / f"copy-{number}.log" if plan.output_to else None
        output = ProgramOutput(file, guest.token)
        output.note(f"Starting {plan.command} with the seed {seed}.")
        try:
            process = ProgramProcess(plan.command, variables, output)
        except OSError as error:
            raise ProgramFailed(f"Cannot start `{plan.command}`: {error}") from None
        self._latest = self._running[number] = copy = _Copy(
            number, starts, failures, seed, guest, process
        )
        for descriptor in process.output_fd, process.status_fd:
            self._selector.register(descriptor, selectors.EVENT_READ, copy)

    def _wait(self) -> list[_Copy]:
        """Reads output for a moment. Returns the copies that have ended."""
        ended = []
        for key, _ in self._selector.select(_POLL_S):
            if key.fd == key.data.process.status_fd:
                ended.append(key.data)
            else:
                key.data.process.read_output()
        return ended

    def _finish(self, copy: _Copy) -> int | str:
        del self._running[copy.number]
        for descriptor in copy.process.output_fd, copy.process.status_fd:
            self._selector.unregister(descriptor)
        status = copy.process.finish()
        copy.process.output.note(f"The program {how_it_ended(status)}.")
        return status

    def _replace(self, copy: _Copy, is_closed: Callable[[], bool]) -> None:
        status = self._finish(copy)
        if self._is_stopping or is_closed():
            return
        failures = 0
        if copy.silence or status != 0 or not copy.guest.has_acted:
            is_proven = time.monotonic() - copy.process.started_at > _PROVEN_S
            failures = 1 if is_proven and copy.guest.has_acted else copy.failures + 1
            if not self._handler.is_training:
                raise ProgramFailed(self._report(copy, status, ""))
            if failures == MOST_FAILURES:
                consequence = f" It has failed {failures} times in a row, so the run stops."
                raise ProgramFailed(self._report(copy, status, consequence))
            _log.warning("%s", self._report(copy, status, " It is started again with a new seed."))
        self._handler.dismiss(copy.guest)
        self._start(copy.number, copy.starts + 1, failures)

    def _stop_silent(self) -> None:
        limit_s = self._plan.timeout_s
        for copy in self._running.values():
            if copy.silence is None and copy.guest.silent_s > limit_s:
                what = (
                    "made no valid call for" if copy.guest.has_connected else "did not connect in"
                )
                copy.silence = f"{what} {limit_s:g} s, so it was stopped. It "
                copy.process.ask_to_stop()

    def _stop_all(self) -> None:
        for copy in self._running.values():
            copy.process.ask_to_stop()
        while self._running:
            for copy in self._wait():
                self._finish(copy)

    def _report(self, copy: _Copy, status: int | str, consequence: str) -> str:
        guest, output = copy.guest, copy.process.output
        which = f"copy {copy.number}, " * (self._plan.copies > 1)
        what = f"{copy.silence or ''}{how_it_ended(status)}"
        if not (copy.silence or guest.has_acted or isinstance(status, str)):
            what += " before its first action" if guest.has_connected else " before it connected"
        lines = [f"`{self._plan.command}` ({which}seed {copy.seed}) {what}.{consequence}"]
        if not guest.has_connected and (copy.silence or status == 0):
            lines.append("It must connect to EXTERNAL_ENV_ADDRESS, with EXTERNAL_ENV_TOKEN.")
        if copy.silence:
            lines.append("If it is only slow, raise --program-timeout (timeout_s in Python).")
        if guest.last_refusal:
            lines.append(f"The server last refused this: {guest.last_refusal}")
        if not output.tail:
            return "\n".join([*lines, "It printed nothing."])
        where = f", which is in {output.file}," if output.file else ""
        return "\n".join(
            [*lines, f"Its output{where} ends with:", *(f"  {s}" for s in output.tail)]
        )
