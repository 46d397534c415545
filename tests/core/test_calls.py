"""What a call says when it is refused, and what its caller gets to keep."""

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env._core.agents import table_for
from external_env._core.batching import BatchRules
from external_env._core.calls import validator_for
from external_env._core.collector import Collector
from external_env._core.sampler import Sampler
from external_env._spaces.spaces import Spaces
from tests.core.sampling import ONE_EPISODE, Echo, steps_of
from tests.helpers import NUMBER

SEEN, DONE = {"a": [0]}, {"a": [1]}


def open_calls(described, **options):
    collector = Collector(table_for(described), max_backlog=100, action_timeout_s=None)
    calls = validator_for(collector, described, strict=False, **options)
    calls.start_episode("e", True)
    return calls, collector


@pytest.fixture
def calls():
    return open_calls(Spaces.multi(NUMBER, NUMBER, None))[0]


@pytest.mark.parametrize(
    ("call", "arguments", "name", "error"),
    [
        ("get_action", [7], "observation_dict", ee.InvalidObservation),
        ("log_action", [SEEN, 7, None], "action_dict", ee.InvalidAction),
        ("log_action", [SEEN, DONE, 7], "action_logp", ee.InvalidAction),
        ("log_returns", [7, None, None], "reward_dict", ee.InvalidReward),
        ("log_returns", [{}, 7, None], "info_dict", ee.InvalidInfo),
        ("log_returns", [{}, None, None, 7], "multiagent_done_dict", ee.InvalidCall),
        ("log_returns", [{}, None, None, None, 7], "truncated_dict", ee.InvalidCall),
    ],
)
def test_an_argument_that_is_not_by_agent_is_named(calls, call, arguments, name, error):
    with pytest.raises(error) as raised:
        getattr(calls, call)("e", *arguments)
    assert str(raised.value) == (
        f"{call}(episode 'e'): {name} is 7, but this env has many agents. The episode is "
        "unchanged; pass a dict by agent id."
    )


@pytest.mark.parametrize(
    ("logp", "message"),
    [
        ({"a": "likely"}, r"^log_action\(episode 'e', agent 'a'\): action_logp is 'likely'"),
        ({"b": -1.0}, r"agent 'b'\): there is an action_logp, but no .* unchanged; pass both\.$"),
    ],
)
def test_a_bad_probability_names_its_agent(calls, logp, message):
    with pytest.raises(ee.InvalidCall, match=message):
        calls.log_action("e", SEEN, DONE, logp)


@pytest.mark.parametrize("step", [-1, 1.0, True])
def test_a_step_is_a_whole_number(calls, step):
    with pytest.raises(ee.InvalidReward) as raised:
        calls.log_returns("e", {}, None, step)
    assert str(raised.value) == (
        f"log_returns(episode 'e'): step is {step}. The episode is unchanged; pass an action's "
        "number, from 0."
    )


@pytest.mark.parametrize("flags", [({"a": True}, None), (None, {"a": True})])
def test_one_agent_takes_no_flags(flags):
    calls, _ = open_calls(Spaces.single(NUMBER, NUMBER))
    with pytest.raises(ee.InvalidCall, match="only an env with many agents takes dicts of flags"):
        calls.log_returns("e", 1, None, None, *flags)


def test_an_info_without_a_reward_pays_nothing():
    calls, collector = open_calls(Spaces.multi(NUMBER, NUMBER, None))
    calls.log_action("e", {np.str_("a"): [0]}, DONE, None)
    calls.log_returns("e", {}, {"a": {"seen": True}}, None)
    calls.end_episode("e", SEEN, False)
    (part,) = Sampler(collector, Echo(), BatchRules()).sample(ONE_EPISODE)
    (step,) = steps_of(part)
    assert (type(step.agent), step.agent, step.reward, step.info) == (str, "a", 0, {"seen": True})


@pytest.mark.parametrize(
    "call",
    [
        lambda calls: calls.log_action("e", [11], [0], None),
        lambda calls: calls.log_action("e", [0], [-11], None),
        lambda calls: calls.log_returns("e", 11.0, None, None),
    ],
    ids=["observation", "action", "reward"],
)
def test_a_servers_limit_holds_for_every_number(call):
    calls, _ = open_calls(Spaces.single(NUMBER, NUMBER), largest=10)
    calls.log_action("e", [10], [-10], None)
    calls.log_returns("e", [10], None, None)
    with pytest.raises(ee.InvalidCall, match="beyond the limit of 10") as raised:
        call(calls)
    assert str(raised.value).endswith(
        "; fix the value, or raise the server's limits={'magnitude': ...}."
    )


def test_a_server_hears_every_warning_in_full():
    heard = []
    calls, _ = open_calls(Spaces.multi(NUMBER, NUMBER, None), on_warning=heard.append)
    for episode in "e", calls.start_episode("f", True):
        calls.log_action(episode, SEEN, DONE, None)
        calls.end_episode(episode, {}, True)
    cut = (
        "end_episode(episode 'e', agent 'a'): the agent is truncated without a last observation, "
        "so the learner bootstraps from the one before. Pass one for every agent."
    )
    assert heard == [cut, cut.replace("'e'", "'f'")]


def test_spaces_read_back_as_they_were_declared():
    actions = {"a": spaces.Discrete(2), "b": spaces.Discrete(3)}
    assert Spaces.multi(actions, NUMBER, None).as_declared() == (
        actions,
        {"a": NUMBER, "b": NUMBER},
    )
    assert Spaces.single(actions["a"], NUMBER).as_declared() == (actions["a"], NUMBER)
    with pytest.raises(ee.ConfigurationError, match=r"for \['a', 'b'\], but .* are \['c'\]"):
        Spaces.multi(actions, NUMBER, ["c"])


@pytest.mark.parametrize(
    ("other", "is_shared"),
    [
        (spaces.Dict([("x", NUMBER), ("y", spaces.Box(1, 2))]), True),
        (spaces.Dict([("y", spaces.Box(1, 2)), ("x", NUMBER)]), False),
        (spaces.Dict([("x", NUMBER), ("y", spaces.Box(1.000001, 2))]), False),
        (spaces.Dict([("x", NUMBER), ("y", spaces.Box(1, 2.000001))]), False),
        (spaces.Dict([("x", NUMBER), ("y", spaces.Box(1, 2, dtype=np.int64))]), False),
    ],
)
def test_agents_share_their_rows_only_if_their_spaces_are_exactly_alike(other, is_shared):
    one = spaces.Dict([("x", NUMBER), ("y", spaces.Box(1, 2))])
    layouts = Spaces.multi(NUMBER, {"a": one, "b": other}, None).layouts
    assert (layouts["a"] is layouts["b"]) == is_shared


def test_the_info_of_a_plain_reward_is_checked_and_copied_too():
    calls, collector = open_calls(Spaces.single(NUMBER, NUMBER))
    calls.log_action("e", [0], [0], None)
    calls.log_returns("e", 1.0, info := {"valves": [1]}, None)
    info["valves"].append(2)
    for empty in [], 0:
        with pytest.raises(ee.InvalidInfo):
            calls.log_returns("e", 1.0, empty, None)
    calls.end_episode("e", [0], False)
    (step,) = steps_of(*Sampler(collector, Echo(), BatchRules()).sample(ONE_EPISODE))
    assert step.info == {"valves": [1]}
