import numpy as np
import pytest
import torch

from external_env import ConfigurationError
from external_env.rllib import PGConfig, recipe
from external_env.rllib.pg.objective import policy_loss, returns_to_go
from mock_envs import BanditEnv


def test_returns_are_discounted_from_each_step_on():
    np.testing.assert_array_equal(returns_to_go(np.array([1, 0, 8]), 0.5), [3, 4, 8])


@pytest.mark.parametrize(("standardize", "weights"), [(False, [1, 5]), (True, [-1, 1])])
def test_the_gradient_weighs_each_log_probability_by_its_return(standardize, weights):
    logps = torch.tensor([-0.1, -2.0], requires_grad=True)
    policy_loss(logps, torch.tensor([1.0, 5.0]), standardize=standardize).backward()
    assert logps.grad.tolist() == pytest.approx([-weight / 2 for weight in weights])


def test_a_single_step_gives_no_nan():
    assert policy_loss(torch.tensor([-1.0]), torch.tensor([3.0]), standardize=True) == 0


class TwoArms(BanditEnv):
    def __init__(self, config=None):
        super().__init__([0, 1])


def test_pg_also_learns_on_rllibs_own_runner(build_algo, api_stack):
    new = api_stack == "new"
    config = PGConfig().api_stack(new, new).environment(TwoArms).debugging(seed=0)
    algo = build_algo(config.training(train_batch_size=30, lr=0.02, standardize_returns=False))
    for _ in range(12):
        result = algo.train()
    assert result["env_runners"]["episode_return_mean"] > 0.9


def test_pg_is_for_torch():
    with pytest.raises(ConfigurationError, match="PG runs on torch"):
        PGConfig().api_stack(False, False).framework("jax").validate()


@pytest.mark.parametrize(
    ("arguments", "choices"), [({"algo": "a2c"}, "dqn"), ({"stack": 2}, "old")]
)
def test_an_unknown_recipe_lists_the_choices(arguments, choices):
    with pytest.raises(ConfigurationError, match=choices):
        recipe(**arguments)
