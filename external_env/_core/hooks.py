"""Lets the conformance kit see every call that an env gets, from its constructor on."""

import functools
import inspect
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

from external_env._core.calls import CallValidator

_CALLS = ("start_episode", "get_action", "get_actions", "log_action", "log_returns", "end_episode")


class RemoteCaller(NamedTuple):
    """Where a call comes from, if that is another process."""

    location: str
    thread: int


class CallHook(Protocol):
    def on_call(
        self,
        name: str,
        arguments: dict[str, Any],
        make: Callable[..., Any],
        has_many_agents: bool,
        caller: RemoteCaller | None = None,
    ) -> Any:
        """Makes a call with ``make(**arguments)``, and returns its result."""

    def on_late_action(self, episode_id: Hashable) -> None:
        """Hears that the episode's latest action reached its caller too late, and was not taken."""

    def on_close(self) -> None: ...


hook_of_new_envs: ContextVar[CallHook | None] = ContextVar("call hook", default=None)


def with_hook(calls: CallValidator, hook: CallHook | None) -> CallValidator:
    """Returns calls that go through the hook. Without one, they cost nothing more."""
    return calls if hook is None else cast(CallValidator, _HookedCalls(calls, hook))


class _HookedCalls:
    def __init__(self, calls: CallValidator, hook: CallHook) -> None:
        self.spaces, self._hook = calls.spaces, hook
        for name in _CALLS:
            make = getattr(calls, name)
            parameters = list(inspect.signature(make).parameters)
            setattr(self, name, functools.partial(self._call, name, parameters, make))

    def _call(
        self, name: str, parameters: list[str], make: Callable[..., Any], *values: Any
    ) -> Any:
        arguments = dict(zip(parameters, values, strict=False))
        return self._hook.on_call(name, arguments, make, self.spaces.is_multi_agent)
