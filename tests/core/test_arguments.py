import numpy as np
import pytest
from gymnasium import spaces

from external_env import InvalidAction, InvalidCall
from external_env._core.arguments import Arguments, Site, copy_info
from external_env._spaces.spaces import ONLY_AGENT, Spaces

SITE = Site("call", "e")


def arguments(action_space=None):
    layouts = Spaces.single(action_space or spaces.Discrete(2), spaces.Discrete(2)).layouts
    return Arguments(layouts[ONLY_AGENT], strict=True, largest=None, on_out_of_bounds=None)


@pytest.mark.parametrize(
    "reward", [2, 2.0, np.float32(2), np.int8(2), np.array(2.0), np.array([2.0]), [2]]
)
def test_a_reward_becomes_a_float(reward):
    own = arguments().reward(SITE, reward)
    assert (own, type(own)) == (2, float)


def test_the_largest_float32_is_a_reward():
    assert arguments().reward(SITE, [np.finfo(np.float32).max]) == np.finfo(np.float32).max
    assert arguments().reward(SITE, np.finfo(np.float32).max) == np.finfo(np.float32).max


@pytest.mark.parametrize("info", [None, "", {}])
def test_no_info(info):
    assert copy_info(SITE, info) == {}


def test_an_info_is_copied_to_the_bottom():
    info = {"alarms": [1]}
    own = copy_info(SITE, info)
    info["alarms"].append(2)
    assert own == {"alarms": [1]}


def test_only_a_density_or_a_rounding_error_may_be_above_one():
    assert np.isnan(arguments().logp(SITE, None))
    assert arguments().logp(SITE, 1e-5) == 1e-5
    mixed = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 0.1, (1,))])
    assert arguments(mixed).logp(SITE, 2) == 2
    with pytest.raises(InvalidAction):
        arguments(spaces.Box(0, 1, (1,), np.int32)).logp(SITE, 2)


@pytest.mark.parametrize(
    ("method", "value", "problem", "remedy"),
    [
        ("reward", [1, 2], "reward has shape (2,)", "pass one finite number"),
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
    own = arguments()
    checks = {
        "reward": own.reward,
        "info": copy_info,
        "action_logp": own.logp,
        "action": lambda site, action: own.value(own.actions, action, *site),
    }
    with pytest.raises(InvalidCall) as raised:
        checks[method](SITE, value)
    assert str(raised.value) == f"call(episode 'e'): {problem}. The episode is unchanged; {remedy}."
