"""Lets the conformance kit watch every call that an env gets, from its constructor on."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Watcher = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""``watcher(method, args, kwargs)`` makes the call and returns its result. The env is in args."""

watcher_of_new_envs: ContextVar[Watcher | None] = ContextVar("watcher", default=None)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def tapped(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(env: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (watcher := env._ExternalEnv__watcher) is None:
            return method(env, *args, **kwargs)
        return watcher(method, (env, *args), kwargs)

    return cast(_Method, call)
