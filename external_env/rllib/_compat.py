"""Every difference between the RLlib releases that we support."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tree
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics import stats
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

# Whether metrics persist between iterations unless told otherwise, and are merged value by value.
_EARLY_METRICS = not hasattr(stats, "LifetimeSumStats")

SAC_TAKES_DISCRETE = hasattr(DefaultSACTorchRLModule, "_forward_train_discrete")
"""On the new API stack."""


def runner_seed(config: Any, worker_index: int) -> int | None:
    if config.seed is None:
        return None
    return int(config.seed + worker_index + 1_000_000 * config.in_evaluation)


def seed_runner(config: Any, worker_index: int) -> None:
    """Seeds the global generators, which not every release does for a runner on its own."""
    if (seed := runner_seed(config, worker_index)) is not None:
        update_global_seed_if_necessary(config.framework_str, seed)


def log_count(metrics: MetricsLogger, key: tuple[str, ...], count: int) -> None:
    """Adds to a sum that starts again with each iteration."""
    clear = {"clear_on_reduce": True} if _EARLY_METRICS else {}
    metrics.log_value(key, count, reduce="sum", **clear)


def log_lifetime_count(metrics: MetricsLogger, key: tuple[str, ...], count: int) -> None:
    metrics.log_value(key, count, reduce="sum" if _EARLY_METRICS else "lifetime_sum")


def reduce_with_exact_means(
    metrics: MetricsLogger, keys: Iterable[tuple[str, ...]], reduce: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Calls ``reduce``, but passes the values under ``keys`` on singly.

    Later releases average the means of an iteration's samples, however many episodes each held.
    """
    if _EARLY_METRICS:
        return reduce()
    singles = {
        key + path: list(stat.values)
        for key in keys
        for path, stat in tree.flatten_with_path(_at(metrics.stats, key))
    }
    reduced = reduce()
    for key, values in singles.items():
        if values:
            _at(reduced, key).values = values
    return reduced


def _at(nest: dict[str, Any], key: tuple[str, ...]) -> Any:
    return functools.reduce(lambda inner, name: inner.get(name, {}), key, nest)


def merge_metrics(metrics: MetricsLogger, results: list[dict[str, Any]], key: str) -> None:
    merge = getattr(metrics, "aggregate", None) or metrics.merge_and_log_n_dicts
    merge(results, key=key)


def add_first_observation(episode: Any, observation: Any) -> None:
    """Early releases refuse one that is out of bounds, which we keep with a warning."""
    space, episode.observation_space = episode.observation_space, None
    episode.add_env_reset(observation)
    episode.observation_space = space


def renumber_joined_steps(episode: Any, joined: Any) -> None:
    """Early releases number an agent's steps in a joined piece as if it had always acted."""
    for agent, chunk in joined.agent_episodes.items():
        numbers = episode.env_t_to_agent_t[agent].data
        numbers[len(numbers) - len(chunk) :] = range(chunk.t_started + 1, chunk.t + 1)
