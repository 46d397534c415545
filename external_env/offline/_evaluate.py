"""Runs a policy over scenarios, with the same bits for any number of workers."""

import functools
import hashlib
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError
from external_env.offline import _workers

_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class Scenario:
    seed: int
    options: dict[str, Any] | None = None
    """For the env's ``reset``."""


@dataclass(frozen=True)
class EpisodeResult:
    seed: int
    total_reward: float
    length: int
    hash: str
    """Of every observation, action and reward."""


@dataclass(frozen=True)
class Comparison:
    """A mean return, or a mean of differences, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Comparison":
        from scipy import stats

        mean, n = float(np.mean(numbers)), len(numbers)
        margin = float(stats.t.ppf(0.975, n - 1) * stats.sem(numbers)) if n > 1 else math.inf
        return cls(mean, mean - margin, mean + margin)


@dataclass(frozen=True)
class Evaluation:
    episodes: list[EpisodeResult]
    """In the order of the scenarios."""

    @property
    def mean_return(self) -> Comparison:
        return Comparison.of([episode.total_reward for episode in self.episodes])

    def minus(self, other: "Evaluation") -> Comparison:
        """By how much this is better, scenario by scenario."""
        if [e.seed for e in self.episodes] != [e.seed for e in other.episodes]:
            raise ConfigurationError("Only evaluations of the same scenarios can be paired.")
        pairs = zip(self.episodes, other.episodes, strict=True)
        return Comparison.of([mine.total_reward - theirs.total_reward for mine, theirs in pairs])


def evaluate(
    checkpoint: str | os.PathLike[str],
    env: str | Callable[[], gym.Env[Any, Any]],
    scenarios: Iterable[Scenario | int],
    *,
    workers: int = 0,
    explore: bool = False,
    max_steps: int = 100_000,
    on_progress: Callable[[int, int], object] | None = None,
) -> Evaluation:
    """Plays one episode for each scenario, each on a new env and with every generator seeded.

    Args:
        env: A gymnasium id, or a function that makes the env.
        scenarios: A number stands for a scenario with that seed.
        workers: How many Ray tasks run at once. 0 works in this process, without Ray.
        explore: Draw actions as in training, instead of taking the best.
        max_steps: An episode is cut off there.
        on_progress: Hears how many episodes are done, and how many there are.
    """
    from external_env.rllib._checkpoints import Checkpoint

    _workers.require_count("workers", workers)
    listed = [each if isinstance(each, Scenario) else Scenario(int(each)) for each in scenarios]
    if not listed or not all(0 <= each.seed < 2**32 for each in listed):
        raise ConfigurationError("Pass at least one scenario, with seeds from 0 to 2**32 - 1.")
    stored = Checkpoint.read(os.fspath(checkpoint))
    make = env if callable(env) else functools.partial(_make, _spec(env))
    results: Iterable[EpisodeResult] = _play_all(make, explore, max_steps, stored, listed)
    if workers:
        size = math.ceil(len(listed) / (workers * _TASKS_PER_WORKER))
        parts = [listed[start : start + size] for start in range(0, len(listed), size)]
        work = functools.partial(_play_part, make, explore, max_steps)
        results = (each for part in _workers.run(work, stored, parts, workers) for each in part)
    episodes = []
    for result in results:
        episodes.append(result)
        if on_progress is not None:
            on_progress(len(episodes), len(listed))
    return Evaluation(episodes)


def _spec(env_id: str) -> Any:
    """Unlike the id, it means something in a worker too."""
    try:
        with closing(gym.make(env_id)) as env:
            return env.spec
    except Exception as error:
        raise ConfigurationError(
            f"Cannot make {env_id!r}: {type(error).__name__}: {error}"
        ) from error


def _make(spec: Any) -> gym.Env[Any, Any]:
    return gym.make(spec)


def _play_part(*arguments: Any) -> list[EpisodeResult]:
    return list(_play_all(*arguments))


def _play_all(
    make: Callable[[], Any],
    explore: bool,
    max_steps: int,
    checkpoint: Any,
    scenarios: list[Scenario],
) -> Iterator[EpisodeResult]:
    from external_env.rllib._player import Player

    with _seeded(0), closing(make()) as env:
        player = Player(
            checkpoint.runner(ExternalEnv(env.action_space, env.observation_space), explore=explore)
        )
    for scenario in scenarios:
        with _seeded(scenario.seed), closing(make()) as env:
            result = _play(player, env, scenario, max_steps)
        yield result


def _play(player: Any, env: Any, scenario: Scenario, max_steps: int) -> EpisodeResult:
    digest, episode, total, length = hashlib.sha256(), player.begin(), 0.0, 0

    def note(*nests: Any) -> None:
        for leaf in tree.flatten(nests):
            digest.update(np.ascontiguousarray(leaf).tobytes())

    observation, _ = env.reset(seed=scenario.seed, options=scenario.options)
    note(observation)
    terminated = truncated = False
    while not (terminated or truncated or length >= max_steps):
        action = player.act(episode, observation)
        note(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        note(float(reward), observation)
        player.reward(episode, float(reward))
        total, length = total + float(reward), length + 1
    player.end(episode)
    return EpisodeResult(scenario.seed, total, length, digest.hexdigest())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's generators as they were. The number of threads changes the last bits."""
    import torch

    before = (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state(),
        torch.get_num_threads(),
    )
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
        torch.set_num_threads(before[3])
