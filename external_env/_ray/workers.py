"""Spreads work over Ray tasks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from external_env._process.libraries import quiet_libraries
from external_env.errors import ConfigurationError, ExternalEnvError

_RETRIES = 3


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 0:
        raise ConfigurationError(f"{name} is {value!r}. Pass a whole number, 0 or more.")


def map_on_workers(
    work: Callable[[Any, Any], Any],
    shared: Any,
    items: Iterable[Any],
    workers: int,
    num_cpus: int = 1,
) -> Iterator[Any]:
    """Yields ``work(shared, item)`` in order. ``shared`` goes into the object store once.

    An item whose process dies is done again. Uses the running Ray, or else a private one.
    """
    import ray

    from external_env._ray.private import private_ray

    with private_ray(num_cpus=max(workers, 2)):
        task = ray.remote(num_cpus=num_cpus, max_retries=_RETRIES)(_apply)
        stored = ray.put(work), ray.put(shared)
        started = (task.remote(*stored, item) for item in items)
        running = deque(itertools.islice(started, workers))
        try:
            while running:
                result = ray.get(running[0])
                running.popleft()
                running.extend(itertools.islice(started, 1))
                yield result
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, ExternalEnvError) else error from None
        finally:
            for reference in running:
                ray.cancel(reference)


def _apply(work: Callable[[Any, Any], Any], shared: Any, item: Any) -> Any:
    quiet_libraries()  # Or each worker would print RLlib's deprecation notices.
    return work(shared, item)
