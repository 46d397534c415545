"""The critic's targets and the policy's advantages, on steps that can be added up by hand."""

import numpy as np
import pytest

from external_env.rllib.algorithms.logged import takes_turns
from external_env.rllib.algorithms.targets import BatchSteps, Estimator


def estimate(rewards, *, lambda_=1.0, ratios=1.0, last_value=8.0, standardize=False, **flags):
    """Every state is valued at 4, but for the one after the last step."""
    count = len(rewards)
    given = {name: np.array(each, bool) for name, each in flags.items()}
    steps = BatchSteps(
        **{
            "observations": np.zeros((count, 1)),
            "rewards": np.array(rewards, float),
            "values": np.full(count, 4.0),
            "next_values": np.append(np.full(count - 1, 4.0), last_value),
            "is_terminated": np.zeros(count, bool),
            "is_last": np.arange(count) == count - 1,
            "is_logged": np.zeros(count, bool),
            "is_real": np.ones(count, bool),
        }
        | given
    )
    columns = Estimator(0.5, lambda_, standardize).estimate(steps, np.array(ratios))
    return {name: column.tolist() for name, column in columns.items()}


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({}, [1 + 0.5 * (2 + 4), 2 + 4]),
        ({"is_terminated": [0, 1]}, [1 + 0.5 * 2, 2]),
        ({"is_last": [1, 1]}, [1 + 2, 2 + 4]),
        ({"lambda_": 0.0}, [1 + 2, 2 + 4]),
        ({"lambda_": 0.5}, [3.5, 2 + 4]),
        ({"ratios": [3.0, 0.5]}, [3.5, 5]),
    ],
)
def test_a_target_is_the_discounted_return_up_to_where_it_bootstraps(changes, targets):
    assert estimate([1, 2], **changes)["value_targets"] == targets


def test_an_advantage_is_weighted_by_its_clipped_ratio():
    assert estimate([1, 2], ratios=[3.0, 0.5])["advantages"] == [-0.5, 1]


def test_actions_that_earn_the_same_have_no_advantage_whatever_their_ratios():
    steps = {"is_terminated": [1, 1, 1], "is_last": [1, 1, 1], "standardize": True}
    advantages = estimate([7, 7, 7], ratios=[0.2, 0.5, 1], **steps)["advantages"]
    assert advantages == pytest.approx([0, 0, 0], abs=1e-6)
    # The weighted mean is 2, and the deviation 3.
    steps = {"is_terminated": [1, 1], "is_last": [1, 1], "standardize": True}
    advantages = estimate([0, 6], ratios=[1, 0.5], **steps)["advantages"]
    assert advantages == pytest.approx([-2 / 3, 0.5 * 4 / 3], rel=1e-5)


def test_the_policy_is_not_credited_with_what_a_rule_earns_in_its_place():
    columns = estimate([1, 100], is_logged=[0, 1])
    assert columns["value_targets"][0] == 1 + 0.5 * 4
    assert columns["trains_critic"] == columns["trains_policy"] == [1, 0]


def test_the_policy_answers_for_what_follows_a_rule_that_seldom_acts():
    columns = estimate([0] * 19 + [-100], is_logged=[0] * 19 + [1], last_value=0)
    assert columns["value_targets"][-2:] == [-50, -100]
    assert (columns["trains_critic"][-1], columns["advantages"][-1]) == (1, 0)


def test_a_safety_rule_may_look_at_a_sum_of_readings():
    observations = np.random.default_rng(0).normal(size=(1000, 8))
    assert not takes_turns(observations, observations.sum(1) > 3).any()


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_safety_rule_is_told_from_one_that_takes_turns(share, unit):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(1000, 5))
    is_unsafe, is_turn = observations[:, 3] > 0.5, rng.random(1000) < share
    found = takes_turns(unit * observations, is_unsafe | is_turn)
    assert not found[is_unsafe].any()
    assert found[is_turn & ~is_unsafe].mean() > 0.97
