"""The estimators, against values that can be worked out on paper."""

import numpy as np
import pytest

from external_env import ConfigurationError, ExternalEnvWarning
from external_env.offline import estimate_value, record_only
from external_env.offline._estimators import Totals
from tests.helpers import Script
from tests.offline.flips import prefers_one, record_coin_flips

NAMES = ["is", "wis", "pdis", "wpdis"]


@pytest.mark.parametrize(("p", "value"), [(0.9, 1.8), (0.5, 1.0), (0.1, 0.2)])
def test_the_two_step_case_that_rllib_gets_wrong(coin_flips, p, value):
    estimates = estimate_value(coin_flips, prefers_one(p))
    assert list(estimates) == [*NAMES, "fqe", "dr"]
    for each in estimates.values():
        assert each["value"] == each.value == pytest.approx(value, rel=0.1)
        assert each.low < each.value < each.high < each.value + 0.15
    assert estimates["wis"].ess == pytest.approx(2000 / (2 * p**2 + 2 * (1 - p) ** 2) ** 2, rel=0.1)
    assert estimates.verdict == {0.9: "better", 0.5: "cannot tell", 0.1: "worse"}[p]
    assert estimates.loss == pytest.approx(-np.log(p * (1 - p)) / 2, rel=0.05)
    assert (estimates.episodes, estimates.steps) == (2000, 4000)


def test_each_formula_on_two_episodes_of_uneven_length():
    """The ratios are (2,) and (0.5, 4); the discounted rewards (1,) and (3, 5 / 2)."""
    totals = Totals(gamma=0.5)
    totals.add(["a"], [[1]], [[0]], [np.log([2])])
    totals.add(["b"], [[3, 5]], [[0, 0]], [np.log([0.5, 4])])
    expected = [(2 + 2 * 5.5) / 2, (2 + 11) / 4, (2 + 1.5 + 5) / 2, 3.5 / 2.5 + 5 / 4]
    assert [each.value for each in totals.estimates().values()] == pytest.approx(expected)


def stop_or_go(rng, episodes, name, gamma=0.9, go=0.7, behavior=0.5, longest=4):
    """Going on pays 1, and stopping ends the episode: lengths depend on the policy."""
    goes = rng.random((episodes, longest)) < behavior
    lengths = np.where(goes.all(axis=1), longest, goes.argmin(axis=1) + 1)
    own = [row[:length] for row, length in zip(goes, lengths, strict=True)]
    totals = Totals(gamma)
    totals.add(
        [f"{name}-{i}" for i in range(episodes)],
        own,
        *([np.log(np.where(row, p, 1 - p)) for row in own] for p in (behavior, go)),
    )
    return totals.estimates(), sum(gamma**t * go ** (t + 1) for t in range(longest))


def test_every_estimator_converges_with_a_discount_and_uneven_lengths():
    estimates, truth = stop_or_go(np.random.default_rng(0), 20_000, "run")
    assert [each.value for each in estimates.values()] == pytest.approx([truth] * 4, rel=0.04)
    assert estimates.behavior_value < 0.6 * truth


@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_95_times_in_100():
    draws = [stop_or_go(np.random.default_rng(seed), 400, seed) for seed in range(1000)]
    for name in NAMES:
        coverage = np.mean([each[name].low <= truth <= each[name].high for each, truth in draws])
        print(name, coverage)
        assert 0.92 <= coverage <= 0.98


def test_weights_beyond_float64_still_give_weighted_estimates():
    totals, steps = Totals(1.0), np.ones(2000)
    totals.add(["a", "b"], [steps, 3 * steps], [-steps, -steps], [0 * steps, 0 * steps])
    totals.add(["impossible"], [steps], [-steps], [-np.inf * steps])
    estimates = totals.estimates()
    assert [estimates[name].value for name in ("wis", "wpdis")] == pytest.approx([4000, 4000])
    assert (estimates["wis"].ess, estimates.loss) == (pytest.approx(2), np.inf)


def test_thin_overlap_draws_a_warning(tmp_path):
    record_coin_flips(tmp_path, 100, lengths=[9])
    with pytest.warns(ExternalEnvWarning, match=r"too thin.*of 100 episodes") as caught:
        estimate_value(tmp_path, prefers_one(0.99))
    assert caught[0].filename == __file__


def test_steps_of_unknown_probability_are_counted_and_refused(tmp_path):
    def script(env):
        episode = env.start_episode()
        for logp in None, -1, None:
            env.log_action(episode, [0], 0, action_logp=logp)
        env.end_episode(episode, [0])

    record_only(Script(script, record_to=tmp_path))
    with pytest.raises(ConfigurationError, match=r"^2 of the 3 steps"):
        estimate_value(tmp_path, prefers_one(0.5))


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda o, a: np.zeros((len(a), 2)), {}, "one log-probability for each"),
        (lambda o, a: a * np.nan, {}, "gave NaN"),
        ("nowhere", {}, "no checkpoint"),
        (prefers_one(0.5), {"gamma": 2}, "gamma is 2"),
        (prefers_one(0.5), {"num_runners": -1}, "num_runners is -1"),
    ],
)
def test_bad_arguments_are_explained(coin_flips, policy, options, message):
    with pytest.raises(ConfigurationError, match=message):
        estimate_value(coin_flips, policy, **options)
