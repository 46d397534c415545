import pytest

from tests.offline.flips import record_coin_flips


@pytest.fixture(scope="session")
def coin_flips(tmp_path_factory):
    return record_coin_flips(tmp_path_factory.mktemp("flips"), 2000)
