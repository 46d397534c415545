"""The rules on the data find the corpus's mistakes, and leave its correct loops alone."""

import functools
import inspect
import time

import numpy as np
import pytest

from external_env import ConfigurationError
from external_env.env import record
from external_env.testing import (
    ConformanceError,
    Status,
    SuspectWarning,
    check_recording,
    check_serving_env,
)
from external_env.testing._check_run import CheckRun
from external_env.testing._control import RandomChooser
from external_env.testing._report import DATA_RULES, REPLAY_RULES
from tests.testing import corpus
from tests.testing.corpus import MISTAKES, Loop, correct_loops, wrong_loops
from tests.testing.power import findings, is_found
from tests.testing.simulators import Drone, Picker, Tank
from tests.testing.systems import SYSTEMS

pytestmark = pytest.mark.slow

# `make kit-power` runs every pair. Here, each mistake is made in one simulator.
_PAIRS = {mistake: name for name, mistake in reversed(wrong_loops())} | {
    "always truncates": "Drone"
}
_STYLES = ["masks", "sparse rewards", "CartPole-v1", "Shop asyncio", "Drone fallback"]
_STYLES += ["Maze late on purpose", "Tank logged"]


def test_every_rule_has_a_mistake():
    assert {r for rules in MISTAKES.values() for r in rules.split()} == {*DATA_RULES, *REPLAY_RULES}


# `make test` tries the first mistake for each rule.
_FIRST = {rules.split()[0]: mistake for mistake, rules in reversed(MISTAKES.items())}.values()


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.extended(*(each for each in MISTAKES if each not in _FIRST))
def test_a_mistake_is_found(mistake):
    assert is_found(wrong_loops()[_PAIRS[mistake], mistake], mistake, 0)


@pytest.mark.parametrize("name", _STYLES)
def test_a_correct_loop_has_no_finding(name):
    assert findings(correct_loops()[name], 0) == {}


def test_a_fleet_of_long_episodes_passes_on_real_runners():
    report = check_serving_env(correct_loops()["fleet of 100"], steps=2000, timeout_s=60)
    assert (report.failures, report.suspects) == ([], [])


def quick_check(simulator, mistake=None, **options):
    return check_serving_env(
        lambda: Loop(simulator, mistake), steps=400, stacks=["new"], timeout_s=60, **options
    )


def test_a_loop_without_rewards_fails():
    assert [each.rule for each in quick_check(Tank, "logs no reward").failures] == [
        "rewards-present"
    ]


def test_a_suspect_fails_by_default_and_can_be_accepted():
    report = quick_check(Tank, "logs the total")
    (result,) = report.suspects
    assert (result.rule, report.ok, len(result.trace) > 2) == ("rewards-per-step", False, True)
    path, line = result.location.rsplit(":", 1)
    assert path == corpus.__file__
    assert "self.log_returns(" in inspect.getsourcelines(corpus)[0][int(line) - 1]
    assert "Saw 400 steps" in str(report)
    with pytest.raises(ConformanceError):
        report.raise_for_failures()
    with pytest.warns(SuspectWarning, match="running total"):
        quick_check(Tank, "logs the total", strict=False).raise_for_failures()
    accepted = quick_check(Tank, "logs the total", expect={result.rule: "It is wear."})
    assert (accepted.ok, accepted.suspects, "It is wear." in str(accepted)) == (True, [], True)


@pytest.mark.parametrize(
    ("constants", "key", "left"),
    [
        ([2], "observations-vary", ()),
        ([2], "observations-vary:observation[2]", ()),
        ([0, 2], "observations-vary:observation[2]", ("observation[0]",)),
        ([0, 2], "observations-vary", ("observation[0]", "observation[2]")),
    ],
)
def test_expect_accepts_only_what_it_names(constants, key, left):
    class Stuck(Tank):
        def observe(self):
            return np.where(np.isin(range(3), constants), 0.5, super().observe())

    result = quick_check(Stuck, expect={key: "It is fixed."})["observations-vary"]
    assert (result.subjects if result.status is Status.SUSPECT else ()) == left
    assert bool(result.accepted) == (not left)


def test_a_note_fails_nothing():
    report = quick_check(Tank, "has huge rewards")
    assert (report.ok, report["scales-learnable"].status) == (True, Status.NOTE)


def test_each_rule_that_was_not_exercised_says_why():
    report = quick_check(Tank)
    reasons = {each.rule: each.reason for each in report if each.status is Status.NOT_EXERCISED}
    assert "a parameter named seed" in reasons["seed-repeats"]
    assert "Pass score" in reasons["returns-match-score"]
    assert all(reason and reason in str(report) for reason in reasons.values())


def test_a_slow_loop_gets_its_steps_as_long_as_it_makes_progress():
    class Slow(Tank):
        def advance(self, action, rng):
            time.sleep(0.01)
            return super().advance(action, rng)

    run = CheckRun(RandomChooser(), lambda control: control.num_steps >= 250, 120, patience_s=2)
    assert (run.run(lambda: Loop(Slow)).timed_out, run.control.num_steps >= 250) == (False, True)


def test_dead_time_is_a_note_without_a_seed_too():
    report = check_serving_env(lambda: SYSTEMS["pipe"].make(None, 0), stacks=["new"])
    assert (report.ok, report["actions-on-time"].status) == (True, Status.NOTE)
    assert "delay=3" in report["actions-on-time"].cause


def test_a_failure_cannot_be_accepted():
    assert not quick_check(Tank, "logs no reward", expect={"rewards-present": "Later."}).ok


def test_a_policy_and_an_env_config_reach_the_env():
    seen = set()

    class Watched(Picker):
        def advance(self, action, rng):
            seen.add(int(action))
            return super().advance(action, rng)

    def make(config):
        return corpus.SimpleServing(config["simulator"]())

    report = check_serving_env(
        make,
        policy=lambda observation: observation["action_mask"].argmax(),
        env_config={"simulator": Watched},
        steps=200,
        timeout_s=60,
    )
    assert (report.ok, seen) == (True, {0, 1, 2, 3})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expect": {"reward-vary": "Why not."}}, "Did you mean 'rewards-vary'"),
        ({"expect": {"rewards-vary": ""}}, "Give the reason"),
        ({"delay": -1}, "delay is -1"),
        ({"score": 3}, "score must be a function"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 10**9}, "from 1 to 100,000"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        check_serving_env(functools.partial(Loop, Tank), **arguments)


@pytest.mark.parametrize(
    "mistake",
    [None, "logs the total", "terminates at the limit", "delays actions", "ignores actions"],
)
def test_a_recording_is_checked_by_the_same_rules(tmp_path, mistake):
    def build():
        env = Loop(Tank if mistake else Drone, mistake, logs=True)
        record(env, tmp_path)
        return env

    CheckRun(RandomChooser(), lambda control: control.num_steps >= 2100, 60).run(build)
    report = check_recording(tmp_path, steps=2000)
    found = [each for each in report if each.status in (Status.FAILED, Status.SUSPECT)]
    assert [each.rule for each in found] == (MISTAKES[mistake].split() if mistake else [])
    assert all(str(tmp_path) in each.location and "step" in each.location for each in found)
    assert report.steps == 2000
