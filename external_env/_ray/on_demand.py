"""Lets an algorithm without actors run with no Ray, which takes seconds to start."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.rllib.algorithms import algorithm
from ray.rllib.env import env_runner_group
from ray.rllib.utils import filter_manager

from external_env._ray.patches import setting


class _WithoutObjectStore:
    """Stands for the module ``ray`` where RLlib stores values for remote runners, if any."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ray, name)

    def put(self, value: Any) -> Any:
        return ray.put(value) if ray.is_initialized() else value

    def get(self, value: Any, **options: Any) -> Any:
        is_stored = isinstance(value, ray.ObjectRef | list)
        return ray.get(value, **options) if is_stored else value


@contextmanager
def started_on_demand(start: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Calls ``start`` in place of ``ray.init()``, which Ray calls when anything first needs it.

    Yields a function that starts Ray at once, on the caller's thread.
    """
    init = ray.init

    def start_here() -> None:
        with setting(ray, "init", init):
            if not ray.is_initialized():
                start()

    with ExitStack() as stack:
        # Ray's daemons end with the thread that starts them. On the main one, Ray would also
        # replace the handler that saves a run at SIGTERM.
        thread = stack.enter_context(ThreadPoolExecutor(1, "external-env: ray"))
        stack.callback(ray.shutdown)
        stack.enter_context(
            setting(ray, "init", lambda *_, **__: thread.submit(start_here).result())
        )
        for module in algorithm, env_runner_group, filter_manager:
            stack.enter_context(setting(module, "ray", _WithoutObjectStore()))
        yield start_here
