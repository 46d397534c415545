"""Each realistic mistake gets one finding, whose advice leads to the correct loop."""

import numpy as np
import pytest

from external_env.testing._check_run import CheckRun
from external_env.testing._control import RandomChooser
from tests.testing.power import of_system
from tests.testing.systems import SYSTEMS, WRONG

pytestmark = pytest.mark.slow

# `make test` tries these, and `make test-all` the rest.
_WRONG = {"trader", "archer", "road", "vector", "epsilon-greedy"}
_WRONG_TOO = {"is unplugged", "swaps the players", "pays one frame of four"}
_CORRECT = {"servo", "exchanger", "heater", "nim", "catch"}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.extended(*SYSTEMS.keys() - _CORRECT)
def test_a_correct_system_has_no_finding(name):
    assert of_system(name, None, 0) == {}


@pytest.mark.parametrize(("name", "mistake"), WRONG)
@pytest.mark.extended(*(f"{n}-{m}" for n, m in WRONG if n not in _WRONG and m not in _WRONG_TOO))
def test_a_mistake_gets_one_finding_that_names_the_remedy(name, mistake):
    rule, remedy = SYSTEMS[name].mistakes[mistake]
    found = of_system(name, mistake, 0)
    assert list(found) == [rule]
    assert remedy in found[rule].cause


def with_rewards(change):
    """Returns a remedy that passes each reward, and the episode's earlier ones, through this."""

    def mend(loop):
        log_returns, earlier = loop.log_returns, {}

        def mended(episode, reward, *rest):
            log_returns(episode, change(reward, earlier.get(episode, 0)), *rest)
            earlier[episode] = reward

        loop.log_returns = mended

    return mend


def with_unit(part, factor):
    def mend(loop):
        step = loop.env.step
        loop.env.step = lambda action: step(action | {part: action[part] * factor})

    return mend


def other_player(rewards):
    (player,) = rewards
    return {"north": "south", "south": "north"}[player]


# What a user does who reads nothing but the advice. Elsewhere it says to take out the wrong line.
_DIFFERENCE = with_rewards(lambda total, before: total - before)
FOLLOWED = {
    **{(name, mistake): _DIFFERENCE for name, mistake in WRONG if mistake == "logs the total"},
    ("tracker", "flips the sign"): with_rewards(lambda cost, _: -cost),
    ("greenhouse", "passes a share for percent"): with_unit("heat", 100),
    ("nim", "pays only the last mover"): with_rewards(lambda own, _: own | {other_player(own): -1}),
    ("nim", "swaps the players"): with_rewards(
        lambda rewards, _: dict(zip(rewards, reversed(rewards.values()), strict=True))
    ),
}


@pytest.mark.parametrize(("name", "mistake"), FOLLOWED)
def test_following_the_advice_gives_the_correct_loops_rewards(name, mistake):
    def rewards(mistake, mend=lambda loop: None):
        def build():
            mend(loop := SYSTEMS[name].make(mistake, 0))
            return loop

        run = CheckRun(RandomChooser(), lambda control: control.num_ended >= 4, 60).run(build)
        ended = sorted((e for e in run.reported if e.end), key=lambda e: (e.serial, str(e.agent)))
        return [step.reward for each in ended for step in each.steps]

    correct = rewards(None)
    assert rewards(mistake) != pytest.approx(correct)
    np.testing.assert_allclose(rewards(mistake, FOLLOWED[name, mistake]), correct, atol=1e-5)
