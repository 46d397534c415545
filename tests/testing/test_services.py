"""Loops on which the kit once raised a false alarm, missed the mistake or gave the wrong advice."""

import pytest

from external_env.testing import check_serving_env
from tests.testing import services, workshops
from tests.testing.power import findings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["Pig", "Signals", "Batteries"])
def test_a_correct_loop_has_no_finding(name):
    assert not findings(services.CORRECT[name], 0)


def test_a_last_observation_counts_though_its_request_is_never_answered():
    report = check_serving_env(lambda seed=0: services.Chargers(seed + 200, None), stacks=("new",))
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("name", "rule", "advice"),
    [
        ("Batteries.leaked_variable", "effects-stay-home", "Log each episode's own"),
        ("Reservoir.logged_after_step", "last-observation", "from after its action"),
        ("Tank.log_after", "observations-fresh", "Pass the one from before"),
        ("Tank.logp_of_best", "logp-matches", "belongs to another action"),
        ("Autoscaler.crossed_rewards", "effects-stay-home", "id of another episode"),
        ("Nim.fixed_winner", "rewards-vary", "Pay whoever has won"),
    ],
)
def test_a_mistake_gets_one_finding_with_the_right_advice(name, rule, advice):
    found = findings((services.WRONG | workshops.WRONG)[name][0], 0)
    assert list(found) == [rule]
    assert advice in found[rule].cause
