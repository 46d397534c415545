"""A seed fixes a whole run, or no learning test could be trusted to pass twice."""

import numpy as np
import pytest
import tree

from external_env.rllib import recipe
from mock_envs import BanditEnv
from serving_adapters import MultiAgentServing, PartOffPolicyServing
from tests import games
from tests.helpers import creator

pytestmark = pytest.mark.slow

LOOPS = {
    "discrete": lambda: PartOffPolicyServing(BanditEnv([0, 1, 0.5]), 0.2, seed=0),
    "continuous": lambda: PartOffPolicyServing(games.Aim(), 0.2, seed=0),
    "agents": lambda: MultiAgentServing(games.SimultaneousCues(), seed=0),
}


@pytest.mark.parametrize(
    ("algo_name", "loop"),
    [("pg", "discrete"), ("ppo", "discrete"), ("dqn", "agents"), ("sac", "continuous")],
)
def test_the_same_seed_learns_the_same_weights(build_algo, api_stack, algo_name, loop):
    def weights(iterations):
        config = recipe(algo_name, stack=api_stack, seed=0, multi_agent=loop == "agents")
        config.environment(creator(LOOPS[loop])).training(train_batch_size=16)
        config.reporting(min_sample_timesteps_per_iteration=16)
        if algo_name == "ppo":
            config.training(minibatch_size=8)
        elif algo_name != "pg":
            config.training(num_steps_sampled_before_learning_starts=8)
        algo = build_algo(config)
        for _ in range(iterations):
            algo.train()
            yield np.concatenate([np.ravel(each) for each in tree.flatten(algo.get_weights())])

    (early, late), (_, again) = weights(2), weights(2)
    assert not np.array_equal(early, late)
    np.testing.assert_array_equal(again, late)
