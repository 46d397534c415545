"""The checker is checked: each broken loop fails exactly its rules, and right loops fail none."""

import functools
import threading

import gymnasium as gym
import pytest
from gymnasium import spaces

from external_env import ConfigurationError, ExternalEnv
from external_env._core.batching import BatchSize, Unit
from external_env.rllib.runners import sampling
from external_env.rllib.runners.old_stack import policy as old_stack_policy
from external_env.testing import (
    ConformanceError,
    Status,
    _check_run,
    check_adapter,
    check_serving_env,
)
from external_env.testing._call_log import Halt
from external_env.testing._probe import Probes
from external_env.testing._report import ADAPTER_RULES, SERVING_RULES
from mock_envs import CountingEnv, MockEnv, NaNRewardEnv, WrongShapeEnv
from serving_adapters import (
    MultiServing,
    PartOffPolicyServing,
    SimpleOffPolicyServing,
    SimpleServing,
)
from tests.helpers import serving_threads, wait_until
from tests.testing import loops

pytestmark = pytest.mark.slow

# Each loop, the rules that it must fail, and words from the first one's likely cause.
BROKEN = {
    loops.ForgetsSuperInit: (["builds"], "super().__init__"),
    loops.Crashes: (["loop-runs"], "An error in the loop"),
    loops.CallsAfterTheEnd: (["call-order"], "keeps an id after end_episode"),
    loops.PaysBeforeActing: (["reward-follows-action"], "rather than after its own"),
    loops.DeclaresTooSmallASpace: (["observations-in-space"], "too narrow"),
    loops.LogsAnActionThatDoesNotExist: (["actions-in-space"], "action_space"),
    loops.HidesNaNRewards: (["returns-valid"], "division by zero"),
    loops.TrainsOnNothing: (["fragments-fill", "episodes-fill"], "training_enabled=False"),
    loops.NeverEnds: (["episodes-fill", "episodes-end"], "never calls end_episode"),
    loops.CarriesOnAfterReset: (["episodes-fill", "episodes-end"], "never calls end_episode"),
    loops.EndsOnlyOnTermination: (["episodes-end"], "one of terminated and truncated"),
    loops.SwallowsLogs: (["logged-actions-kept", "actions-match"], "overrides log_action"),
    loops.SwallowsClose: (["clean-shutdown"], "catches EnvClosed"),
    loops.ForgetsSuperClose: (["clean-shutdown"], "super().close()"),
    loops.FailsToClose: (["clean-shutdown"], "An override of close()"),
    loops.AsksAndLogs: (["steps-match"], "both called for one step"),
    loops.SkipsFrames: (["steps-match"], "steps that are not reported"),
    loops.HidesEpisodes: (["steps-match"], "without telling the trainer"),
    loops.SendsStaleObservations: (["observations-match"], "stale"),
    loops.IgnoresReset: (["observations-match"], "reset() is not used"),
    loops.ScalesObservations: (["observations-match"], "changes the observation"),
    loops.ExecutesAnotherAction: (["actions-match"], "The action is changed"),
    loops.ExecutesWhatItDidNotLog: (["actions-match"], "The action is changed"),
    loops.DropsTheLastReward: (["rewards-match"], "dropped"),
    loops.DoublesRewards: (["rewards-match"], "logged twice"),
    loops.PaysLate: (["rewards-match"], "late"),
    loops.PaysRunningTotals: (["rewards-match"], "running total"),
    loops.EndsWithTheObservationBefore: (["final-observation"], "before the last step"),
    loops.EndsWithTheNextEpisodesObservation: (["final-observation"], "from the next episode"),
    loops.ReportsTruncationAsTermination: (["endings-match"], "truncated=not terminated"),
    loops.ReportsTerminationAsTruncation: (["endings-match"], "truncated=not terminated"),
    loops.PassesTruncatedAsItIs: (["endings-match"], "both flags at once"),
    loops.RoundsRewards: (["rewards-match"], "changes the reward"),
    loops.DropsSigns: (["observations-match", "final-observation"], "changes the"),
    loops.Reseeds: (["seeds-once"], "first reset()"),
    loops.CrossesObservations: (["episodes-separate"], "paired up wrongly"),
    loops.CrossesRewards: (["episodes-separate"], "paired up wrongly"),
}

RIGHT = [
    loops.Loop,
    loops.Logs,
    loops.Pair,
    loops.PaysInParts,
    loops.ReusesItsIdAndBuffer,
    loops.HoldsSomeOut,
    loops.CutsEpisodesShort,
    loops.Finishes,
    loops.TidiesUp,
    loops.LogsWholeEpisodesAfterwards,
    loops.ConvertsLoggedActions,
    loops.BindsItsCallsEarly,
    loops.UsesThreads,
    loops.called_from_elsewhere,
]

ABOUT_LOGGING = {"actions-in-space", "logged-actions-kept"}


@pytest.fixture(autouse=True)
def _halted_loops_end():
    yield
    wait_until(lambda: not serving_threads())


def rules_with(report, status):
    return [result.rule for result in report if result.status is status]


def test_every_rule_has_a_broken_loop():
    assert {rule for rules, _ in BROKEN.values() for rule in rules} == set(ADAPTER_RULES)


@pytest.mark.parametrize("loop", BROKEN, ids=lambda loop: loop.__name__)
def test_a_broken_adapter_fails_exactly_its_rules(loop):
    rules, cause = BROKEN[loop]
    report = check_adapter(loop, stacks=["new"], timeout_s=60)
    assert rules_with(report, Status.FAILED) == rules, str(report)
    failure = report.failures[0]
    assert cause in failure.cause
    assert failure.expected != failure.actual
    assert len(failure.trace) <= 6


@pytest.mark.parametrize(
    "loop",
    [loop for loop, (rules, _) in BROKEN.items() if rules[0] in SERVING_RULES],
    ids=lambda loop: loop.__name__,
)
def test_what_shows_from_outside_is_caught_without_the_instrumented_envs(loop):
    report = check_serving_env(
        lambda: loop(CountingEnv([3, 7])), stacks=["old"], timeout_s=60, max_steps=300, steps=300
    )
    assert rules_with(report, Status.FAILED) == [r for r in BROKEN[loop][0] if r in SERVING_RULES]


@pytest.mark.parametrize("loop", RIGHT, ids=lambda loop: loop.__name__)
def test_a_right_loop_passes_in_any_style(loop):
    report = check_adapter(loop, stacks=["new"], timeout_s=60)
    report.raise_for_failures()
    assert set(rules_with(report, Status.NOT_EXERCISED)) <= ABOUT_LOGGING


@pytest.mark.parametrize(
    ("wrap", "not_exercised"),
    [
        (SimpleServing, ABOUT_LOGGING),
        (MultiServing, ABOUT_LOGGING),
        (lambda env: SimpleOffPolicyServing(env, 1), set()),
        (functools.partial(PartOffPolicyServing, off_pol_frac=0.3), set()),
    ],
    ids=["simple", "multi", "off-policy", "part-off-policy"],
)
def test_our_adapters_pass_on_both_stacks(wrap, not_exercised):
    report = check_adapter(wrap, timeout_s=60)
    assert report.ok, str(report)
    assert set(rules_with(report, Status.NOT_EXERCISED)) == not_exercised


def test_an_adapter_can_be_checked_with_other_actions():
    space = spaces.Dict(flow=spaces.Box(0, 10, (2,)), mode=spaces.Discrete(3, start=1))
    report = check_adapter(
        lambda env: PartOffPolicyServing(env, 0.5, seed=0), action_space=space, timeout_s=60
    )
    assert rules_with(report, Status.PASSED) == list(ADAPTER_RULES), str(report)


def test_a_real_simulator_passes():
    def make(seed):
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=50))
        return PartOffPolicyServing(env, 0.5, seed=seed)

    report = check_serving_env(make, score=lambda serving: serving.env.return_queue[-1])
    assert rules_with(report, Status.PASSED) == list(SERVING_RULES), str(report)
    assert report.steps >= 3000


def test_a_failure_reads_as_expected_actual_trace_and_cause():
    class Named(loops.ReportsTruncationAsTermination, loops.Logs):
        def begin(self):
            return self.start_episode("run")

    with pytest.raises(AssertionError) as raised:
        check_adapter(Named, stacks=["new"], timeout_s=60).raise_for_failures()
    assert raised.type is ConformanceError
    assert str(raised.value).splitlines()[:-1] == [
        "failed        endings-match: truncation and termination are told apart",
        "    expected:     truncated=True",
        "    actual:       truncated=False",
        f"    where:        {loops.__file__}:{loops.Loop.finish.__code__.co_firstlineno + 1}",
        "    trace:        log_action('run', [1, 2], 1)",
        "                  env.step(1) -> [1, 3], reward 1003, truncated",
        "                  log_returns('run', 1003.0)",
        "                  end_episode('run', [1, 3], truncated=False)",
    ]


@pytest.mark.parametrize(
    ("faulty", "rule"), [(NaNRewardEnv, "returns-valid"), (WrongShapeEnv, "observations-in-space")]
)
def test_a_refused_value_is_named_beside_the_crash_that_it_causes(faulty, rule):
    report = check_serving_env(lambda: SimpleServing(faulty(5, 3)), stacks=["new"], timeout_s=60)
    assert not report
    assert rules_with(report, Status.FAILED) == ["loop-runs", rule]
    assert report["fragments-fill"].status is Status.NOT_EXERCISED
    assert "simple.py" in report["loop-runs"].trace[-1]


@pytest.mark.parametrize(("window", "failed"), [(2, []), (1, ["loop-runs", "returns-valid"])])
def test_late_rewards_need_a_window_that_is_wide_enough(window, failed):
    class PaysTwoStepsLate(ExternalEnv):
        def __init__(self):
            super().__init__(spaces.Discrete(2), spaces.Discrete(7), reward_window=window)

        def run(self):
            while True:
                episode = self.start_episode()
                for t in range(6):
                    self.get_action(episode, t)
                    if t >= 2:
                        self.log_returns(episode, 10 + t, step=t - 2)
                self.end_episode(episode, 6)

    report = check_serving_env(PaysTwoStepsLate, timeout_s=60)
    assert rules_with(report, Status.FAILED) == failed
    assert (report["fragments-fill"].status is Status.PASSED) == (not failed)


def test_endless_episodes_can_be_declared():
    report = check_serving_env(
        lambda: SimpleServing(gym.make("Pendulum-v1", -1), seed=0),
        endless=True,
        timeout_s=60,
        steps=200,
    )
    assert report.ok
    assert report["episodes-fill"].status is Status.NOT_EXERCISED


def test_an_env_that_was_built_beforehand_is_refused():
    env = SimpleServing(MockEnv(5))
    assert "built before" in check_serving_env(lambda: env, timeout_s=60)["builds"].actual


def test_a_runner_that_spoils_the_data_is_caught_too(monkeypatch):
    monkeypatch.setattr(old_stack_policy, "in_place_of", lambda sampled, *_: sampled)
    report = check_adapter(loops.Logs, stacks=["old"], timeout_s=60)
    assert rules_with(report, Status.FAILED) == ["logged-actions-kept"]
    assert "Not your loop" in report.failures[0].cause


def test_a_runner_that_miscounts_is_caught_too(monkeypatch):
    monkeypatch.setattr(sampling.Sampling, "default_size", lambda self: BatchSize(40, Unit.STEPS))
    report = check_adapter(loops.Loop, stacks=["old"], timeout_s=60)
    assert rules_with(report, Status.FAILED) == ["episodes-fill"]


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (loops.WaitsForAMessage, "stuck after the call in the trace"),
        (lambda env: ExternalEnv(env.action_space, env.observation_space), "makes no call"),
    ],
)
def test_a_stuck_loop_costs_one_time_out(wrap, cause):
    (failure,) = check_adapter(wrap, timeout_s=2).failures
    assert (failure.rule, cause in failure.cause) == ("fragments-fill", True)


def test_a_factory_or_a_close_that_never_returns_costs_one_time_out(monkeypatch):
    release = threading.Event()

    class Stuck(loops.Loop):
        def close(self):
            release.wait()

    monkeypatch.setattr(_check_run, "CLOSE_LIMIT_S", 0.1)
    assert check_serving_env(lambda: release.wait(), timeout_s=0.1)["builds"].actual == (
        "nothing after 0.1 s"
    )
    assert "had not returned" in check_adapter(Stuck, timeout_s=60)["clean-shutdown"].actual
    release.set()


def test_a_loop_that_never_calls_in_is_stopped(monkeypatch):
    class Deaf(loops.Loop):
        def run(self):
            while True:
                self.env.reset()
                self.env.step(0)

    monkeypatch.setattr("external_env.env._CLOSE_TIMEOUT_S", 0.01)
    report = check_adapter(Deaf, timeout_s=2)
    assert rules_with(report, Status.FAILED) == ["fragments-fill", "clean-shutdown"]
    wait_until(lambda: not serving_threads())


def test_a_loop_whose_every_step_fails_is_stopped_too():
    probes = Probes(action_space=None)
    never_reset = probes.make()
    with pytest.raises(gym.error.ResetNeeded):
        never_reset.step(0)
    probes.retire()
    with pytest.raises(Halt):
        never_reset.step(0)


def test_a_step_that_is_under_way_when_judging_begins_leaves_the_evidence_alone():
    probes = Probes(action_space=None)
    env = probes.make()
    env.reset()

    class Action:
        def __deepcopy__(self, memo):  # The env copies each action, in the middle of step().
            probes.retire()

    with pytest.raises(Halt):
        env.step(Action())
    assert (probes.step_entries, probes.env_of_episode) == ({}, {})


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_a_loop_that_swallows_everything_is_put_to_sleep():
    steps = []

    class Counted(loops.SwallowsEverything):
        def play(self):
            steps.append(None)
            super().play()

    assert rules_with(check_adapter(Counted, timeout_s=60), Status.FAILED) == ["clean-shutdown"]
    before = len(steps)
    check_adapter(loops.Finishes, stacks=["new"], timeout_s=60)
    assert len(steps) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make": SimpleServing(MockEnv(1))}, "not an env"),
        ({"make": loops.Loop, "stacks": "new"}, "Pass a list"),
        ({"make": loops.Loop, "timeout_s": 0}, "timeout_s is 0"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        check_serving_env(**arguments)
