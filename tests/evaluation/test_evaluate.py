"""Evaluation gives the same bits however the work is spread."""

import json
import os
import signal
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
import torch

from external_env import ConfigurationError
from external_env.offline import Scenario, evaluate
from external_env.rllib import recipe

pytestmark = pytest.mark.slow

CARTPOLE = gym.spaces.Discrete(2), gym.make("CartPole-v1").observation_space


@pytest.mark.parametrize("algo_name", ["pg", "dqn"])
def test_a_scenario_does_not_depend_on_those_before_it(checkpoint, api_stack, algo_name):
    folder, _ = checkpoint(recipe(algo_name, stack=api_stack), *CARTPOLE)
    state = torch.get_rng_state()
    forwards = evaluate(folder, "CartPole-v1", range(6), explore=True)
    backwards = evaluate(folder, "CartPole-v1", reversed(range(6)), explore=True)
    assert forwards.episodes == backwards.episodes[::-1]
    assert len({episode.hash for episode in forwards.episodes}) == 6
    assert forwards.episodes != evaluate(folder, "CartPole-v1", range(6)).episodes
    assert torch.equal(state, torch.get_rng_state())


def test_returns_are_those_of_the_policy_on_the_scenario(checkpoint):
    folder, algo = checkpoint(recipe("pg"), *CARTPOLE)
    scenario, env = Scenario(3, {"low": 0.1, "high": 0.15}), gym.make("CartPole-v1")
    (observation, _), length, over = env.reset(seed=3, options=scenario.options), 0, False
    while not over:
        outputs = algo.get_module().forward_inference({"obs": torch.tensor(observation)[None]})
        observation, _, over, _, _ = env.step(int(outputs["action_dist_inputs"].argmax()))
        length += 1
    tilted, level = evaluate(folder, "CartPole-v1", [scenario, 3]).episodes
    assert (tilted.total_reward, tilted.length) == (length, length)
    assert tilted.hash != level.hash
    with pytest.raises(ConfigurationError, match="cannot be restored for the spaces"):
        evaluate(folder, "Pendulum-v1", [0])


@pytest.mark.timeout(300)
@pytest.mark.extended
def test_any_number_of_workers_gives_the_same_bits_even_if_one_is_killed(checkpoint, tmp_path):
    folder, _ = checkpoint(recipe("ppo"), *CARTPOLE)
    fuse = tmp_path / "fuse"

    def make():
        with suppress(FileNotFoundError):
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return gym.make("CartPole-v1")

    expected = evaluate(folder, make, range(24), explore=True)
    for workers in 1, 2, 4:
        if workers == 2:
            fuse.touch()
        assert evaluate(folder, make, range(24), workers=workers, explore=True) == expected
    assert not fuse.exists()


def test_the_command_compares_two_checkpoints_without_ray(checkpoint, run, tmp_path):
    first, second = (checkpoint(recipe(name), *CARTPOLE)[0] for name in ("pg", "dqn"))
    options = [
        "--env",
        "CartPole-v1",
        "--episodes",
        "9",
        "--seed",
        "5",
        "--json",
        "--plot",
        "returns.png",
    ]
    result = run("evaluate", first, "--against", second, *options, RAY_ADDRESS="127.0.0.1:1")
    printed = json.loads(result.stdout)
    assert [episode["seed"] for episode in printed["episodes"]] == list(range(5, 14))
    assert printed["episodes"][0]["hash"] == evaluate(first, "CartPole-v1", [5]).episodes[0].hash
    mine, theirs = (
        [e["return"] for e in side["episodes"]] for side in (printed, printed["against"])
    )
    differences = np.subtract(mine, theirs)
    margin = 2.306 * differences.std(ddof=1) / 3
    assert printed["difference"]["high"] == pytest.approx(differences.mean() + margin, rel=1e-3)
    assert (tmp_path / "returns.png").exists()
