import pytest
from gymnasium import spaces

from external_env import ExternalEnv
from external_env.gate.checks._targets import fix_weights
from tests.helpers import creator
from tests.offline.flips import STATE, record_coin_flips


@pytest.fixture(scope="session")
def coin_flips(tmp_path_factory):
    return record_coin_flips(tmp_path_factory.mktemp("flips"), 2000)


@pytest.fixture
def checkpoint(build_algo, tmp_path):
    """Saves an untrained policy that is far from uniform. Returns the folder and the algorithm."""

    def save(config, action_space=None, observation_space=STATE):
        env = action_space or spaces.Discrete(2), observation_space
        algo = build_algo(config.environment(creator(lambda: ExternalEnv(*env))))
        fix_weights(algo)
        folder = tmp_path / f"checkpoint {len(list(tmp_path.iterdir()))}"
        algo.save(str(folder))
        return folder, algo

    return save
