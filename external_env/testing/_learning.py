"""A learning test in one call."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from external_env import _loading
from external_env.env import ExternalEnv
from external_env.errors import ServingFinished
from external_env.rllib import private_ray, recipe
from external_env.rllib._sampling import Progress
from external_env.rllib._training import Goal, iterations, stop_serving


def assert_learns(
    make: Callable[..., ExternalEnv],
    *,
    stop_return: float,
    max_steps: int,
    algo: str = "pg",
    stack: str = "new",
    seed: int = 0,
    multi_agent: bool = False,
    timeout_s: float = 600.0,
    configure: Callable[[Any], object] | None = None,
) -> int:
    """Trains a recipe on ``make()`` until the last 100 episodes average ``stop_return``.

    Returns the steps that it took. Uses the running Ray, or else starts a private one.

    Args:
        make: Gets the seed if it has a parameter ``seed``, and ``{}`` if it needs an env config.
        multi_agent: Say so if ``make`` is a function that returns an ``ExternalMultiAgentEnv``.
        configure: Changes the recipe's config in place.

    Raises:
        AssertionError: ``max_steps``, ``timeout_s`` or the end of the loop came first.
    """
    __tracebackhide__ = True

    class Creator:  # RLlib takes a class, but no function.
        def __new__(cls, context: Any) -> Any:
            return _loading.build_alone(make, seed + context.worker_index)

    config = recipe(
        algo, stack=stack, seed=seed, multi_agent=multi_agent or _loading.is_multi_agent(make)
    ).environment(Creator)
    if configure is not None:
        configure(config)
    goal, progress, means = Goal(max_steps, stop_return), Progress(), []
    with ExitStack() as cleanup:
        cleanup.enter_context(private_ray())
        algorithm = config.build_algo()
        cleanup.callback(algorithm.stop)
        alarm = threading.Timer(timeout_s, stop_serving, [algorithm])
        cleanup.callback(alarm.cancel)
        alarm.start()
        with suppress(ServingFinished):
            for _ in iterations(algorithm, goal, progress):
                means.append(progress.mean_return)
                if alarm.finished.is_set():
                    break
        timed_out = alarm.finished.is_set()
    if timed_out or not goal.reached(progress):
        curve = [round(mean, 1) for mean in means[:: len(means) // 10 + 1] if mean is not None]
        raise AssertionError(
            f"{algo.upper()} did not reach a mean return of {stop_return:g}"
            f"{f' in {timeout_s:g} s' if timed_out else ''}: it was {progress.mean_return} after "
            f"{progress.steps:,} steps and {progress.episodes:,} episodes. On the way: {curve}."
        )
    return progress.steps
