"""Plays a policy on seeded scenarios. The results are identical for any number of workers."""

import functools
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from external_env import _loading
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.buffer import ACTION, OBSERVATION, REWARD
from external_env._core.records import Fragment
from external_env._core.sampler import Sampler
from external_env._ray.workers import map_on_workers, require_count
from external_env._spaces.spaces import ONLY_AGENT, Layouts, Spaces
from external_env._spaces.validation import Validator
from external_env.env import (
    ExternalEnv,
    close_for_runner,
    require_external_env,
    start_loop,
    state_of,
)
from external_env.errors import ConfigurationError, ServingFinished
from external_env.policy._policy import Policy, as_policy, portable, reseed, reward, step
from external_env.policy._serving import Served

_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class Scenario:
    """The seed of one episode to play."""

    seed: int
    options: dict[str, Any] | None = None
    """The options for a gymnasium env's ``reset``."""


@dataclass(frozen=True)
class EpisodeResult:
    """What came of one scenario."""

    seed: int
    total_reward: float
    length: int
    hash: str
    """A hash of every observation, action and reward."""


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
    """What ``evaluate`` returns."""

    episodes: list[EpisodeResult]
    """One result for each scenario, in their order."""

    @property
    def mean_return(self) -> Comparison:
        return Comparison.of([episode.total_reward for episode in self.episodes])

    def minus(self, other: "Evaluation") -> Comparison:
        """Returns the mean of the differences in return, scenario by scenario."""
        if [e.seed for e in self.episodes] != [e.seed for e in other.episodes]:
            raise ConfigurationError("Only evaluations of the same scenarios can be paired.")
        pairs = zip(self.episodes, other.episodes, strict=True)
        return Comparison.of([mine.total_reward - theirs.total_reward for mine, theirs in pairs])


def evaluate(
    checkpoint: Any,
    env: str | Callable[..., Any],
    scenarios: Iterable[Scenario | int],
    *,
    workers: int = 0,
    explore: bool = False,
    max_steps: int = 100_000,
    env_config: Mapping[str, Any] | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> Evaluation:
    """Plays one episode for each scenario, each on a new env and with every generator seeded.

    The results are identical for any number of workers.

    Args:
        checkpoint: The policy: a run, a checkpoint, an exported file, a ``Policy``, ``"random"``,
            or a rule from an observation to an action, as a function or as ``"module:function"``.
        env: A gymnasium id, or a class or function that makes a gymnasium env or a serving env.
            A serving env gets the scenario's seed, and the first episode of its loop counts.
        scenarios: A number stands for a scenario with that seed.
        workers: How many Ray tasks run at once. With 0, it works in this process, without Ray.
        explore: Draw actions as in training, instead of taking the best.
        max_steps: An episode is cut off there.
        env_config: Is passed to the env, as in training.
        on_progress: Hears how many episodes are done, and how many there are.

    Returns:
        Each episode's result, in the order of the scenarios.

    Raises:
        ConfigurationError: The policy cannot be loaded, or does not fit the env's spaces.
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
        make = functools.partial(_loading.build_alone, env, env_config=env_config)
    else:
        make = functools.partial(_make, _spec(env, env_config))
    job = _Job(make, checkpoint, explore, max_steps)
    results: Iterable[EpisodeResult] = job.play_all(listed)
    if workers:
        size = math.ceil(len(listed) / (workers * _TASKS_PER_WORKER))
        parts = [listed[start : start + size] for start in range(0, len(listed), size)]
        # The env is built only in the workers, so a simulator may allow one instance a process.
        job.policy = portable(checkpoint)
        results = (
            each for part in map_on_workers(_play_part, job, parts, workers) for each in part
        )
    episodes = []
    for result in results:
        episodes.append(result)
        if on_progress is not None:
            on_progress(len(episodes), len(listed))
    return Evaluation(episodes)


def _spec(env_id: str, env_config: Mapping[str, Any] | None) -> Any:
    """Unlike the id, a spec means something in a worker too."""
    try:
        with closing(_loading.make_gym(env_id, env_config)) as env:
            return env.spec
    except Exception as error:
        raise ConfigurationError(
            f"Cannot make {env_id!r}: {type(error).__name__}: {error}"
        ) from error


def _make(spec: Any, seed: int) -> gym.Env[Any, Any]:
    return _loading.make_gym(spec)


@dataclass
class _Job:
    make: Callable[[int], Any]
    policy: Any
    explore: bool
    max_steps: int

    def play_all(self, scenarios: list[Scenario]) -> Iterator[EpisodeResult]:
        policy = None
        for scenario in scenarios:
            with _seeded(scenario.seed), closing(self.make(scenario.seed)) as env:
                is_serving = isinstance(env, ExternalEnv)
                if policy is None:
                    single = Spaces.single(env.action_space, env.observation_space)
                    spaces = state_of(require_external_env(env)).spaces if is_serving else single
                    with _seeded(0):  # Building a network draws random numbers.
                        policy = as_policy(self.policy, spaces)
                reseed(policy, scenario.seed)
                if is_serving:
                    result = self._serve(policy, env, scenario)
                else:
                    result = self._step(policy, env, spaces.layouts[ONLY_AGENT], scenario)
            yield result

    def _step(
        self, policy: Policy, env: Any, layouts: Layouts, scenario: Scenario
    ) -> EpisodeResult:
        digest, validator, total, length = hashlib.sha256(), Validator(layouts.observation), 0.0, 0

        def note(*nests: Any) -> None:
            for leaf in tree.flatten(nests):
                digest.update(np.ascontiguousarray(leaf).tobytes())

        observation, _ = env.reset(seed=scenario.seed, options=scenario.options)
        note(observation)
        terminated = truncated = False
        while not (terminated or truncated or length >= self.max_steps):
            row = validator.check(observation, [])
            action = layouts.action.value(
                step(policy, None, ONLY_AGENT, layouts, row, self.explore).actions
            )
            note(action)
            observation, paid, terminated, truncated, _ = env.step(action)
            note(float(paid), observation)
            reward(policy, None, ONLY_AGENT, float(paid))
            total, length = total + float(paid), length + 1
        policy.reset()
        return EpisodeResult(scenario.seed, total, length, digest.hexdigest())

    def _serve(self, policy: Policy, env: ExternalEnv, scenario: Scenario) -> EpisodeResult:
        """Follows the loop's first episode to its end. The rewards of all its agents add up."""
        if scenario.options:
            raise ConfigurationError("Only a gymnasium env takes reset options. Use an env config.")
        served, digest, total, length = (
            Served(policy, explore=self.explore),
            hashlib.sha256(),
            0.0,
            0,
        )
        sampler = Sampler(state_of(env).collector, served, BatchRules(keeps=(True, False)))
        start_loop(env)
        try:
            while length < self.max_steps:
                for part in sampler.sample(BatchSize(1, Unit.STEPS)):
                    if part.episode is served.first_episode:
                        total += sum(_note(fragment, digest) for fragment in part.fragments)
                        length += part.length
                        if part.is_last:
                            return EpisodeResult(scenario.seed, total, length, digest.hexdigest())
        except ServingFinished:
            if not length:
                raise ConfigurationError("The env's loop ended without playing a step.") from None
        finally:
            close_for_runner(env)
        return EpisodeResult(scenario.seed, total, length, digest.hexdigest())


def _note(fragment: Fragment, digest: Any) -> float:
    """Adds a fragment's steps to a hash, and returns their reward."""
    rows = slice(fragment.offset, fragment.offset + fragment.size)
    for name, column in fragment.columns.items():
        if name == REWARD or (isinstance(name, tuple) and name[0] in (OBSERVATION, ACTION)):
            digest.update(column[rows].tobytes())
    return float(fragment.columns[REWARD][rows].sum())


def _play_part(job: _Job, scenarios: list[Scenario]) -> list[EpisodeResult]:
    return list(job.play_all(scenarios))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards leaves them as they were."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with _torch_seeded(seed):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextmanager
def _torch_seeded(seed: int) -> Iterator[None]:
    """It also sets one thread, since the number of threads changes the last bits of a sum."""
    import torch

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    torch.default_generator.manual_seed(seed)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_rng_state(state)
        torch.set_num_threads(threads)
