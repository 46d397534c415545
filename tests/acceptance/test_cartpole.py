"""Real RLlib learns CartPole from an outside loop. ``--learning-seed`` tries other seeds."""

import gymnasium as gym
import numpy as np
import pytest

from external_env.offline import evaluate
from external_env.rllib import recipe
from external_env.training import train
from mock_envs import WithheldRewards
from serving_adapters import MultiServing, PartOffPolicyServing, SimpleServing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LOOPS = {
    "simple": lambda make, seed: SimpleServing(make(), seed=seed),
    "multi": lambda make, seed: MultiServing(make, seed=seed),
    "part-off-policy": lambda make, seed: PartOffPolicyServing(make(), 0.2, seed=seed),
}


@pytest.fixture
def steps_to_reach_80(build_algo, api_stack, learning_seed):
    """Counts steps and returns inside CartPole, apart from the code under test."""

    def train(algo_name, loop, max_steps, wrapper=lambda env: env):
        returns, steps = [], [0]

        class Counted(gym.wrappers.RecordEpisodeStatistics):
            def step(self, action):
                result = super().step(action)
                steps[0] += 1
                if "episode" in result[-1]:
                    returns.append(result[-1]["episode"]["r"])
                return result

        class Creator:  # Unlike a registered function, a class is not copied with its closure.
            def __new__(cls, context):
                return LOOPS[loop](lambda: wrapper(Counted(gym.make("CartPole-v1"))), learning_seed)

        config = recipe(algo_name, stack=api_stack, seed=learning_seed).environment(Creator)
        algo = build_algo(config)
        while steps[0] < max_steps:
            algo.train()
            # A quick learner plays fewer than 100 episodes, and then its first ones count too.
            if len(returns) >= 50 and np.mean(returns[-100:]) >= 80:
                print(f"{algo_name}, {loop}, {api_stack}, seed {learning_seed}: {steps[0]} steps")
                return steps[0]
        return np.inf

    return train


@pytest.mark.parametrize("loop", ["simple", "multi"])
def test_pg(steps_to_reach_80, loop):
    assert steps_to_reach_80("pg", loop, 16_000) <= 16_000


def test_dqn_with_logged_actions(steps_to_reach_80):
    assert steps_to_reach_80("dqn", "part-off-policy", 50_000) <= 50_000


def test_dqn_with_logged_actions_alone(private_ray, api_stack, learning_seed, tmp_path):
    """The loop logs random actions, so the policy is played afterwards, for up to 200 steps."""
    options = {"algo": "dqn", "stack": api_stack, "seed": learning_seed, "out": tmp_path}
    train(serving="off-policy", max_steps=6000, **options)
    assert evaluate(tmp_path, "CartPole-v0", range(20)).mean_return.mean >= 80


@pytest.mark.parametrize("api_stack", ["new"])
def test_ppo_with_logged_actions(steps_to_reach_80):
    """`make known-answers` covers logged actions for PPO on the old API stack too."""
    assert steps_to_reach_80("ppo", "part-off-policy", 50_000) <= 50_000


def test_nothing_is_learned_without_rewards(steps_to_reach_80):
    assert steps_to_reach_80("pg", "simple", 16_000, WithheldRewards) == np.inf
