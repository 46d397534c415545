"""What we promise of any supported Ray, on real runners."""

import math
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from external_env.env import ExternalEnv
from external_env.errors import ExternalEnvWarning, InvalidCall, PolicyFailed, ServingFailed
from external_env.gate.checks import Verdict, expect, expect_close
from external_env.gate.checks._targets import (
    built,
    config_for,
    driving,
    rig,
    scripted,
    stack_of,
    two_actions,
)
from external_env.rllib import internals
from external_env.testing import SampledStep
from external_env.testing.scripts import Script, all_steps, play
from mock_envs import CountingAgentsEnv, CountingEnv, CrashingEnv, Ledger, Life, MockEnv, Transition

_FIELDS = ("observation", "action", "reward", "next_observation", "info")
# On the new stack a real network takes the direct policy, and a mock takes RLlib's own pipeline.
_BOTH_PATHS = (None, "random")


def fragment_size(target: str) -> None:
    _expect_batch_sizes(target, "truncate_episodes", 40)


def whole_episodes(target: str) -> None:
    _expect_batch_sizes(target, "complete_episodes", 50)


def transitions(target: str) -> None:
    for policy in _BOTH_PATHS:
        _expect_as_in_the_ledger(target, _FIELDS, policy)


def end_flags(target: str) -> None:
    for policy in _BOTH_PATHS:
        _expect_as_in_the_ledger(target, ("terminated", "truncated"), policy)


def nested_spaces(target: str) -> None:
    spaces = gym.spaces
    nest = spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([spaces.MultiDiscrete([2, 4])]))
    _expect_as_in_the_ledger(target, _FIELDS, "random", action_space=nest, payload_space=nest)


def many_agents(target: str) -> None:
    """They take turns, and one joins late and is cut off early."""
    lives = {"host": Life(), "guest": Life(joins=1, leaves=5, truncated=True, num_actions=2)}
    game: Any = CountingAgentsEnv(lives, length=7, turn_based=True)
    env = driving(lambda: game, "serving_adapters:MultiAgentServing")
    with rig(env, target, "random", fragment_length=5) as sampler:
        steps = [step for _ in range(6) for step in sampler.sample()]
    expect("the number of different steps", len({tuple(step.observation) for step in steps}), 30)
    fields = "action", "reward", "next_observation", "terminated", "truncated"
    for step in steps:
        life, t = map(int, step.observation)
        expect("the agent", step.agent, game.agent_of[life])
        _expect_fields(fields, step, game.ledger.episodes[life][t], f"step {t} of {step.agent}")


def out_of_bounds(target: str) -> None:
    def script(env: ExternalEnv) -> None:
        episode = env.start_episode()
        for observation in 5, 6:
            env.get_action(episode, [observation])
        env.end_episode(episode, [7])

    for policy in _BOTH_PATHS:
        env = Script(script, observation_space=gym.spaces.Box(0, 1, (1,)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExternalEnvWarning)
            steps = _all_steps(env, target, policy)
        expect("the observations", [step.observation.item() for step in steps], [5, 6])


def logged_actions(target: str) -> None:
    def script(env: ExternalEnv) -> None:
        episode = env.start_episode()
        env.log_action(episode, [0], 1, action_logp=-0.25)
        env.get_action(episode, [1])
        env.log_action(episode, [2], 0)
        env.end_episode(episode, [3])

    steps = _all_steps(two_actions(script), target)
    expect("which actions were logged", [step.logged for step in steps], [True, False, True])
    expect("the logged actions", [step.action for step in steps[::2]], [1, 0])
    expect("their behavior_logp", [step.behavior_logp for step in steps[::2]], [-0.25, None])


def logged_action_logp(target: str) -> None:
    def script(env: ExternalEnv) -> None:
        episode = env.start_episode()
        for action in [0, 1] * 10:
            env.log_action(episode, [3], action)
        env.end_episode(episode, [3])

    logps = np.array([step.action_logp for step in _all_steps(two_actions(script), target)], float)
    sums = np.exp(logps).reshape(-1, 2).sum(axis=1)
    expect_close("the policy's probabilities of the two actions, added", sums, np.ones(10))


def action_scale(target: str) -> None:
    executed = [7.5]

    def script(env: ExternalEnv) -> None:
        episode = env.start_episode()
        env.log_action(episode, [0], executed)
        executed.extend(env.get_action(episode, [t]).item() for t in range(5))
        env.end_episode(episode, [0])

    steps = _all_steps(Script(script, gym.spaces.Box(0, 10, (1,))), target)
    stored = np.clip([step.action.item() for step in steps], -1, 1)
    expect_close("the batch's actions, mapped to Box(0, 10)", (stored + 1) * 5, executed)


def training_disabled(target: str) -> None:
    def script(env: ExternalEnv) -> None:
        for reward in 1, 2, 3:
            play(env, [reward], training_enabled=reward != 2)

    expect("the rewards", [step.reward for step in _all_steps(two_actions(script), target)], [1, 3])


def bad_call(target: str) -> None:
    refused = []

    def script(env: ExternalEnv) -> None:
        episode = env.start_episode()
        env.get_action(episode, [0])
        for call in (
            partial(env.log_returns, reward=math.nan),
            partial(env.get_action, observation=[]),
        ):
            try:
                call(episode)
            except InvalidCall as error:
                refused.append(error.code)
        env.log_returns(episode, 5)
        env.end_episode(episode, [1])

    expect("the rewards", [step.reward for step in _all_steps(two_actions(script), target)], [5])
    expect("the errors", refused, ["invalid_reward", "invalid_observation"])


def loop_error(target: str) -> None:
    with rig(driving(lambda: CrashingEnv(25, good_steps=3)), target) as sampler:
        _expect_error(sampler.sample, ServingFailed, "the simulator crashed")


def policy_error(target: str) -> None:
    with rig(driving(lambda: MockEnv(25)), target, policy="bad") as sampler:
        _expect_error(sampler.sample, PolicyFailed, "intentional policy failure")


def shutdown(target: str) -> None:
    before = set(threading.enumerate())
    with rig(driving(lambda: MockEnv(25)), target) as sampler:
        sampler.sample()
    left = [t.name for t in set(threading.enumerate()) - before if "external-env" in t.name]
    expect("the threads left after stop()", left, [])


def private_names(target: str) -> None:
    missing = internals.missing_names(stack_of(target))
    expect("the private names of RLlib's that we use and it lacks", missing, [])


def episode_metrics(target: str) -> None:
    def script(env: ExternalEnv) -> None:
        while True:
            for rewards in [1, 2, 3], [10] * 7:
                play(env, rewards)

    config = config_for(target, "pg").environment(scripted(script)).training(train_batch_size=20)
    with built(config) as algo:
        metrics = algo.train()["env_runners"]
    expected = {"num_episodes": 4, "episode_len_mean": 5, "episode_return_mean": 38}
    for key, value in expected.items():
        expect(key, metrics.get(key), value)


def _all_steps(env: ExternalEnv, target: str, policy: str | None = None) -> list[SampledStep]:
    with rig(env, target, policy) as sampler:
        return all_steps(sampler)


def _expect_batch_sizes(target: str, mode: str, size: int) -> None:
    for policy in _BOTH_PATHS:
        env = driving(lambda: MockEnv(25))
        with rig(env, target, policy, batch_mode=mode, fragment_length=40) as sampler:
            expect("the batch sizes", [len(sampler.sample()) for _ in range(3)], [size] * 3)


def _expect_as_in_the_ledger(
    target: str, fields: tuple[str, ...], policy: str | None, **spaces: Any
) -> None:
    """Several open episodes, of both endings, across fragments."""
    ledger = Ledger()
    env = driving(
        lambda: CountingEnv((3, 1, 8), truncate=(False, True), ledger=ledger, **spaces), "multi"
    )
    with rig(env, target, policy, fragment_length=7) as sampler:
        steps = [step for _ in range(10) for step in sampler.sample()]
    expect("the number of different steps", len({step.info["position"] for step in steps}), 70)
    for step in steps:
        episode, t = step.info["position"]
        _expect_fields(fields, step, ledger.episodes[episode][t], f"step {t} of an episode")


def _expect_fields(fields: tuple[str, ...], step: SampledStep, real: Transition, at: str) -> None:
    for name in fields:
        expect(f"{name} at {at}", getattr(step, name), getattr(real, name))


def _expect_error(call: Callable[[], object], error: type[Exception], cause: str) -> None:
    try:
        call()
    except error as raised:
        expect("the error's cause", str(raised.__cause__), cause)
    else:
        raise Verdict(f"sample() did not raise {error.__name__}")
