"""Many agents and late rewards, from the calls to the fragments, with no RLlib behind them."""

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env._core.records import REMEMBERED_AGENTS, Ending
from tests.core.sampling import ONE_EPISODE, Ones, attach, steps_of
from tests.helpers import LONG_WAIT_S, NUMBER, collector_of, passive_env, set_clock

TERMINATED, TRUNCATED = Ending.TERMINATED, Ending.TRUNCATED


@pytest.fixture
def served(in_thread):
    """Serves an env, opens episode "e", and gives a function for that part of the batch."""

    def serve(env):
        sampling = in_thread(attach(env, Ones()).sample, ONE_EPISODE)
        env.start_episode("e")
        envs.append(env)
        return env, lambda: sampling.result(LONG_WAIT_S)[0]

    envs = []
    yield serve
    for env in envs:
        env.close()


def game(**options):
    return ee.ExternalMultiAgentEnv(spaces.Discrete(4), NUMBER, **options)


def lives(part):
    by_agent = {}
    for s in steps_of(part):
        by_agent.setdefault(s.agent, []).append(
            (s.observation, s.reward, s.next_observation, s.ending)
        )
    return by_agent


def test_only_the_observed_agents_act_and_the_others_earn_meanwhile(served):
    env, part = served(game())
    assert env.get_action("e", {"a": [0]}) == {"a": 1}
    env.log_returns("e", {"a": 1, 7: 0})
    assert env.get_action("e", {np.int64(7): [10]}) == {7: 1}
    env.log_returns("e", {"a": 2, 7: 4}, {"a": {"x": 1}, "__common__": {"y": 2}})
    assert env.get_actions({"e": {"a": [1]}}) == {"e": {"a": 1}}
    env.log_returns("e", {7: 8})
    env.end_episode("e", {"a": [2]})
    assert lives(part()) == {
        "a": [(0, 3, 1, None), (1, 0, 2, TERMINATED)],
        7: [(10, 12, 10, TERMINATED)],
    }
    assert steps_of(part())[0].info == {"x": 1, "__common__": {"y": 2}}
    assert (part().length, part().episode.length, part().episode.total_reward) == (3, 3, 15)
    assert {a: (t.length, t.total_reward) for a, t in part().episode.trajectories.items()} == {
        "a": (2, 3),
        7: (1, 12),
    }


def test_an_agent_that_is_marked_done_ends_with_its_last_reward(served):
    env, part = served(game())
    nobody = {"a": False, "b": False, "c": False, "__all__": False}
    env.get_action("e", {"a": [0], "b": [10], "c": [20]})
    env.log_returns("e", {"a": 1, "b": 1}, None, nobody)
    env.log_returns("e", {"a": 4}, "", nobody | {"a": True, "late": True}, truncated_dict={"c": 1})
    assert env.get_action("e", {"a": [1], "b": [11], "c": [21], "late": [0]}) == {"b": 1}
    with pytest.warns(ee.ExternalEnvWarning, match="agent 'a'.*marked as done.*a new id"):
        assert env.get_action("e", {"a": [2]}) == {}
    env.log_action("e", {"a": [2]}, {})
    env.log_returns("e", {"a": 0, "b": 2}, None, {"a": True, "__all__": True})
    assert env.get_action("e", {"b": [12], "new": [0]}) == {}
    env.end_episode("e", {"a": [9], "b": [99]})
    assert lives(part()) == {
        "a": [(0, 5, 1, TERMINATED)],
        "b": [(10, 1, 11, None), (11, 2, 12, TERMINATED)],
        "c": [(20, 0, 21, TRUNCATED)],
    }
    assert (part().episode.length, part().episode.ending) == (2, TERMINATED)
    with pytest.raises(ee.EpisodeEnded):
        env.end_episode("e", {})


@pytest.mark.parametrize(
    ("marks", "truncated"), [({"truncated_dict": {"__all__": True}}, False), ({}, True)]
)
def test_a_truncation_without_a_last_observation_is_kept_with_a_warning(served, marks, truncated):
    env, part = served(game())
    env.get_action("e", {"a": [0], "b": [10]})
    env.log_returns("e", {"a": 1, "b": 1}, **marks)
    with pytest.warns(ee.ExternalEnvWarning, match="agent 'b'.*without a last obs"):
        env.end_episode("e", {"a": [1]}, truncated=truncated)
    assert lives(part()) == {"a": [(0, 1, 1, TRUNCATED)], "b": [(10, 1, 10, TRUNCATED)]}


def test_logged_and_chosen_actions_side_by_side_are_one_env_step(served):
    env, part = served(game())
    for t in range(3):
        env.log_action("e", {"a": [t]}, {"a": 3}, action_logp={"a": -1})
        env.get_action("e", {"b": [t]})
    env.end_episode("e", {"a": [3], "b": [3]})
    assert [(s.agent, s.action, s.logp, s.env_step) for s in steps_of(part())] == [
        *(("a", 3, -1, t) for t in range(3)),
        *(("b", 1, -0.5, t) for t in range(3)),
    ]
    assert part().length == 3


def test_an_abandoned_episode_keeps_the_last_step_of_an_agent_that_was_done(served):
    env, part = served(game())
    env.get_action("e", {"a": [0], "b": [10]})
    env.log_returns("e", {"a": 1, "b": 1}, None, {"a": True})
    env.close()
    assert lives(part()) == {"a": [(0, 1, 0, TERMINATED)]}
    assert (part().episode.length, part().episode.ending) == (1, TRUNCATED)


def test_a_reward_before_an_agents_first_action_counts_in_the_returns_and_in_no_step(served):
    env, part = served(game())
    env.log_returns("e", {"small blind": -1, "big blind": -2, "dealer": 0})
    env.get_action("e", {"small blind": [0]})
    env.log_returns("e", {"small blind": 0.5, "big blind": 3})
    env.end_episode("e", {"small blind": [1]})
    assert lives(part()) == {"small blind": [(0, 0.5, 1, TERMINATED)]}
    assert part().episode.returns_by_agent() == {"small blind": -0.5, "big blind": 1}
    assert part().episode.total_reward == 0.5


@pytest.mark.parametrize("flagged", ["a", "__all__"])
@pytest.mark.parametrize("comes_in", ["get_action", "end_episode"])
def test_a_truncated_agents_last_observation_is_used_although_it_comes_late(
    served, flagged, comes_in
):
    env, part = served(game())
    env.get_action("e", {"a": [0], "b": [10]})
    env.log_returns("e", {"a": 1}, truncated_dict={flagged: True})
    env.get_action("e", {"b": [11]})
    if comes_in == "get_action":
        assert env.get_action("e", {"a": [1]}) == {}
    env.end_episode("e", {"a": [1 if comes_in == "end_episode" else 9], "b": [12]})
    assert lives(part())["a"] == [(0, 1, 1, TRUNCATED)]


def test_only_so_many_truncated_agents_wait_for_their_last_observations(served):
    env, _ = served(game())
    for agent in range(REMEMBERED_AGENTS + 5):
        env.log_action("e", {agent: [0]}, {agent: 0})
        env.log_returns("e", {}, truncated_dict={agent: True})
    env.log_action("e", {"host": [0]}, {"host": 0})
    assert list(collector_of(env).episodes.open["e"].finished) == [0, 1, 2, 3, 4]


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
    (lambda e: e.log_action("e", {"gone": [1]}, {"gone": 0}), ee.InvalidAction, "done.*a new id"),
    (lambda e: e.log_action("e", {}, {}, action_logp={"a": -1}), ee.InvalidCall, "no action"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_each_value_is_checked_against_its_own_agents_space(served, call, error, message):
    actions = {"a": spaces.Discrete(2), "b": NUMBER, "gone": spaces.Discrete(2)}
    observations = {"a": NUMBER, "b": spaces.Discrete(3), "gone": NUMBER}
    env, part = served(ee.ExternalMultiAgentEnv(actions, observations))
    env.log_action("e", {"gone": [0]}, {"gone": 0})
    env.log_returns("e", {}, None, {"gone": True})
    env.log_action("e", {"a": [0]}, {"a": 0})
    with pytest.raises(error, match=message):
        call(env)
    env.end_episode("e", {"a": [1]})
    assert lives(part()) == {"a": [(0, 0, 1, TERMINATED)], "gone": [(0, 0, 0, TERMINATED)]}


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
    env, part = served(passive_env(reward_window=3))
    for t in range(4):
        env.get_action("e", [t])
    for step in 0, 2, 1, np.int64(3), 0:
        env.log_returns("e", 10**step, {f"for {step}": True}, step=step)
    env.end_episode("e", [4])
    assert [step.reward for step in steps_of(part())] == [2, 10, 100, 1000]
    assert [list(step.info) for step in steps_of(part())] == [[f"for {n}"] for n in range(4)]
    assert part().episode.total_reward == 1112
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
    env, part = served(passive_env(reward_window=window))
    for t in range(4):
        env.log_action("e", [t], 0)
    with pytest.raises(error, match=message):
        env.log_returns("e", 1, step=step)
    env.end_episode("e", [4])
    assert [step.reward for step in steps_of(part())] == [0] * 4


def test_late_rewards_count_each_agents_own_actions(served):
    env, part = served(game(reward_window=5))
    for t, agent in enumerate("abab"):
        env.get_action("e", {agent: [t]})
    env.log_returns("e", {"a": 1, "b": 2}, step=0)
    with pytest.raises(ee.InvalidReward, match=r"agent 'c'.*have been 0 actions"):
        env.log_returns("e", {"a": 1, "c": 2}, step=0)
    env.close()
    assert lives(part()) == {"a": [(0, 1, 2, TRUNCATED)], "b": [(1, 2, 3, TRUNCATED)]}


def test_a_step_knows_its_env_step_when_agents_take_turns(served):
    env, part = served(game(reward_window=2))
    for t, agent in enumerate("abaa"):
        env.get_action("e", {agent: [t]})
        env.log_returns("e", {agent: 1})
    env.log_returns("e", {"a": 1}, step=1)
    env.end_episode("e", {"a": [4], "b": [4]})
    assert sorted((s.env_step, s.agent, s.reward) for s in steps_of(part())) == [
        (0, "a", 1),
        (1, "b", 1),
        (2, "a", 2),
        (3, "a", 1),
    ]


def test_agents_who_timed_out_together_still_make_one_env_step(served):
    env = game(action_timeout_s=0.01)
    env.start_episode("late")
    both = {"a": [0], "b": [0]}
    env.log_action("late", both, {"a": 0, "b": 0})
    with pytest.raises(ee.ActionTimeout):
        env.get_action("late", both)
    env.log_returns("late", {"a": 1, "b": 2}, step=0)
    env.end_episode("late", both)
    _, part = served(env)
    assert [(step.reward, step.env_step) for step in steps_of(part())] == [(1, 0), (2, 0)]
    assert part().length == 1


def test_a_logged_action_of_a_finished_agent_is_refused_and_changes_nothing(served):
    env, part = served(game())
    env.log_action("e", {"a": [0], "b": [10]}, {"a": 0, "b": 0})
    env.log_returns("e", {"a": 1}, None, {"a": True})
    with pytest.raises(ee.InvalidAction, match=r"^log_action.*agent 'a'.*marked as done"):
        env.log_action("e", {"a": [1], "b": [11]}, {"a": 0, "b": 0})
    env.log_action("e", {"a": [1], "b": [11]}, {"b": 0})
    env.end_episode("e", {"b": [12]})
    assert {agent: len(life) for agent, life in lives(part()).items()} == {"a": 1, "b": 2}


def test_an_agent_that_wins_before_it_has_acted_leaves_no_step_and_the_episode_goes_on(served):
    env, part = served(game())
    env.get_action("e", {"small blind": [0]})
    env.log_returns("e", {"small blind": -1, "big blind": 1}, None, {"__all__": True})
    env.end_episode("e", {"small blind": [1], "big blind": [1]})
    assert lives(part()) == {"small blind": [(0, -1, 1, TERMINATED)]}


def test_an_endless_episode_forgets_the_agents_that_finished_long_ago():
    env = game()
    env.start_episode("e")
    for agent in range(REMEMBERED_AGENTS + 5):
        env.log_action("e", {agent: [0]}, {agent: 0})
        env.log_returns("e", {}, None, {agent: True})
    episode = collector_of(env).episodes.open["e"]
    assert list(episode.finished) == list(range(4, REMEMBERED_AGENTS + 4))
    assert episode.unseen == set(episode.finished)


def test_a_last_observation_that_comes_late_is_ignored_once_and_then_draws_a_warning(served):
    env, _ = served(game())
    env.get_action("e", {"a": [0], "b": [0]})
    env.log_returns("e", {}, None, {"a": True})
    env.get_action("e", {"b": [1]})
    assert env.get_action("e", {"a": [1], "b": [2]}) == {"b": 1}
    with pytest.warns(ee.ExternalEnvWarning, match=r"^get_actions\(episode 'e', agent 'a'\): "):
        assert env.get_actions({"e": {"a": [2], "b": [3]}}) == {"e": {"b": 1}}


def test_an_agents_last_observation_is_not_taken_from_another_episode(served):
    env, part = served(game())
    env.get_actions({"e": {"a": [0], "b": [0]}, env.start_episode("f"): {"a": [5]}})
    env.log_returns("e", {}, None, {"a": True})
    env.get_actions({"e": {"a": [1], "b": [1]}, "f": {"a": [6]}})
    env.end_episode("e", {"b": [2]})
    assert lives(part())["a"] == [(0, 0, 1, TERMINATED)]


def test_a_reward_for_many_agents_restarts_the_timeout():
    env, now = game(episode_timeout_s=10), [0]
    set_clock(env, lambda: now[0])
    env.start_episode("e")
    for now[0] in 9, 18:
        env.log_returns("e", {})
    now[0] = 28
    with pytest.raises(ee.EpisodeEnded, match=r"without a call\. Begin another"):
        env.log_returns("e", {})
    with pytest.raises(ee.EpisodeEnded, match=r"Log late rewards before end_episode"):
        env.log_returns("e", {}, step=0)


def test_an_agent_without_a_last_observation_repeats_its_latest_one(served):
    env, part = served(game())
    for number in range(3):
        env.get_action("e", {"a": [number]})
    env.end_episode("e", {})
    assert lives(part())["a"][-1] == (2, 0, 2, TERMINATED)
