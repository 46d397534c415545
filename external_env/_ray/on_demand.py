"""Lets an algorithm without actors run with no Ray, which takes seconds to start."""

from collections.abc import Callable, Iterator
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
def started_on_demand(start: Callable[[], object]) -> Iterator[None]:
    """Calls ``start`` in place of ``ray.init()``, which Ray calls when anything first needs it."""
    init = ray.init

    def start_instead(*_: Any, **__: Any) -> None:
        with setting(ray, "init", init):
            if not ray.is_initialized():
                start()

    with ExitStack() as stack:
        stack.enter_context(setting(ray, "init", start_instead))
        for module in algorithm, env_runner_group, filter_manager:
            stack.enter_context(setting(module, "ray", _WithoutObjectStore()))
        yield


def require_ray() -> None:
    """Starts the Ray of the enclosing ``started_on_demand``, unless one is running."""
    if not ray.is_initialized():
        ray.init()
