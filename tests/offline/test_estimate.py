"""Estimates for checkpoints, on runners, in training, and from the command line."""

import dataclasses
import json
import os
import signal
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from ray.rllib.connectors.env_to_module import MeanStdFilter

from external_env.offline import add_estimates, estimate_value
from external_env.rllib import recipe
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from mock_envs import CountingEnv
from serving_adapters import SimpleServing
from tests.games import Aim
from tests.helpers import Script, creator
from tests.offline.flips import STATE, prefers_one, record_coin_flips

pytestmark = pytest.mark.filterwarnings("ignore:.*Do not trust")


def numbers(estimates):
    return [number for each in estimates.values() for number in dataclasses.astuple(each)]


def with_filter(config):
    if config.enable_env_runner_and_connector_v2:
        return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    return config.env_runners(observation_filter="MeanStdFilter")


def with_lstm(config):
    model = {"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [4], "max_seq_len": 5}
    is_new = config.enable_env_runner_and_connector_v2
    return config.rl_module(model_config=model) if is_new else config.training(model=model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "change"),
    [(Aim, lambda config: config), (CountingEnv, with_filter), (CountingEnv, with_lstm)],
    ids=["clipped box", "filter", "lstm"],
)
def test_a_checkpoint_gives_its_own_recording_a_weight_of_one(
    build_algo, api_stack, tmp_path, make, change
):
    env_class = creator(lambda: SimpleServing(make(), seed=0))
    config = recipe("pg", stack=api_stack, seed=0).environment(env_class)
    algo = build_algo(change(config.training(train_batch_size=40, lr=0.005)))
    algo.train()
    algo.save(str(tmp_path / "checkpoint"))
    env = SimpleServing(make(), seed=1, record_to=tmp_path / "steps")
    runner = Checkpoint.read(tmp_path).runner(env, explore=True)
    runner.sample()
    runner.stop()
    estimates = estimate_value(tmp_path / "steps", tmp_path / "checkpoint", explore=True)
    assert estimates.mean_weight == pytest.approx(1, abs=1e-4)
    assert estimates["wis"].ess == pytest.approx(estimates.episodes, abs=1e-3)


def test_a_checkpoint_brings_its_weights_and_its_filter(build_algo, tmp_path):
    """Worked out here from the algorithm's own network and statistics."""

    def script(env):
        while True:
            env.log_action(episode := env.start_episode(), [8], 0)
            env.end_episode(episode, [2])

    env_class = creator(lambda: Script(script, spaces.Discrete(2), STATE))
    algo = build_algo(
        with_filter(recipe("pg", seed=0).environment(env_class).training(train_batch_size=20))
    )
    algo.train()
    algo.save(str(tmp_path / "checkpoint"))
    normalise = algo.env_runner._env_to_module.connectors[0]._filters[None]

    def own(observations, actions):
        inputs = torch.tensor(np.array([normalise(each, update=False) for each in observations]))
        logits = algo.get_module().forward_inference({"obs": inputs})["action_dist_inputs"]
        return logits.log_softmax(1).numpy()[np.arange(len(actions)), actions]

    flips = record_coin_flips(tmp_path / "flips", 100)
    assert numbers(estimate_value(flips, tmp_path, explore=True)) == pytest.approx(
        numbers(estimate_value(flips, own)), rel=1e-4
    )


def test_dqn_is_taken_to_be_greedy(checkpoint, api_stack, tmp_path):
    folder, _ = checkpoint(recipe("dqn", stack=api_stack))
    flips = record_coin_flips(tmp_path / "flips", 200)
    estimate = estimate_value(flips, folder)["wis"]
    assert round(estimate.value, 6) in (0, 1, 2)
    assert 30 < estimate.ess < 70


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_any_number_of_runners_agree_even_if_one_is_killed(private_ray, tmp_path):
    flips = tmp_path / "flips"
    record_coin_flips(flips, 600, lengths=[1, 2, 5], record_every_s=0.02)
    assert len(list(flips.iterdir())) > 1
    fuse, policy = tmp_path / "fuse", prefers_one(0.6)

    def dies_once(observations, actions):
        with suppress(FileNotFoundError):
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.log(np.where(actions == 1, 0.6, 0.4))

    expected = pytest.approx(numbers(estimate_value(flips, policy)), rel=1e-9)
    assert numbers(estimate_value(flips, dies_once, num_runners=1)) == expected
    fuse.touch()
    assert numbers(estimate_value(flips, dies_once, num_runners=3)) == expected
    assert not fuse.exists()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_a_training_run_reports_the_same_numbers(checkpoint, coin_flips):
    folder, algo = checkpoint(add_estimates(recipe("ppo").training(gamma=0.5), coin_flips))
    (reported,) = algo.evaluate_offline().values()
    estimates = estimate_value(coin_flips, folder, gamma=0.5)
    for name in "is", "wis", "pdis", "wpdis":
        assert reported[name] == pytest.approx(dataclasses.asdict(estimates[name]), rel=1e-5)
    assert reported["loss"] == pytest.approx(estimates.loss)
    assert abs(estimates["wis"].value - estimates.behavior_value) > 0.02


@pytest.mark.slow
def test_the_commands_record_estimate_and_draw(command, private_ray, tmp_path):
    options = "--algo", "pg", "--max-steps", "400", "--out", "run", "--record", "steps"
    assert command("train", *options).returncode == 0
    steps = pd.read_parquet(tmp_path / "steps")
    result = command("estimate", "run", "steps", "--json", "--plot", "value.png")
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["steps"]) == (0, len(steps))
    assert printed["wis"].keys() == {"value", "low", "high", "ess"}
    assert "too thin" in printed["warnings"][0]
    assert (tmp_path / "value.png").read_bytes().startswith(b"\x89PNG")
