"""Writes down every call that a serving env makes, in order."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._core.messages import brief
from external_env.errors import EnvClosed

# A loop may well tidy up its open episodes after close(), but not go on for ever.
_CALLS_TOLERATED_AFTER_CLOSE = 10_000

_DEFAULTS = {"training_enabled": True, "truncated": False}
_NAMED = ("step", "multiagent_done_dict", "truncated_dict")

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
    if isinstance(value, np.ndarray) and value.size <= 8 and value.dtype.kind == "f":
        return np.array2string(value, separator=", ", formatter={"float_kind": "{:g}".format})
    return brief(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def trace(entries: Iterable[Entry]) -> tuple[str, ...]:
    return tuple(str(entry) for entry in sorted(set(entries), key=lambda entry: entry.order))


class Halt(SystemExit):
    """Gets past ``except Exception``, and ends a thread quietly."""


class Timeline:
    """A ``CallHook``. It calls ``on_full`` once it holds ``max_calls`` calls."""

    def __init__(self, max_calls: int, on_full: Callable[[], object]) -> None:
        self.entries: list[Entry] = []
        self.refused_after_close: list[Entry] = []
        self.was_closed = False
        self._max_calls = max_calls
        self._on_full = on_full
        self._halted = False
        self._told_to_halt: set[threading.Thread] = set()

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= self._max_calls

    @property
    def ignores_close(self) -> bool:
        return len(self.refused_after_close) > _CALLS_TOLERATED_AFTER_CLOSE

    def on_close(self) -> None:
        self.was_closed = True

    def on_call(
        self, name: str, arguments: dict[str, Any], make: Callable[..., Any], has_many_agents: bool
    ) -> Any:
        self._stop_if_halted()
        entry = Entry(name, {key: _copy(value) for key, value in arguments.items()})
        entry.has_many_agents = has_many_agents
        if len(self.entries) < 2 * self._max_calls:  # Bounded, whatever the loop does.
            self.entries.append(entry)
        if self.is_full:
            self._on_full()
        try:
            result = make(**arguments)
        except BaseException as error:
            entry.error = error
            if isinstance(error, EnvClosed):
                self.refused_after_close.append(entry)
            raise
        entry.result = _copy(result)
        return result

    def halt(self) -> None:
        """Keeps a loop that ignores ``close()`` from spinning for the rest of the process."""
        self._halted = True

    def _stop_if_halted(self) -> None:
        if not (self._halted or self.ignores_close):
            return
        thread = threading.current_thread()
        if thread in self._told_to_halt and thread.daemon:
            threading.Event().wait()  # It has swallowed even that, so it sleeps for good.
        if thread.name.startswith("external-env") or self.ignores_close:
            self._told_to_halt.add(thread)
            raise Halt


def _copy(value: Any) -> Any:
    # An id may be any object that is equal only to itself, so only plain data is copied.
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return copy.deepcopy(value) if hasattr(value, "__array__") else value
