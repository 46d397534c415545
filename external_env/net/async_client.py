"""``PolicyClient`` for asyncio."""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from external_env.errors import EnvClosed
from external_env.net.client import PolicyClient

# Threads are made as they are needed. A call that had to queue for one could miss its deadline.
_MOST_THREADS = 10_000

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _awaitable(
    method: Callable[Concatenate[PolicyClient, _Arguments], _Result],
) -> Callable[Concatenate["AsyncPolicyClient", _Arguments], Coroutine[Any, Any, _Result]]:
    @functools.wraps(method)
    async def call(
        self: "AsyncPolicyClient", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        bound = functools.partial(method, self._client, *args, **kwargs)
        try:
            future = self._own_threads().submit(bound)
        except RuntimeError:
            raise EnvClosed(f"{method.__name__}: the client was closed.") from None
        return await asyncio.wrap_future(future)

    return call


class AsyncPolicyClient:
    """Takes ``PolicyClient``'s arguments, and has its calls as coroutines. Use ``async with``.

    Each call waits on a thread, so the event loop never does. A cancelled call may still count.

    Example:
        >>> async with AsyncPolicyClient("http://127.0.0.1:9900") as client:
        ...     action = await client.get_action(await client.start_episode(), observation)
    """

    def __init__(self, address: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._client = PolicyClient(address, *args, **kwargs)
        self._threads: dict[int, ThreadPoolExecutor] = {}

    @property
    def lost_episodes(self) -> int:
        return self._client.lost_episodes

    def _own_threads(self) -> ThreadPoolExecutor:
        """A forked process does not inherit its parent's threads."""
        if (pid := os.getpid()) not in self._threads:
            self._threads = {pid: ThreadPoolExecutor(_MOST_THREADS, "external-env: client")}
        return self._threads[pid]

    start_episode = _awaitable(PolicyClient.start_episode)
    get_action = _awaitable(PolicyClient.get_action)
    get_actions = _awaitable(PolicyClient.get_actions)
    log_action = _awaitable(PolicyClient.log_action)
    log_returns = _awaitable(PolicyClient.log_returns)
    end_episode = _awaitable(PolicyClient.end_episode)
    update_policy_weights = _awaitable(PolicyClient.update_policy_weights)

    async def close(self) -> None:
        """Delivers what is left, and ends the open episodes as truncated."""
        await asyncio.to_thread(self._client.close)
        await asyncio.to_thread(self._own_threads().shutdown)

    async def __aenter__(self) -> "AsyncPolicyClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
