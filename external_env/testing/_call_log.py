"""Writes down every call that a serving env makes, in order."""

import copy
import itertools
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from external_env._core.hooks import RemoteCaller
from external_env._messages import brief
from external_env.errors import ActionTimeout, EnvClosed

# A loop may well tidy up its open episodes after close(), but not go on for ever.
_CALLS_TOLERATED_AFTER_CLOSE = 10_000

_PAUSE_S = 0.002

_DEFAULTS = {"training_enabled": True}
_NAMED = ("step", "multiagent_done_dict", "truncated_dict", "action_logp", "seed")

_order = itertools.count()


@dataclass(eq=False)
class Entry:
    """One call, with copies of its arguments. A call that is still waiting has no outcome."""

    name: str
    arguments: dict[str, Any]
    result: Any = None
    error: BaseException | None = None
    thread: int = field(default_factory=threading.get_ident)
    order: int = field(default_factory=_order.__next__)
    has_many_agents: bool = False
    location: str = ""
    """The file and line of the user's call."""

    def __str__(self) -> str:
        shown = [
            f"{name}={show(value)}" if isinstance(value, bool) or name in _NAMED else show(value)
            for name, value in self.arguments.items()
            if value is not None and name != "info" and value is not _DEFAULTS.get(name)
        ]
        call = f"{self.name}({', '.join(shown)})"
        if self.error is not None:
            return f"{call} raised {type(self.error).__name__}"
        return call if self.result is None else f"{call} -> {show(self.result)}"


def show(value: Any) -> str:
    """Short, and without NumPy's type names."""
    if isinstance(value, str) and len(value) == 32:
        return repr(f"{value[:6]}...")  # A generated episode id.
    if isinstance(value, dict) and len(value) <= 4:
        return "{" + ", ".join(f"{show(k)}: {show(v)}" for k, v in value.items()) + "}"
    if isinstance(value, float | np.floating):
        return f"{value:.6g}" if value % 1 else repr(float(value))
    if type(value) is list and len(value) <= 8:
        return "[" + ", ".join(map(show, value)) + "]"
    if isinstance(value, np.ndarray) and value.size <= 8 and value.dtype.kind == "f":
        return np.array2string(value, separator=", ", formatter={"float_kind": "{:g}".format})
    return brief(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(set(entries), key=lambda entry: entry.order)


def callers_location() -> str:
    """Returns the file and line from which this package was called."""
    frame = sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("external_env."):
        frame = frame.f_back
    # A function that was handed to a thread pool has no frame of the user's.
    if frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        return ""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Halt(SystemExit):
    """Gets past ``except Exception``, and ends a thread quietly."""


class CallFollower(Protocol):
    """Decides what a run's actions are, and when the run has gone on long enough."""

    def follow(self, entry: Entry, result: Any) -> Any:
        """Hears of a call that has succeeded, and returns the result that its caller gets."""

    @property
    def has_enough(self) -> bool: ...


class CallLog:
    """A ``CallHook``.

    It calls ``on_full`` when it has ``max_calls`` calls, or the control enough.
    """

    def __init__(self, max_calls: int, on_full: Callable[[], object]) -> None:
        self.control: CallFollower | None = None
        self.is_full = self.keeps_later_calls = False
        self.entries: list[Entry] = []
        self.refused_after_close: list[Entry] = []
        self.was_closed = False
        self._max_calls = max_calls
        self._on_full = on_full
        self._halted = False
        self._halted_threads: set[threading.Thread] = set()

    @property
    def ignores_close(self) -> bool:
        return len(self.refused_after_close) > _CALLS_TOLERATED_AFTER_CLOSE

    def on_close(self) -> None:
        self.was_closed = True

    def on_call(
        self,
        name: str,
        arguments: dict[str, Any],
        make: Callable[..., Any],
        has_many_agents: bool,
        caller: RemoteCaller | None = None,
    ) -> Any:
        if caller is None:
            self._stop_if_halted()
        entry = Entry(name, {key: _copy(value) for key, value in arguments.items()})
        entry.has_many_agents, entry.location = has_many_agents, callers_location()
        if caller is not None:
            entry.location, entry.thread = caller
        # How far a loop gets between the limit and close() depends on timing.
        is_kept = self.keeps_later_calls or not self.is_full
        if is_kept and len(self.entries) < 2 * self._max_calls:
            self.entries.append(entry)
        if len(self.entries) >= self._max_calls or (self.control and self.control.has_enough):
            self.is_full = True
            self._on_full()
            if not (self.keeps_later_calls or self.was_closed):
                time.sleep(_PAUSE_S)  # A busy loop can keep the closing thread waiting for the GIL.
        try:
            result = make(**arguments)
            if self.control is not None:
                result = self.control.follow(entry, result)
        except BaseException as error:
            entry.error = error
            if isinstance(error, EnvClosed):
                self.refused_after_close.append(entry)
            raise
        entry.result = _copy(result)
        return result

    def on_late_action(self, episode_id: Hashable) -> None:
        if self.is_full and not self.keeps_later_calls:
            return
        for entry in reversed(self.entries):
            asked = entry.arguments.get("observations") or [entry.arguments.get("episode_id")]
            if entry.name in ("get_action", "get_actions") and episode_id in asked:
                entry.error = entry.error or ActionTimeout("The action came too late.")
                return

    def halt(self) -> None:
        """Keeps a loop that ignores ``close()`` from spinning for the rest of the process."""
        self._halted = True

    def _stop_if_halted(self) -> None:
        if not (self._halted or self.ignores_close):
            return
        thread = threading.current_thread()
        if thread in self._halted_threads and thread.daemon:
            threading.Event().wait()  # It has swallowed even that, so it sleeps for good.
        if thread.name.startswith("external-env") or self.ignores_close:
            self._halted_threads.add(thread)
            raise Halt


def _copy(value: Any) -> Any:
    # An id may be any object that is equal only to itself, so only plain data is copied.
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    is_mutable = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return copy.deepcopy(value) if is_mutable else value
