"""Many agents and late rewards, from the calls to the chunks, with no RLlib behind them."""

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env.core.batching import Quota, Unit
from external_env.core.records import Choice, Chooser, Ending, Tally
from external_env.core.sampler import Sampler
from tests.helpers import NUMBER, PATIENCE_S, passive_env

TERMINATED, TRUNCATED = Ending.TERMINATED, Ending.TRUNCATED


class Ones:
    """A consumer that always chooses action 1."""

    def decide(self, turns):
        return [turn.logged or Choice(1, Chooser.POLICY) for turn in turns]

    def keeps(self, episode):
        return True

    conclude = confirm = retract = lambda self, event: None


@pytest.fixture
def served(in_thread):
    """Serves an env, opens episode "e", and gives a function for that episode's one chunk."""

    def serve(env):
        sample = Sampler(env._attach_sampler(), Ones()).sample
        sampling = in_thread(sample, Quota(1, Unit.EPISODES))
        env.start_episode("e")
        envs.append(env)
        return env, lambda: sampling.result(PATIENCE_S)[0]

    envs = []
    yield serve
    for env in envs:
        env.close()


def game(**options):
    return ee.ExternalMultiAgentEnv(spaces.Discrete(4), NUMBER, **options)


def lives(chunk):
    return {
        agent: [(s.observation[0], s.reward, s.next_observation[0], s.ending) for s in steps]
        for agent, steps in chunk.by_agent().items()
    }


def test_only_the_observed_agents_act_and_the_others_earn_meanwhile(served):
    env, chunk = served(game())
    assert env.get_action("e", {"a": [0]}) == {"a": 1}
    env.log_returns("e", {"a": 1, 7: 0})
    assert env.get_action("e", {np.int64(7): [10]}) == {7: 1}
    env.log_returns("e", {"a": 2, 7: 4}, {"a": {"x": 1}, "__common__": {"y": 2}})
    assert env.get_actions({"e": {"a": [1]}}) == {"e": {"a": 1}}
    env.log_returns("e", {7: 8})
    env.end_episode("e", {"a": [2]})
    assert lives(chunk()) == {
        "a": [(0, 3, 1, None), (1, 0, 2, TERMINATED)],
        7: [(10, 12, 10, TERMINATED)],
    }
    assert chunk().steps[0].info == {"x": 1, "__common__": {"y": 2}}
    assert (chunk().length, chunk().summary.length, chunk().summary.total_reward) == (3, 3, 15)
    assert chunk().summary.agents == {"a": Tally(2, 3), 7: Tally(1, 12)}


def test_an_agent_that_is_marked_done_ends_with_its_last_reward(served):
    env, chunk = served(game())
    nobody = {"a": False, "b": False, "c": False, "__all__": False}
    env.get_action("e", {"a": [0], "b": [10], "c": [20]})
    env.log_returns("e", {"a": 1, "b": 1}, None, nobody)
    env.log_returns("e", {"a": 4}, "", nobody | {"a": True, "late": True}, truncated_dict={"c": 1})
    assert env.get_action("e", {"a": [1], "b": [11], "c": [21], "late": [0]}) == {"b": 1}
    assert env.get_action("e", {"a": [2]}) == {}
    env.log_action("e", {"a": [2]}, {})
    env.log_returns("e", {"a": 0, "b": 2}, None, {"a": True, "__all__": True})
    assert env.get_action("e", {"b": [12], "new": [0]}) == {}
    env.end_episode("e", {"a": [9], "b": [99]})
    assert lives(chunk()) == {
        "a": [(0, 5, 1, TERMINATED)],
        "b": [(10, 1, 11, None), (11, 2, 12, TERMINATED)],
        "c": [(20, 0, 21, TRUNCATED)],
    }
    assert (chunk().summary.length, chunk().summary.ending) == (2, TERMINATED)
    with pytest.raises(ee.EpisodeEnded):
        env.end_episode("e", {})


@pytest.mark.parametrize(
    ("marks", "truncated"), [({"truncated_dict": {"__all__": True}}, False), ({}, True)]
)
def test_a_truncation_without_a_last_observation_is_kept_with_a_warning(served, marks, truncated):
    env, chunk = served(game())
    env.get_action("e", {"a": [0], "b": [10]})
    env.log_returns("e", {"a": 1, "b": 1}, **marks)
    with pytest.warns(ee.ExternalEnvWarning, match="agent 'b'.*without a last obs"):
        env.end_episode("e", {"a": [1]}, truncated=truncated)
    assert lives(chunk()) == {"a": [(0, 1, 1, TRUNCATED)], "b": [(10, 1, 10, TRUNCATED)]}


def test_logged_and_chosen_actions_side_by_side_are_one_env_step(served):
    env, chunk = served(game())
    for t in range(3):
        env.log_action("e", {"a": [t]}, {"a": 3}, action_logp={"a": -1})
        env.get_action("e", {"b": [t]})
    env.end_episode("e", {"a": [3], "b": [3]})
    assert [(s.agent, s.choice.action, s.choice.logp, s.counts) for s in chunk().steps] == [
        ("a", 3, -1, False),
        ("b", 1, None, True),
    ] * 3


def test_an_abandoned_episode_keeps_the_last_step_of_an_agent_that_was_done(served):
    env, chunk = served(game())
    env.get_action("e", {"a": [0], "b": [10]})
    env.log_returns("e", {"a": 1, "b": 1}, None, {"a": True})
    env.close()
    assert lives(chunk()) == {"a": [(0, 1, 0, TERMINATED)]}
    assert (chunk().summary.length, chunk().summary.ending) == (1, TRUNCATED)


def test_a_reward_before_an_agents_first_action_draws_a_warning_unless_it_is_zero(served):
    env, _ = served(game())
    env.log_returns("e", {"a": 0})
    with pytest.warns(ee.ExternalEnvWarning, match="agent 'a'.*no action yet"):
        env.log_returns("e", {"a": 1})


BAD_CALLS = [
    (lambda e: e.log_returns("e", 1.0), ee.InvalidReward, "reward_dict is 1.0.*dict by agent"),
    (lambda e: e.log_returns("e", {"a": 5, "b": np.nan}), ee.InvalidReward, "agent 'b'.*NaN"),
    (lambda e: e.log_returns("e", {"a": 5, "gone": 1}), ee.StepGone, "has finished"),
    (lambda e: e.log_returns("e", {"a": 5}, None, {"z": True}), ee.UnknownAgent, "no agent 'z'"),
    (lambda e: e.log_returns("e", {"a": 5}, None, True), ee.InvalidCall, "done_dict is True"),
    (lambda e: e.log_returns("e", {"a": 5}, {"a": 3}), ee.InvalidInfo, "agent 'a'"),
    (lambda e: e.get_action("e", [0]), ee.InvalidObservation, "dict by agent"),
    (lambda e: e.get_action("e", {None: [0]}), ee.UnknownAgent, "strings or integers"),
    (lambda e: e.get_action("e", {"a": [0], "b": [0]}), ee.InvalidObservation, "'b'.*shape"),
    (lambda e: e.log_action("e", {"b": 0}, {"b": 1}), ee.InvalidAction, "'b'.*shape"),
    (lambda e: e.log_action("e", {"a": [0], "b": 0}, {"a": 1}), ee.InvalidAction, "only one of"),
    (lambda e: e.log_action("e", {}, {}, action_logp={"a": -1}), ee.InvalidCall, "no action"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_each_value_is_checked_against_its_own_agents_space(served, call, error, message):
    actions = {"a": spaces.Discrete(2), "b": NUMBER, "gone": spaces.Discrete(2)}
    observations = {"a": NUMBER, "b": spaces.Discrete(3), "gone": NUMBER}
    env, chunk = served(ee.ExternalMultiAgentEnv(actions, observations))
    env.log_returns("e", {}, None, {"gone": True})
    env.log_action("e", {"a": [0]}, {"a": 0})
    with pytest.raises(error, match=message):
        call(env)
    env.end_episode("e", {"a": [1]})
    assert lives(chunk()) == {"a": [(0, 0, 1, TERMINATED)]}


def test_dict_spaces_with_the_same_keys_are_by_agent_unless_other_agents_are_named():
    both = spaces.Dict(a=NUMBER, b=NUMBER)
    by_agent = ee.ExternalMultiAgentEnv(both, both)
    by_agent.log_action(by_agent.start_episode(), {"a": [0]}, {"a": [0]})
    shared, value = ee.ExternalMultiAgentEnv(both, both, agents=["x"]), {"a": [0], "b": [0]}
    shared.log_action(shared.start_episode("e"), {"x": value}, {"x": value})
    with pytest.raises(ee.UnknownAgent, match=r"the agents are \['x'\]"):
        shared.log_action("e", {"a": value}, {"a": value})


@pytest.mark.parametrize(
    ("actions", "agents"),
    [({}, None), ({"a": NUMBER}, ["b"]), (NUMBER, "ab"), (NUMBER, [1.5]), (NUMBER, ["__all__"])],
)
def test_agents_that_cannot_be_are_refused(actions, agents):
    with pytest.raises(ee.ConfigurationError, match="agents are"):
        ee.ExternalMultiAgentEnv(actions, NUMBER, agents=agents)


def test_late_rewards_land_on_their_own_steps(served):
    env, chunk = served(passive_env(reward_window=3))
    for t in range(4):
        env.get_action("e", [t])
    for step in 0, 2, 1, np.int64(3), 0:
        env.log_returns("e", 10**step, {f"for {step}": True}, step=step)
    env.end_episode("e", [4])
    assert [step.reward for step in chunk().steps] == [2, 10, 100, 1000]
    assert [list(step.info) for step in chunk().steps] == [[f"for {n}"] for n in range(4)]
    assert chunk().summary.total_reward == 1112
    with pytest.raises(ee.EpisodeEnded, match="reward_window"):
        env.log_returns("e", 1, step=3)


@pytest.mark.parametrize(
    ("window", "step", "error", "message"),
    [
        (0, 2, ee.StepGone, "since reward_window=0.*reward_window=1 or more"),
        (2, 0, ee.StepGone, "since reward_window=2.*reward_window=3 or more"),
        (2, 4, ee.InvalidReward, "there have been 4 actions"),
        *((2, step, ee.InvalidReward, "an action's number") for step in (-1, 1.0, True)),
    ],
)
def test_a_reward_that_cannot_reach_its_step_goes_to_no_other(served, window, step, error, message):
    env, chunk = served(passive_env(reward_window=window))
    for t in range(4):
        env.log_action("e", [t], 0)
    with pytest.raises(error, match=message):
        env.log_returns("e", 1, step=step)
    env.end_episode("e", [4])
    assert [step.reward for step in chunk().steps] == [0] * 4


def test_late_rewards_count_each_agents_own_actions(served):
    env, chunk = served(game(reward_window=5))
    for t, agent in enumerate("abab"):
        env.get_action("e", {agent: [t]})
    env.log_returns("e", {"a": 1, "b": 2}, step=0)
    with pytest.raises(ee.InvalidReward, match=r"agent 'c'.*have been 0 actions"):
        env.log_returns("e", {"a": 1, "c": 2}, step=0)
    env.close()
    assert lives(chunk()) == {"a": [(0, 1, 2, TRUNCATED)], "b": [(1, 2, 3, TRUNCATED)]}


def test_a_step_knows_its_env_step_and_whether_it_was_amended(served):
    env, chunk = served(game(reward_window=2))
    for t, agent in enumerate("abaa"):
        env.get_action("e", {agent: [t]})
        env.log_returns("e", {agent: 1})
    env.log_returns("e", {"a": 1}, step=1)
    env.end_episode("e", {"a": [4], "b": [4]})
    assert {
        agent: [(step.env_t, step.is_amended) for step in steps]
        for agent, steps in chunk().by_agent().items()
    } == {"a": [(0, False), (2, True), (3, False)], "b": [(1, False)]}


def test_agents_who_timed_out_together_still_make_one_env_step(served):
    env = game(action_timeout_s=0.01)
    env.start_episode("late")
    both = {"a": [0], "b": [0]}
    env.log_action("late", both, {"a": 0, "b": 0})
    with pytest.raises(ee.ActionTimeout):
        env.get_action("late", both)
    env.log_returns("late", {"a": 1, "b": 2}, step=0)
    env.end_episode("late", both)
    _, chunk = served(env)
    assert [(step.reward, step.counts) for step in chunk().steps] == [(1, False), (2, True)]
