"""A learning test in one call."""

import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from external_env import _loading
from external_env.env import ExternalEnv, drive, state_of
from external_env.errors import ConfigurationError, ServingFinished
from external_env.policy.loading import load_policy
from external_env.rllib import private_ray, recipe
from external_env.rllib.algorithms.iterations import Goal, iterations, stop_serving
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.runners.progress import Progress
from external_env.testing._check_run import CheckRun
from external_env.testing._control import RandomChooser

_SCORED_EPISODES = 100
# The trained policy must lead by so many standard errors.
_SIGNIFICANT = 3.0
_SCORING_SEED_OFFSET = 1_000_000


def assert_learns(
    make: Callable[..., ExternalEnv],
    *,
    stop_return: float | None = None,
    max_steps: int,
    score: Callable[[Any], float] | None = None,
    min_gain: float = 0.0,
    algo: str = "ppo",
    stack: str = "new",
    seed: int = 0,
    env_config: Mapping[str, Any] | None = None,
    multi_agent: bool = False,
    timeout_s: float = 600.0,
    configure: Callable[[Any], object] | None = None,
) -> int:
    """Trains a recipe on an env, and asserts that it has learned.

    It uses the running Ray, or else starts a private one.

    Args:
        make: A class or function that builds the env. A parameter ``seed`` gets the seed.
        stop_return: Training stops when the last 100 episodes average this, which they must.
        max_steps: Training stops here at the latest.
        score: Takes the env during ``end_episode``, and returns the simulator's own score for that
            episode, where higher is better. Over 100 new episodes, the trained policy must then
            score significantly higher than a random one. This finds a wrong reward too.
        min_gain: By how much the mean score must be higher.
        algo: The recipe's name.
        stack: RLlib's ``"new"`` or ``"old"`` API stack.
        seed: For the trainer and the env.
        env_config: Is passed to a factory that takes an env config.
        multi_agent: Say so if ``make`` is a function that returns an ``ExternalMultiAgentEnv``.
        timeout_s: How long training may take.
        configure: Changes the recipe's config in place.

    Returns:
        The number of steps that were trained on.

    Raises:
        AssertionError: The return or the score was not reached.

    Example:
        >>> assert_learns(Plant, max_steps=10_000, score=lambda env: -env.plant.wasted_energy)
    """
    __tracebackhide__ = True
    if stop_return is None and score is None:
        raise ConfigurationError("Pass stop_return, score or both, to say what counts as learning.")

    def build(own_seed: int) -> Any:
        return _loading.build_env(make, own_seed, env_config)

    class Creator:  # RLlib takes a class, but no function.
        def __new__(cls, context: Any) -> Any:
            return build(seed + context.worker_index)

    config = recipe(
        algo,
        stack=stack,
        seed=seed,
        multi_agent=multi_agent or _loading.is_multi_agent(make),
        max_steps=max_steps,
    ).environment(Creator)
    if configure is not None:
        configure(config)
    with ExitStack() as cleanup:
        cleanup.enter_context(private_ray())
        algorithm = config.build_algo()
        cleanup.callback(algorithm.stop)
        steps = _train(algorithm, algo.upper(), Goal(max_steps, stop_return), timeout_s)
        if score is None:
            return steps
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        algorithm.save(folder)
        checkpoint = Checkpoint.read(folder)
    trained, random = (
        _ScoringRun(policy, score, timeout_s).scores(lambda: build(seed + _SCORING_SEED_OFFSET))
        for policy in (checkpoint, None)
    )
    error = np.sqrt(trained.var(ddof=1) / len(trained) + random.var(ddof=1) / len(random))
    if not trained.mean() - random.mean() > max(min_gain, _SIGNIFICANT * error):
        raise AssertionError(
            f"After {steps:,} steps, {algo.upper()} scores {trained.mean():.4g} and a random "
            f"policy {random.mean():.4g}. It must lead by more than "
            f"{max(min_gain, _SIGNIFICANT * error):.3g}. Check that the logged rewards rise and "
            "fall with the score, or train for longer."
        )
    return steps


def _train(algorithm: Any, name: str, goal: Goal, timeout_s: float) -> int:
    __tracebackhide__ = True
    progress, means = Progress(), []
    alarm = threading.Timer(timeout_s, stop_serving, [algorithm])
    alarm.start()
    try:
        with suppress(ServingFinished):
            for _ in iterations(algorithm, goal, progress):
                means.append(progress.mean_return)
                if alarm.finished.is_set():
                    break
        timed_out = alarm.finished.is_set()
    finally:
        alarm.cancel()
    if timed_out or (goal.stop_return is not None and not goal.reached(progress)):
        curve = [round(mean, 1) for mean in means[:: len(means) // 10 + 1] if mean is not None]
        wanted = f"{goal.max_steps:,} steps"
        if goal.stop_return is not None:
            wanted = f"a mean return of {goal.stop_return:g}"
        raise AssertionError(
            f"{name} did not reach {wanted}{f' in {timeout_s:g} s' if timed_out else ''}: it was "
            f"{progress.mean_return} after {progress.steps:,} steps and {progress.episodes:,} "
            f"episodes. On the way: {curve}."
        )
    return progress.steps


class _ScoringRun(CheckRun):
    """Plays a checkpoint's best actions, or random ones if there is no checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint | None, score: Callable[[Any], float], timeout_s: float
    ) -> None:
        choose = None if checkpoint else RandomChooser()
        super().__init__(
            choose, lambda control: control.num_ended >= _SCORED_EPISODES, timeout_s, score=score
        )
        self._checkpoint = checkpoint

    def sampler_for(self, env: ExternalEnv) -> Callable[[], object]:
        if self._checkpoint is None:
            return super().sampler_for(env)
        policy = load_policy(self._checkpoint, state_of(env).spaces)
        return lambda: drive(env, policy)

    def scores(self, build: Callable[[], Any]) -> np.ndarray:
        if self.run(build).error is not None:
            raise AssertionError(f"The policy could not be scored: {self.error}") from self.error
        if len(scores := list(self.control.scores.values())) < 2:
            raise AssertionError("Fewer than two episodes ended, so the policy has no score.")
        return np.array(scores[:_SCORED_EPISODES], float)
