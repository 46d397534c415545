"""An estimate is right, or it says that it cannot be trusted."""

import itertools
import json
import shutil
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from scipy import stats

from external_env import ConfigurationError, ExternalEnvWarning
from external_env.offline import Recording, estimate_value, record_only
from external_env.offline._estimators import Totals
from external_env.rllib import recipe
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from tests.helpers import Script, collector_of, passive_env, play, set_clock
from tests.networks import use_connectors
from tests.offline.calibration import PROBLEMS
from tests.offline.flips import STATE, prefers_one


def record_bandit(folder, choose, pay, space=None, episodes=1000):
    """``choose(state, rng)`` returns an action and its log-probability."""
    rng = np.random.default_rng(0)

    def script(env):
        for state in rng.random((episodes, 1)):
            action, logp = choose(state[0], rng)
            env.log_action(episode := env.start_episode(), state, action, action_logp=logp)
            env.log_returns(episode, pay(state[0], action))
            env.end_episode(episode, state)

    record_only(Script(script, space or Discrete(2), STATE, record_to=folder))
    return folder


def reckless(observation):
    return int(observation[0] < 0.3)


@pytest.mark.parametrize("logp", [0.0, None])
def test_a_log_that_does_not_cover_the_candidate_says_by_how_much(tmp_path, logp):
    record_bandit(tmp_path, lambda *_: (0, logp), lambda _, action: -1000 if action else -1)
    with pytest.warns(ExternalEnvWarning, match="does not cover the policy"):
        estimates = estimate_value(tmp_path, reckless)
    assert estimates.coverage == pytest.approx(0.7, abs=0.04)
    assert (estimates.verdict, estimates.doubts.keys()) == ("cannot tell", set(estimates))


def test_doubts_appear_in_the_text_the_json_and_the_exit_status(command, tmp_path):
    record_bandit(tmp_path / "steps", lambda *_: (0, 0.0), lambda *_: -1)
    (tmp_path / "rule.py").write_text("def act(observation): return int(observation[0] < 0.3)")
    text = command("estimate", "rule:act", "steps", "--require-better", "--plot", "value.png")
    assert (text.returncode, "Verdict: cannot tell" in text.stdout) == (1, True)
    printed = json.loads(command("estimate", "rule:act", "steps", "--json").stdout)
    assert (printed["verdict"], len(printed["doubts"])) == ("cannot tell", 6)
    assert {printed[name]["value"] for name in printed["doubts"]} == {None}
    assert text.stdout.count("not trusted") == 6


def test_a_deterministic_continuous_log_covers_only_its_own_actions(tmp_path):
    record_bandit(tmp_path, lambda state, _: ([state], None), lambda *_: 1, Box(0, 1, (1,)))
    with pytest.warns(ExternalEnvWarning, match="does not cover the policy|too thin"):
        estimates = estimate_value(tmp_path, lambda state: np.minimum(state, 0.4))
    assert estimates.coverage == pytest.approx(0.4, abs=0.1)


@pytest.fixture
def three_files(tmp_path):
    """40 episodes that earn 10. Half of them have steps in the first file."""
    with closing(passive_env(Discrete(2), record_to=tmp_path)) as env:
        for episodes, steps in (
            (range(20), range(5)),
            (range(20), range(5, 10)),
            (range(20, 40), range(10)),
        ):
            for episode, t in itertools.product(episodes, steps):
                if t == 0:
                    env.start_episode(episode)
                env.log_action(episode, [t], 1, action_logp=0.0)
                env.log_returns(episode, 1)
                if t == 9:
                    env.end_episode(episode, [10])
            collector_of(env).flush_recorder()
    return sorted(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_a_copy_of_a_file_counts_once_and_a_missing_file_leaves_its_episodes_out(three_files):
    def figures():
        estimates = estimate_value(first.parent, lambda _: 1)
        return estimates.behavior_value, estimates.episodes, estimates.episodes_left_out

    first, second, _ = three_files
    shutil.copy(second, second.with_stem("copy of steps"))
    assert figures() == (10, 40, 0)
    first.unlink()
    assert figures() == (10, 20, 20)


@pytest.mark.parametrize("place", [0.02, 0.98])
def test_a_damaged_file_is_named(three_files, place):
    data = bytearray((file := three_files[1]).read_bytes())
    start = int(place * len(data))
    data[start : start + 200] = bytes(len(data[start : start + 200]))
    file.write_bytes(data)
    with pytest.raises(ConfigurationError, match=file.name):
        estimate_value(file.parent, lambda _: 1)


def test_an_episode_that_times_out_gets_the_same_rows_whenever_files_are_written(tmp_path):
    def rows(folder, is_flushed):
        env, now = passive_env(Discrete(2), record_to=folder, episode_timeout_s=10), [0]
        set_clock(env, lambda: now[0])
        env.start_episode("left open")
        for t in range(3):
            env.log_action("left open", [t], 1)
        if is_flushed:
            collector_of(env).flush_recorder()
        now[0] = 11
        env.start_episode("later")
        env.close()
        return pd.read_parquet(folder)[["t", "truncateds", "abandoned"]].to_numpy().tolist()

    assert rows(tmp_path / "a", True) == rows(tmp_path / "b", False) == [[0, 0, 0], [1, 1, 1]]


def test_fitted_q_evaluation_needs_no_probabilities(tmp_path):
    record_bandit(
        tmp_path, lambda _, rng: (rng.integers(2), None), lambda s, a: a * (0.5 - s), episodes=3000
    )
    estimates = estimate_value(tmp_path, reckless)
    assert list(estimates) == ["fqe"]
    assert (estimates["fqe"].value, estimates.verdict) == (pytest.approx(0.105, abs=0.01), "better")


def test_the_mass_that_a_policy_would_clip_is_not_passed_over(tmp_path):
    def uniform(_, rng):
        return rng.uniform(-1, 1, 1), np.log(0.5)

    record_bandit(tmp_path, uniform, lambda _, action: action[0] ** 2, Box(-1, 1, (1,)))
    with pytest.warns(ExternalEnvWarning, match="would clip"):
        estimates = estimate_value(tmp_path, lambda _, actions: stats.norm.logpdf(actions[:, 0]))
    assert {"is", "wis", "pdis", "wpdis", "dr"} <= estimates.doubts.keys()


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_a_policy_with_mixed_actions_gives_its_own_recording_weights_of_one(
    checkpoint, api_stack, tmp_path
):
    space = Tuple([Discrete(2), Box(-1, 1, (1,))])
    folder, _ = checkpoint(recipe("pg", stack=api_stack), space)
    env = Script(
        lambda env: [play(env, [1, 2]) for _ in range(30)],
        space,
        STATE,
        record_to=tmp_path / "steps",
    )
    runner = Checkpoint.read(folder).runner(env, explore=True)
    runner.sample()
    runner.stop()
    estimates = estimate_value(tmp_path / "steps", folder, explore=True)
    assert estimates["is"].value == pytest.approx(3, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("may_be_direct", [True, False])
def test_a_greedy_continuous_action_has_no_density(checkpoint, api_stack, tmp_path, may_be_direct):
    space, steps = Box(0, 10, (1,)), tmp_path / "steps"
    folder, _ = checkpoint(recipe("pg", stack=api_stack), space)
    env = Script(lambda env: [play(env, [1, 2]) for _ in range(30)], space, STATE, record_to=steps)
    runner = Checkpoint.read(folder).runner(env, explore=False)
    if not may_be_direct:
        use_connectors(runner)
    runner.sample()
    runner.stop()
    assert pd.read_parquet(steps)["action_logp"].isna().tolist() == [True] * 60
    for file in steps.iterdir():  # As format version 1 stored it.
        table = pyarrow.parquet.read_table(file)
        place, made_up = table.column_names.index("action_logp"), [[-np.log(5)] * len(table)]
        pyarrow.parquet.write_table(table.set_column(place, "action_logp", made_up), file)
    with pytest.raises(ConfigurationError, match="60 of the 60 steps"):
        estimate_value(steps, folder)


@pytest.mark.parametrize("flushes", [False, True])
def test_open_episodes_are_left_out_and_recorded_alike_whenever_steps_are_written(
    tmp_path, flushes
):
    env, now = passive_env(Discrete(2), record_to=tmp_path, episode_timeout_s=10), [0]
    set_clock(env, lambda: now[0])
    for episode in range(200):
        env.start_episode(episode)
        for t in range(10 if episode < 100 else 3):
            env.log_action(episode, [t], 1, action_logp=0.0)
            env.log_returns(episode, 1)
        if episode < 100:
            env.end_episode(episode, [10])
        if flushes:
            collector_of(env).flush_recorder()
        now[0] += 11 * (episode == 150)
    env.close()
    steps = pd.read_parquet(tmp_path)
    assert (len(steps), steps["abandoned"].sum(), steps["truncateds"].sum()) == (1200, 100, 100)
    assert steps["time"].max() == pytest.approx(time.time(), abs=600)
    assert len(list(tmp_path.iterdir())) <= 30
    estimates = estimate_value(tmp_path, lambda _: 1)
    assert (estimates["wis"].value, estimates.episodes_left_out) == (pytest.approx(10), 100)


def test_memory_does_not_follow_an_episodes_length():
    totals, steps = Totals(1.0), np.zeros(86_400)
    tracemalloc.start()
    totals.add(["day"], [steps + 1], [steps], [steps])
    values = [each.value for each in totals.estimates().values()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values, peak < 30e6) == (pytest.approx([86_400] * 4), True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_good_overlap_is_trusted_and_a_trusted_estimate_is_near_the_truth(name):
    problem = PROBLEMS[name]
    estimates, truth = problem.estimates(0), problem.truth()
    assert bool(estimates.doubts) == (problem.overlap != "good")
    for each in map(estimates.get, estimates.keys() - estimates.doubts.keys()):
        assert abs(each.value - truth) < each.high - each.low


def test_a_random_policy_can_be_estimated(coin_flips):
    assert estimate_value(coin_flips, "random")["is"].value == pytest.approx(
        estimate_value(coin_flips, prefers_one(0.5))["is"].value
    )


def test_a_recording_of_format_2_opens_whole():
    steps = list(Recording(Path(__file__).parents[1] / "samples/recording-v2.parquet"))
    assert [
        (each["t"], each["abandoned"], time.gmtime(each["time"]).tm_year) for each in steps
    ] == [
        (0, False, 2026),
        (0, True, 2026),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 23, 59])
def test_a_few_rare_states_do_not_make_the_fitted_model_diverge(seed):
    estimates = PROBLEMS["discrete, 30 steps"].estimates(seed)
    assert not estimates.doubts
    for name in "fqe", "dr":
        assert -11 < estimates[name].low < -10.09 < estimates[name].high < -9


def test_a_fixed_continuous_action_is_judged_by_the_model_alone_with_one_coverage(tmp_path):
    record_bandit(
        tmp_path, lambda _, rng: ([rng.random()], 0.0), lambda _, a: a[0], Box(0, 1, (1,))
    )
    with pytest.warns(ExternalEnvWarning, match="nothing to weight") as caught:
        estimates = estimate_value(tmp_path, lambda _: [0.8])
    assert (len(caught), estimates.coverage, estimates.verdict) == (1, 1, "better")
    assert estimates["fqe"].value == pytest.approx(0.8, abs=0.02)


def test_the_fitted_sample_does_not_fall_in_step_with_alternating_shifts(tmp_path, monkeypatch):
    def script(env):
        for shift in itertools.islice(itertools.cycle([0, 1]), 1200):
            env.log_action(episode := env.start_episode(), [shift], action := rng.integers(2))
            env.log_returns(episode, 10 * shift - action)
            env.end_episode(episode, [shift])

    rng = np.random.default_rng(0)
    monkeypatch.setattr("external_env.offline._estimate._MOST_STEPS_TO_FIT", 600)
    record_only(Script(script, Discrete(2), STATE, record_to=tmp_path))
    estimate = estimate_value(tmp_path, lambda _: 1)["fqe"]
    assert 3 < estimate.low < 4 < estimate.high < 5
