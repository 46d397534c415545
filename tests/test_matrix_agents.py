"""The matrix for many agents and for late rewards, against the ledger that the env keeps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from external_env.testing import Rig
from mock_envs import CountingAgentsEnv, CountingEnv, Life
from serving_adapters import MultiAgentServing
from tests.helpers import Script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"]),
    pytest.mark.parametrize("stack", ["new", "old"]),
]


@st.composite
def games(draw):
    length, lives = draw(st.integers(1, 9)), {"host": Life()}
    for name in range(draw(st.integers(0, 3))):
        joins = draw(st.integers(0, length - 1))
        leaves = draw(st.none() | st.integers(joins + 1, length))
        lives[f"guest {name}"] = Life(joins, leaves, draw(st.booleans()), draw(st.integers(2, 4)))
    flags = {"turn_based": draw(st.booleans()), "truncate": draw(st.booleans())}
    return CountingAgentsEnv(lives, length, **flags), length


def assert_each_life_arrives_once_in_order(steps, ledger):
    arrived = {}
    for step in steps:
        number, t = map(int, step.observation)
        real = ledger.episodes[number][t]
        assert t == step.t == arrived.setdefault(number, 0)
        arrived[number] += 1
        for name in "action", "reward", "next_observation", "terminated", "truncated":
            np.testing.assert_equal(getattr(step, name), getattr(real, name), name)
    return arrived


@given(game=games(), fragment=st.integers(1, 12), window=st.integers(0, 2), by_agent=st.booleans())
def test_many_agents_match_the_ledger(stack, mode, game, fragment, window, by_agent):
    (env, length), counts, steps = game, [], []

    def configure(config):
        config.multi_agent(count_steps_by="agent_steps" if by_agent else "env_steps")

    serving = MultiAgentServing(env, reward_window=window)
    with Rig(serving, stack, batch_mode=mode, fragment_length=fragment, configure=configure) as rig:
        sample = rig.runner.sample

        def count_and_sample():
            raw = sample()
            counts.append(sum(map(len, raw)) if stack == "new" else raw.env_steps())
            return raw

        rig.runner.sample = count_and_sample
        batches = [rig.sample() for _ in range(4)]
    steps = [step for batch in batches for step in batch]
    arrived = assert_each_life_arrives_once_in_order(steps, env.ledger)
    assert all(step.agent == env.agent_of[int(step.observation[0])] for step in steps)
    sizes = list(map(len, batches)) if by_agent else counts
    if mode == "truncate_episodes":
        assert sizes == [fragment] * 4
    else:
        assert min(sizes) >= fragment
        assert {count % length for count in counts} == {0}
        whole = [len(life) for life in env.ledger.episodes[: max(arrived) + 1]]
        assert [arrived.get(number, 0) for number in range(len(whole))] == whole


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    delays=st.lists(st.integers(0, 4), min_size=1, max_size=5),
    fragment=st.integers(1, 12),
)
def test_late_rewards_match_the_ledger(stack, mode, lengths, delays, fragment):
    simulator = CountingEnv(lengths, truncate=(False, True))

    def loop(env):
        while True:
            episode, (observation, _), due = env.start_episode(), simulator.reset(), []
            for t in range(max(lengths)):
                action = env.get_action(episode, observation)
                observation, reward, terminated, truncated, info = simulator.step(action)
                due.append((t + delays[t % len(delays)], t, reward, info))
                for when, step, late, late_info in due:
                    if when == t or (when > t and (terminated or truncated)):
                        env.log_returns(episode, late, late_info, step=step)
                if terminated or truncated:
                    break
            env.end_episode(episode, observation, truncated=truncated)

    spaces = simulator.action_space, simulator.observation_space
    env = Script(loop, *spaces, reward_window=max(delays))
    with Rig(env, stack, batch_mode=mode, fragment_length=fragment) as rig:
        steps = [step for _ in range(4) for step in rig.sample()]
    assert len(steps) == 4 * fragment or mode == "complete_episodes"
    assert_each_life_arrives_once_in_order(steps, simulator.ledger)
    assert all(step.info["position"] == tuple(step.observation) for step in steps)
