"""Plays a policy on seeded scenarios, and refuses a result that would mislead."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym

from external_env import _loading
from external_env._evaluation.playing import PlayedTrial, Playing, Trial
from external_env._evaluation.results import HOW_TO_SEED, EpisodeResult, Evaluation, Scenario
from external_env._messages import describe
from external_env._ray.workers import map_on_workers, require_count
from external_env._spaces.sampling import MASK
from external_env.errors import ConfigurationError
from external_env.policy.loaded import RandomPolicy
from external_env.policy.loading import read_policy

_TASKS_PER_WORKER = 4
_REPEATED_SCENARIOS = 5
# If so many seeds give one and the same episode, the seed is taken to change nothing.
_PROBED_SEEDS, _PROBED_EPISODES, _PROBED_STARTS = 30, 10, 3

_Play = Callable[[list[Trial]], Iterator[PlayedTrial]]


def evaluate(
    checkpoint: Any,
    env: str | Callable[..., Any],
    scenarios: Iterable[Scenario | int],
    *,
    workers: int = 0,
    explore: bool = False,
    max_steps: int = 100_000,
    env_config: Mapping[str, Any] | None = None,
    mask: str = MASK,
    on_progress: Callable[[int, int], object] | None = None,
) -> Evaluation:
    """Plays each scenario on a new env, with every generator seeded.

    The results are identical for any number of workers. A few scenarios are played twice, to see
    whether they repeat.

    Args:
        checkpoint: The policy: a run, a checkpoint, an exported file, a ``Policy``, ``"random"``,
            or a rule from an observation to an action, as a function or as ``"module:function"``.
            ``None`` stands for the loop's own rule, which must then log every action.
        env: A gymnasium id, or a class or function that makes a gymnasium env or a serving env.
            A serving env gets the scenario's seed. Its first episode counts, and so does every
            other that starts before one has ended.
        scenarios: A number stands for a scenario with that seed.
        workers: How many Ray tasks run at once. With 0, it works in this process, without Ray.
        explore: Draw actions as in training, instead of taking the best.
        max_steps: An episode is cut off there.
        env_config: Is passed to the env, as in training.
        mask: The key of the observation that random actions obey.
        on_progress: Hears how many scenarios are done, and how many there are.

    Returns:
        Each scenario's result, in their order.

    Raises:
        ConfigurationError: The policy cannot be loaded, or does not fit the env's spaces. Or the
            scenarios are all the same, or the loop never asked the policy for an action.
        ServingFailed: The serving env's loop raised.

    Example:
        >>> learned, rule = (evaluate(p, Plant, range(50)) for p in ("runs/a", "plant:thermostat"))
        >>> print(learned.minus(rule))
    """
    require_count("workers", workers)
    listed = [each if isinstance(each, Scenario) else Scenario(int(each)) for each in scenarios]
    if not listed or not all(0 <= each.seed < 2**32 for each in listed):
        raise ConfigurationError("Pass at least one scenario, with seeds from 0 to 2**32 - 1.")
    if callable(env):
        make = functools.partial(_loading.build_env, env, env_config=env_config)
    else:
        make = functools.partial(_make, _spec(env, env_config))
    is_own = checkpoint is None
    playing = Playing(
        make, read_policy("random" if is_own else checkpoint, mask=mask), explore, mask
    )
    with ExitStack() as stack:
        play: _Play = playing.play_all
        if workers:  # The env is built only there, so a simulator may allow one instance a process.
            from external_env._ray.private import private_ray

            stack.enter_context(private_ray(num_cpus=max(workers, 2)))
            play = functools.partial(_on_workers, playing, workers)
        trials, results = [Trial(each, max_steps) for each in listed], list[EpisodeResult]()
        for played in play(trials + trials[:_REPEATED_SCENARIOS]):
            results.append(played.result)
            if on_progress is not None and len(results) <= len(trials):
                on_progress(len(results), len(trials))
        results, again = results[: len(trials)], results[len(trials) :]
        evaluation = Evaluation(results, again == results[: len(again)])
        if is_own and evaluation.logged_share < 1:
            raise ConfigurationError(
                f"The rule asked for {1 - evaluation.logged_share:.1%} of its actions, so its "
                "return is not its own. It must choose every action, and call log_action."
            )
        if evaluation.logged_share == 1 and not is_own:
            raise ConfigurationError(
                "The loop logged every action itself, so its return says nothing about the policy. "
                "Evaluate on a loop that calls get_action."
            )
        is_drawn = not is_own and (explore or isinstance(playing.policy, RandomPolicy))
        is_alike = len({each.start if is_drawn else each.hash for each in results}) == 1
        if evaluation.is_repeatable and len({each.seed for each in listed}) > 1:
            if is_alike:
                _require_seed_to_matter(play, trials[0], results, is_drawn=is_drawn)
            _require_typical_start(play, trials[0], results)
    return evaluation


def _require_seed_to_matter(
    play: _Play, first: Trial, results: list[EpisodeResult], *, is_drawn: bool
) -> None:
    """Scenarios that are all alike are right only for an env that has no randomness at all."""
    steps = min(first.max_steps, 2 * max(each.length for each in results) + 1)
    probes = [
        Trial(Scenario((first.scenario.seed + i) % 2**32, first.scenario.options), steps, True)
        for i in range(_PROBED_SEEDS)
    ]
    hashes = set()
    for played in play(probes):
        hashes.add(played.result.hash)
        if len(hashes) > 1:
            return
    (played,) = play([Trial(first.scenario, steps, True, _PROBED_EPISODES)])
    if played.later_differ or (played.later_differ is None and not is_drawn):
        raise ConfigurationError(
            f"Every seed gives the same scenario, so this is one result {len(results)} times. "
            f"{HOW_TO_SEED} If the env has no randomness, play a single scenario."
        )


def _require_typical_start(play: _Play, first: Trial, results: list[EpisodeResult]) -> None:
    """A loop that goes through a year day by day would be judged by its first day alone."""
    if len({each.start for each in results}) > 1 or any(each.is_cut for each in results):
        return
    (played,) = play([Trial(first.scenario, first.max_steps, later_episodes=_PROBED_STARTS)])
    if played.later_starts_differ:
        raise ConfigurationError(
            "Every scenario begins alike, although the loop's later episodes begin otherwise, so "
            "its first episode is not typical. Let the env's seed choose where the loop begins, "
            "such as on which day. To judge the first episode alone, play a single scenario."
        )


def _on_workers(playing: Playing, workers: int, trials: list[Trial]) -> Iterator[PlayedTrial]:
    size = math.ceil(len(trials) / (workers * _TASKS_PER_WORKER))
    parts = [trials[start : start + size] for start in range(0, len(trials), size)]
    for part in map_on_workers(_play_part, playing, parts, workers):
        yield from part


def _play_part(playing: Playing, trials: list[Trial]) -> list[PlayedTrial]:
    return list(playing.play_all(trials))


def _spec(env_id: str, env_config: Mapping[str, Any] | None) -> Any:
    """Unlike the id, a spec means something in a worker too."""
    try:
        with closing(_loading.make_gym(env_id, env_config)) as env:
            return env.spec
    except Exception as error:
        raise ConfigurationError(f"Cannot make {env_id!r}: {describe(error)}") from error


def _make(spec: Any, seed: int) -> gym.Env[Any, Any]:
    return _loading.make_gym(spec)
