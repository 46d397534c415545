"""Every adapter, batch mode and API stack, against the ledger that the env itself keeps."""

import math
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.rollout_worker import RolloutWorker

from external_env.testing import Rig, strategies
from external_env.testing._rig import build_quickly, mock_config, sampled_steps
from mock_envs import CountingEnv, Ledger, ScriptedPolicy, ScriptedRLModule
from serving_adapters import (
    MultiServing,
    PartOffPolicyServing,
    SimpleOffPolicyServing,
    SimpleServing,
)
from tests.helpers import as_executed

pytestmark = pytest.mark.slow

lengths = st.lists(st.integers(1, 12), min_size=1, max_size=4)
endings = st.lists(st.booleans(), min_size=1, max_size=3)
fragment_lengths = st.integers(1, 25)


@dataclass
class Case:
    ledger: Ledger
    serving: object
    policy: str
    logged_share: float
    logp_of_logged: float | None


@st.composite
def cases(draw, adapter):
    """Either any spaces and a random policy, or plain ones and a policy of known probabilities."""
    is_scripted = draw(st.booleans())
    num_actions = draw(st.integers(2, 4))
    action_space = gym.spaces.Discrete(num_actions) if is_scripted else draw(strategies.spaces())
    ledger, seed = Ledger(), draw(st.integers(0, 99))
    settings = {
        "episode_lengths": draw(lengths),
        "truncate": draw(endings),
        "action_space": action_space,
        "payload_space": None if is_scripted else draw(st.none() | strategies.spaces()),
        "reuse_buffer": draw(st.booleans()),
    }

    def make():
        return CountingEnv(ledger=ledger, **settings)

    options = {"seed": seed, "max_backlog": draw(st.integers(1, 50))}
    share, logp = 0.0, None
    if adapter == "simple":
        serving = SimpleServing(make(), **options)
    elif adapter == "off-policy":
        share = 1.0
        serving = SimpleOffPolicyServing(make(), draw(strategies.values(action_space)), **options)
    elif adapter == "part-off-policy":
        share, logp = draw(st.sampled_from([0.0, 0.2, 0.5, 1.0])), -math.log(num_actions)
        serving = PartOffPolicyServing(make(), share, **options)
    else:
        num_envs = draw(st.integers(1, 8))
        serving = MultiServing(make, num_envs, draw(st.integers(1, num_envs)), **options)
    return Case(ledger, serving, "scripted" if is_scripted else "random", share, logp)


def position(observation):
    episode, t = observation["position"] if isinstance(observation, dict) else observation
    return int(episode), int(t)


def as_stored(observation, stack):
    """RLlib's old stack keeps float64 as float32."""
    return tree.map_structure(
        lambda leaf: np.float32(leaf) if stack == "old" and leaf.dtype == float else leaf,
        observation,
    )


def assert_as_in_the_ledger(step, real, action_space, stack):
    np.testing.assert_equal(step.observation, as_stored(real.observation, stack))
    np.testing.assert_equal(step.next_observation, as_stored(real.next_observation, stack))
    executed = tree.flatten(as_executed(action_space, step.action))
    for stored, taken in zip(executed, tree.flatten(real.action), strict=True):
        np.testing.assert_allclose(stored, taken, atol=1e-5)
    for field in "reward", "terminated", "truncated", "info":
        assert getattr(step, field) == getattr(real, field), field


def assert_probabilities(step, case):
    if case.logged_share in (0, 1):
        assert step.logged == case.logged_share
    if case.policy == "random":
        assert step.action_logp is None
        assert (step.behavior_logp is not None) == (step.logged and case.logp_of_logged is not None)
        return
    n = case.serving.action_space.n
    is_favourite = step.action == (sum(position(step.observation)) + 1) % n
    logp = math.log(0.99 if is_favourite else 0.01 / (n - 1))
    assert step.action_logp == pytest.approx(logp, abs=1e-5)
    behavior = case.logp_of_logged if step.logged else logp
    assert step.behavior_logp == pytest.approx(behavior, abs=1e-5)


def assert_size(batch, mode, fragment_length, ledger):
    if mode == "truncate_episodes":
        assert len(batch) == fragment_length
        return
    numbers = dict.fromkeys(position(step.observation)[0] for step in batch)
    episodes = [ledger.episodes[number] for number in numbers]
    assert all(episode[-1].terminated or episode[-1].truncated for episode in episodes)
    assert len(batch) == sum(map(len, episodes))
    assert len(batch) - len(episodes[-1]) < fragment_length <= len(batch)


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize("adapter", ["simple", "off-policy", "part-off-policy", "multi"])
@pytest.mark.parametrize("stack", ["new", "old"])
@given(data=st.data(), fragment_length=fragment_lengths)
def test_batches_match_the_ledger(stack, adapter, mode, data, fragment_length):
    case = data.draw(cases(adapter))
    options = {"policy": case.policy, "batch_mode": mode, "fragment_length": fragment_length}
    with Rig(case.serving, stack, **options) as rig:
        batches = [rig.sample() for _ in range(3)]
    for batch in batches:
        assert_size(batch, mode, fragment_length, case.ledger)
    batches += rig.sample_all()  # What was still on its way when the env was closed.
    left_over = {id(step) for batch in batches[3:] for step in batch}

    arrived, ids = {}, {}
    for step in (step for batch in batches for step in batch):
        number, t = position(step.observation)
        assert t == step.t == len(arrived.setdefault(number, []))
        assert ids.setdefault(step.episode, number) == number
        arrived[number].append(step)
    assert len(ids) == len(arrived)
    for number, episode in enumerate(case.ledger.episodes):
        steps = arrived.get(number, [])
        # Closing cuts the open episodes off: an action may lack its next observation, and the
        # step before it may be marked truncated.
        assert len(episode) - 1 <= len(steps) <= len(episode)
        if steps and not episode[len(steps) - 1].truncated and id(steps[-1]) in left_over:
            steps[-1] = replace(steps[-1], truncated=False)
        for step, real in zip(steps, episode, strict=False):
            assert_as_in_the_ledger(step, real, case.serving.action_space, stack)
            assert_probabilities(step, case)


@pytest.mark.filterwarnings("ignore:.*Overriding environment rllib")
@pytest.mark.parametrize("stack", ["new", "old"])
@given(episode_lengths=lengths, truncate=endings, fragment_length=fragment_lengths)
def test_simple_serving_gives_the_data_of_rllibs_own_runner(
    stack, episode_lengths, truncate, fragment_length
):
    def make(_=None):
        return CountingEnv(episode_lengths, truncate=truncate)

    def configure(config):
        config.env_runners(explore=False, rollout_fragment_length=fragment_length)
        return config.env_runners(batch_mode="truncate_episodes")

    if stack == "new":
        config = configure(mock_config(stack, ScriptedRLModule)).environment(make)
        stock = build_quickly(
            SingleAgentEnvRunner, config=config.environment(disable_env_checking=True)
        )
    else:
        config = configure(mock_config(stack, ScriptedPolicy))
        stock = RolloutWorker(env_creator=make, default_policy_class=ScriptedPolicy, config=config)

    def data(batch):
        # The old stack's infos are left out: RLlib stores each one a row late.
        return [
            (
                (s.t, *s.observation, s.action, s.action_logp, s.reward, *s.next_observation),
                (s.terminated, s.truncated, s.info if stack == "new" else None),
            )
            for s in batch
        ]

    with Rig(SimpleServing(make()), stack, policy="scripted", configure=configure) as rig:
        for _ in range(3):
            assert data(rig.sample()) == data(sampled_steps(stock.sample()))
    stock.stop()
