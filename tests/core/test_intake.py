import numpy as np
import pytest
from gymnasium import spaces

from external_env import InvalidAction, InvalidCall
from external_env.core.intake import Call, Intake

CALL = Call("call", "e")


def intake(action_space=None):
    return Intake(
        action_space or spaces.Discrete(2), spaces.Discrete(2), strict=True, on_out_of_bounds=None
    )


@pytest.mark.parametrize("reward", [2, 2.0, np.float32(2), np.int8(2), np.array(2.0)])
def test_a_reward_becomes_a_float(reward):
    own = intake().reward(CALL, reward)
    assert (own, type(own)) == (2, float)


def test_the_largest_float32_is_a_reward():
    assert intake().reward(CALL, np.finfo(np.float32).max) == np.finfo(np.float32).max


@pytest.mark.parametrize("info", [None, "", {}])
def test_no_info(info):
    assert intake().info(CALL, info) == {}


def test_an_info_is_copied_to_the_bottom():
    info = {"alarms": [1]}
    own = intake().info(CALL, info)
    info["alarms"].append(2)
    assert own == {"alarms": [1]}


def test_only_a_density_or_a_rounding_error_may_be_above_one():
    assert intake().action_logp(CALL, None) is None
    assert intake().action_logp(CALL, 1e-5) == 1e-5
    mixed = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 0.1, (1,))])
    assert intake(mixed).action_logp(CALL, 2) == 2
    with pytest.raises(InvalidAction):
        intake(spaces.Box(0, 1, (1,), np.int32)).action_logp(CALL, 2)


@pytest.mark.parametrize(
    ("method", "value", "problem", "remedy"),
    [
        ("reward", [1], "reward has shape (1,)", "pass one finite number"),
        ("info", 0, "info is 0", "pass a dict, or None"),
        (
            "info",
            {"rows": (row for row in ())},
            "info cannot be copied (cannot pickle 'generator' object)",
            "put only plain data in it",
        ),
        (
            "action_logp",
            0.5,
            "action_logp is 0.5, but no probability is above 1",
            "pass the log of the probability, or None if unknown",
        ),
        (
            "action",
            2,
            "action is 2, outside Discrete(2), and strict=True",
            "fix the value or the declared action_space",
        ),
    ],
)
def test_a_refusal_gives_the_problem_and_the_remedy(method, value, problem, remedy):
    with pytest.raises(InvalidCall) as raised:
        getattr(intake(), method)(CALL, value)
    assert str(raised.value) == f"call(episode 'e'): {problem}. The episode is unchanged; {remedy}."
