"""Which steps make up a batch, and when their rows are freed."""

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env._core import buffer
from external_env._core.batching import BatchSize, Unit
from external_env._core.buffer import OBSERVATION
from external_env._core.records import Ending
from tests.core.sampling import ONE_EPISODE, ONE_STEP, attach, log_episode, steps_of
from tests.helpers import LONG_WAIT_S, NUMBER, collector_of, passive_env

STEPS, WHOLE, EPISODES = Unit.STEPS, Unit.STEPS_IN_WHOLE_EPISODES, Unit.EPISODES


def log_steps(env, episode_id, count):
    """Leaves the episode open, with so many complete steps."""
    env.start_episode(episode_id)
    for t in range(count + 1):
        env.log_action(episode_id, [t], 0)


def drain(sampler, env):
    """Has the policy see every call, so that all complete steps are waiting."""
    while collector_of(env).backlog:
        sampler.gather(BatchSize(10**6, STEPS), 0.01)
    return sampler


def take(sampler, amount, unit):
    """(episode id, step numbers, whether the episode is over) for each part."""
    parts = sampler.take(BatchSize(amount, unit))
    return [(p.episode.id, [step.t for step in steps_of(p)], p.is_last) for p in parts]


def most(sampler, unit):
    return next(n for n in range(100) if not sampler.gather(BatchSize(n + 1, unit), 0))


def test_a_batch_of_steps_is_exact_and_the_rest_waits():
    env = passive_env()
    log_steps(env, "a", 2)
    log_episode(env, "b", 3)
    sampler = drain(attach(env), env)
    assert most(sampler, STEPS) == 5
    assert take(sampler, 3, STEPS) == [("a", [0, 1], False), ("b", [0], False)]
    assert most(sampler, STEPS) == most(sampler, WHOLE) == 2
    assert take(sampler, 3, STEPS) == [("b", [1, 2], True)]
    assert take(sampler, 3, STEPS) == []


def test_whole_episodes_are_taken_in_the_order_that_they_ended_until_there_are_enough_steps():
    env = passive_env()
    log_steps(env, "a", 3)
    log_episode(env, "b", 2)
    log_episode(env, "c", 2)
    sampler = drain(attach(env), env)
    assert most(sampler, WHOLE) == 4
    env.end_episode("a", [4])
    assert take(drain(sampler, env), 3, WHOLE) == [("b", [0, 1], True), ("c", [0, 1], True)]
    assert most(sampler, WHOLE) == 4


def test_a_batch_of_episodes_counts_only_ended_ones():
    env = passive_env()
    log_steps(env, "a", 1)
    log_episode(env, "b", 2)
    log_episode(env, "c", 1)
    sampler = drain(attach(env), env)
    assert most(sampler, EPISODES) == 2
    assert take(sampler, 2, EPISODES) == [("b", [0, 1], True), ("c", [0], True)]


def test_the_ending_is_put_on_the_last_step_alone():
    env = passive_env()
    log_steps(env, "a", 2)
    env.end_episode("a", [3], truncated=True)
    sampler = drain(attach(env), env)
    parts = [*sampler.sample(ONE_STEP), *sampler.sample(BatchSize(2, STEPS))]
    assert [s.ending for part in parts for s in steps_of(part)] == [None, None, Ending.TRUNCATED]


def test_an_episode_abandoned_after_its_steps_have_gone_is_reported_once():
    env = passive_env()
    log_steps(env, "a", 1)
    sampler = attach(env)
    sampler.sample(ONE_STEP)
    collector_of(env).abandon("a", "was left")
    assert most(drain(sampler, env), EPISODES) == 0
    assert take(sampler, 1, STEPS) == [("a", [], True)]
    assert take(sampler, 1, STEPS) == []


@pytest.mark.parametrize(("by_agent", "sizes"), [(False, [4, 2]), (True, [2, 2, 2])])
def test_agents_that_act_together_are_one_step_unless_each_counts(by_agent, sizes):
    env = ee.ExternalMultiAgentEnv(spaces.Discrete(2), NUMBER)
    env.start_episode("a")
    for t in range(3):
        env.log_action("a", {"x": [t], "y": [t]}, {"x": 0, "y": 0})
    env.log_returns("a", {}, truncated_dict={"x": True})
    env.end_episode("a", {"x": [3], "y": [3]})
    sampler = drain(attach(env, counts_agent_steps=by_agent), env)
    assert most(sampler, WHOLE) == (6 if by_agent else 3)
    parts = [sampler.take(BatchSize(2, STEPS))[0] for _ in sizes]
    assert [len(steps_of(part)) for part in parts] == sizes
    assert sum(part.length for part in parts) == 3
    assert {s.agent: s.ending for s in steps_of(parts[-1])} == {
        "x": Ending.TRUNCATED,
        "y": Ending.TERMINATED,
    }


def play_across_new_weights(env, sampler, in_thread):
    """The policy acts in "stale" before the weights change, and in "fresh" after."""
    for episode_id in "stale", "fresh":
        asking = in_thread(env.get_action, env.start_episode(episode_id), [0])
        while not asking.done():
            sampler.gather(BatchSize(100, STEPS), 0.01)
        asking.result(LONG_WAIT_S)
        if episode_id == "stale":
            sampler.note_new_weights()
        env.end_episode(episode_id, [1])
    drain(sampler, env)


@pytest.mark.parametrize("unit", [EPISODES, WHOLE])
def test_evaluation_drops_the_episodes_that_began_under_earlier_weights(in_thread, unit):
    env = passive_env()
    sampler = attach(env, is_evaluation=True)
    play_across_new_weights(env, sampler, in_thread)
    assert most(sampler, unit) == 1
    assert take(sampler, 2, unit) == [("fresh", [0], True)]
    assert take(sampler, 2, STEPS) == []


@pytest.mark.parametrize("waits_too_long", [False, True])
def test_in_training_such_an_episode_waits_for_a_batch_of_steps(in_thread, caplog, waits_too_long):
    env = passive_env()
    sampler = attach(env)
    play_across_new_weights(env, sampler, in_thread)
    assert (most(sampler, WHOLE), most(sampler, EPISODES)) == (2, 1)
    assert take(sampler, 2, EPISODES) == [("fresh", [0], True)]
    if waits_too_long:
        sampler.note_new_weights()
    assert take(sampler, 2, EPISODES) == []
    assert take(sampler, 2, WHOLE) == ([] if waits_too_long else [("stale", [0], True)])
    assert ("1 episodes that began under earlier weights" in caplog.text) == waits_too_long


def test_a_fragment_is_preceded_by_the_lookback_steps_and_their_infos():
    env = passive_env()
    env.start_episode("a")
    for t in range(8):
        env.log_action("a", [t], 0)
        env.log_returns("a", t, {"t": t})
    sampler = attach(env, lookback=2)
    for first, start, stop in (0, 0, 1), (0, 1, 4), (2, 4, 6):
        (fragment,) = sampler.sample(BatchSize(stop - start, STEPS))[0].fragments
        assert (fragment.start, fragment.stop, fragment.size) == (start, stop, stop - first)
        assert fragment.columns[OBSERVATION, 0][:, 0].tolist() == list(range(first, stop + 1))
        assert fragment.infos == {t: {"t": t} for t in range(max(0, first - 1), stop)}
    env.end_episode("a", [8])
    assert sampler.sample(ONE_EPISODE)[0].episode.total_reward == sum(range(8))


@pytest.mark.parametrize("trains", [True, False])
def test_an_endless_episode_holds_only_its_latest_steps(trains):
    env = passive_env(reward_window=2)
    sampler = attach(env, lookback=1)
    env.start_episode("a", trains)
    for t in range(200):
        env.log_action("a", [t], 0)
        env.log_returns("a", 1, {"t": t}, step=max(0, t - 1))
        if t % 10 == 9:
            drain(sampler, env).take(BatchSize(100, STEPS))
    (trajectory,) = collector_of(env).episodes.open["a"].trajectories.values()
    assert (trajectory.first, len(trajectory.rows), len(trajectory.rewards)) == (196, 4, 4)
    assert sorted(trajectory.infos) == [195, 196, 197, 198]
    assert collector_of(env).buffer._tables[trajectory.layouts].capacity == 16


def test_large_arrays_are_given_back_once_they_are_empty():
    image = np.zeros((2048, 2048), np.uint8)
    env = passive_env(observation_space=spaces.Box(0, 255, image.shape, np.uint8))
    sampler = attach(env)
    for episode_id in "ab":
        env.log_action(env.start_episode(episode_id), image + 1, 0)
        env.end_episode(episode_id, image + 2)
        (step,) = steps_of(sampler.sample(ONE_EPISODE)[0])
        assert (step.observation, step.next_observation) == (1, 2)
        assert [table.columns for table in collector_of(env).buffer._tables.values()] == [{}]


def test_a_batch_of_whole_episodes_takes_no_more_than_it_needs():
    env = passive_env()
    for name in "abc":
        log_episode(env, name, 2)
    sampler = drain(attach(env), env)
    assert take(sampler, 2, WHOLE) == [("a", [0, 1], True)]
    assert take(sampler, 2, STEPS) == [("b", [0, 1], True)]


def test_the_buffer_grows_by_as_much_as_one_call_needs():
    env = passive_env()
    sampler, names = attach(env), [env.start_episode(n) for n in range(100)]
    with collector_of(env).expecting(BatchSize(100, STEPS)):
        for _ in range(2):
            assert env.get_actions({n: [n % 4] for n in names}) == {n: n % 4 for n in names}
    parts = sampler.take(BatchSize(100, STEPS))
    assert [step.action for part in parts for step in steps_of(part)] == [n % 4 for n in names]


def test_each_stale_episode_waits_through_one_change_of_the_weights_before_it_is_dropped(caplog):
    env = passive_env()
    sampler = attach(env)
    for name in "ab":
        with collector_of(env).expecting(BatchSize(99, STEPS)):
            env.get_action(env.start_episode(name), [0])
            env.end_episode(name, [1])
        sampler.note_new_weights()
        assert sampler.take(ONE_EPISODE) == []
    assert caplog.messages == [
        "1 episodes that began under earlier weights were dropped, because every batch since has "
        "been sized in episodes. Size batches in steps to train on them."
    ]
    assert take(sampler, 9, STEPS) == [("b", [0], True)]
    assert not collector_of(env).batcher._passed_over


def test_an_episode_that_ends_after_its_steps_have_gone_adds_no_length_and_leaves_no_info():
    env = passive_env()
    env.start_episode("a")
    for t in range(9):
        env.log_action("a", [t], 0)
        env.log_returns("a", 1, {"t": t})
    sampler = attach(env)
    for _ in range(2):
        sampler.sample(BatchSize(4, STEPS))
    assert list(collector_of(env).episodes.open["a"].trajectories[None].infos) == [7, 8]
    env.close()
    assert [(part.length, part.is_last) for part in sampler.sample(ONE_STEP)] == [(0, True)]


def test_large_arrays_stay_while_they_hold_a_step(monkeypatch):
    monkeypatch.setattr(buffer, "_LARGE", 0)
    env = passive_env()
    log_episode(env, "a", 2)
    sampler = drain(attach(env), env)
    assert [take(sampler, 1, STEPS) for _ in range(2)] == [[("a", [0], False)], [("a", [1], True)]]
