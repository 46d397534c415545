import pytest

from external_env import ConfigurationError
from external_env.rllib import PGConfig, recipe
from mock_envs import BanditEnv

pytestmark = pytest.mark.slow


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
