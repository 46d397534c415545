"""A run says how it went. ``make diagnosis`` tries every finding on real runs."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from external_env._diagnosis.findings import IDS, Learner, diagnose
from external_env._diagnosis.measurement import Measurement, coarsened, pool
from external_env._messages import number
from external_env.rllib.runners.sampling import sampling_of
from external_env.training.folder import RunFolder
from external_env.training.record import Row, Run
from external_env.training.settings import Settings
from tests.helpers import Script
from tests.offline.flips import record_coin_flips

ROOT = Path(__file__).parents[2]
TANK = "tests.training.plants:Tank"
HEALTHY = Measurement(
    **{"steps": 1000, "episodes": 20, "seconds": 1, "waiting_s": 0.3, "episode_length": 50},
    **{"reward_mean": 0.5, "reward_square": 1, "largest_reward": 2, "paid_share": 1},
    **{"paid_at_end_share": 0.02, "observation_size": 1, "observation_spread": 1, "own_share": 1},
    **{"entropy": 0.6, "exploration": 0.8, "commonest_share": 0.5, "explained_variance": 0.7},
    **{"value": 20, "divergence": 0.01},
)
RISING, FLAT = np.linspace(0, 40, 20), [5] * 20


def found(returns=RISING, learner=None, steps_left=0, **figures):
    """A figure is one number, or one for each of twenty iterations."""
    columns = {name: np.broadcast_to(value, 20) for name, value in figures.items()}
    stretches = [
        replace(HEALTHY, return_mean=mean, return_square=mean**2 + 4)
        for mean in map(float, returns)
    ]
    stretches = [
        replace(m, **{n: v[i] for n, v in columns.items()}) for i, m in enumerate(stretches)
    ]
    return [each.id for each in diagnose(stretches, learner or Learner(), steps_left)]


CASES = {
    "return-flat": {"returns": FLAT},
    "return-collapsed": {"returns": [*np.linspace(0, 40, 14), *[2] * 6]},
    "rewards-constant": {"reward_mean": 0, "reward_square": 0},
    "critic-explains-nothing": {"explained_variance": -0.2},
    "values-diverge": {"value": np.geomspace(1, 1e4, 20)},
    "entropy-gone": {"exploration": 0.01},
    "actions-at-bound": {"bound_share": 0.97},
    "actions-constant": {"returns": FLAT, "commonest_share": 0.99},
    "updates-too-large": {"divergence": 0.4},
    "observations-unscaled": {"observation_size": 3e4, "learner": Learner(normalizes=False)},
    "rewards-unscaled": {"reward_square": 1e10, "learner": Learner(scales_rewards=False)},
    "horizon-too-short": {"paid_share": 0.02, "learner": Learner(gamma=0.9)},
    "few-own-actions": {"own_share": 0.1},
    "trainer-waits": {"seconds": 20, "waiting_s": 19},
}


@pytest.mark.parametrize("finding", IDS)
def test_each_finding_comes_of_its_own_evidence(finding):
    also = ["return-flat"] * (finding == "actions-constant")
    assert found(**CASES[finding]) == [*also, finding]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"reward_square": 1e10, "observation_size": 3e4},
        {"returns": FLAT, "steps_left": 10**6},
        {"own_share": 0.1, "learner": Learner(needs_own_actions=False)},
        {"commonest_share": 0.99},
        {"explained_variance": 0.0},
        {"returns": FLAT, "learner": Learner(is_warm_started=True)},
    ],
    ids=[
        "learning",
        "scaled by us",
        "too early",
        "off-policy",
        "one action is best",
        "luck",
        "warm",
    ],
)
def test_a_healthy_run_says_nothing(case):
    assert found(**case) == []


def test_a_warm_start_that_no_update_moves_is_flat():
    assert found(FLAT, Learner(is_warm_started=True), divergence=1e-9) == ["return-flat"]


def test_the_manual_lists_every_finding():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/diagnosis.md").read_text(), re.M)
    assert sorted(listed) == sorted(IDS)


def test_steps_are_measured_in_the_users_units(make_rig):
    def script(env):
        while True:
            episode = env.start_episode()
            env.get_action(episode, [300])
            env.log_action(episode, [400], 0)
            env.log_returns(episode, -8)
            env.end_episode(episode, [400])

    rig = make_rig(Script(script, Discrete(2), Box(0, 500, (1,))), fragment_length=40)
    (sampling := sampling_of(rig.runner)).is_in_run = True
    rig.sample()
    measured = pool(sampling.take_progress().measurements)
    assert (measured.steps, measured.episodes, measured.return_mean) == (40, 20, -8)
    assert (measured.reward_mean, measured.paid_at_end_share, measured.own_share) == (-4, 0.5, 0.5)
    assert measured.observation_size == pytest.approx(np.sqrt((300**2 + 400**2) / 2))


def test_a_weeks_history_stays_small_and_keeps_its_totals():
    run = Run(Settings())
    for i in range(1, 5001):
        run.add(Row(1000 * i, 20 * i, 1.0, i), HEALTHY)
    assert (len(run.history) <= 2000, len(run.measurements) <= 400) == (True, True)
    assert pool(coarsened(run.measurements, 3)).steps == run.steps == 5_000_000


@pytest.mark.parametrize(
    ("value", "text"), [(-137_610.2, "-137,610"), (0.00123456, "0.001235"), (1e9, "1,000,000,000")]
)
def test_numbers_have_no_exponent(value, text):
    assert number(value) == text


@pytest.mark.slow
def test_a_run_that_learns_nothing_says_so_and_loses_to_the_rule(command, private_ray, tmp_path):
    options = "--set lr=1e-9 --max-steps 6000 --against tests.training.plants:thermostat --out run"
    result = command("train", "--serving", TANK, *options.split())
    assert result.returncode == 0
    assert "return-flat: The policy has learned nothing" in result.stdout
    assert "Verdict: worse" in result.stdout
    later = json.loads(command("diagnose", "run", "--json").stdout)
    assert later["diagnosis"][0].keys() == {"id", "message"}
    assert later["diagnosis"][0]["id"] == "return-flat"
    assert (tmp_path / later["picture"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_run_that_learns_ends_with_its_present_return_and_a_win(
    command, private_ray, learning_seed
):
    options = f"--max-steps 8000 --against random --seed {learning_seed} --json"
    result = json.loads(command("train", "--serving", TANK, *options.split()).stdout)
    assert (result["diagnosis"], result["against"]["verdict"]) == ([], "better")
    assert result["against"]["difference"]["low"] > 3


def test_the_present_return_leaves_out_a_short_runs_beginning():
    returns = [-1500.0] * 20 + [-200.0] * 10
    history = [Row(200 * i, i, float(np.mean(returns[:i])) if i else None) for i in range(31)]
    run = Run(Settings(), history, returns)
    assert run.present_return()[0] == -200
    assert "mean return -200 " in run.describe()


@pytest.mark.slow
def test_a_clone_is_judged_on_episodes_that_it_has_not_seen(command, private_ray, tmp_path):
    record_coin_flips(tmp_path / "flips", 200)
    options = "--algo bc --recording flips --max-steps 3000 --json"
    result = json.loads(command("train", *options.split()).stdout)
    assert (result["episodes"], result["held_out"]["is_held_out"]) == (200, True)
    assert result["held_out"]["episodes"] < 50
    assert result["held_out"]["loss"] == pytest.approx(np.log(2), abs=0.1)


def test_a_run_from_before_diagnosis_is_drawn(command, tmp_path):
    shutil.unpack_archive(ROOT / "tests/samples/run-v2-ppo-new.zip", tmp_path / "run")
    assert "too few measured iterations" in command("diagnose", "run").stdout
    assert RunFolder(tmp_path / "run").path.joinpath("diagnosis.png").exists()


@pytest.mark.slow
def test_a_run_is_reported_even_if_its_closing_comparison_fails(command, private_ray, tmp_path):
    (tmp_path / "licensed.py").write_text(
        "from pathlib import Path\nfrom tests.training.plants import Tank\n"
        "def make(seed):\n    assert not Path('run/checkpoint').exists()\n    return Tank(seed)"
    )
    options = "--serving licensed:make --against random --max-steps 1 --out run"
    result = command("train", *options.split())
    assert (result.returncode, "Saved in" in result.stdout) == (3, True)
