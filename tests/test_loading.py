import pytest
from gymnasium import spaces

from external_env import ConfigurationError, ExternalEnv, _loading
from external_env._importing import load
from external_env.rllib import recipe
from mock_envs import MockEnv
from serving_adapters import (
    MultiServing,
    PartOffPolicyServing,
    SimpleOffPolicyServing,
    SimpleServing,
)


@pytest.mark.parametrize(
    ("name", "built"),
    [
        ("simple", SimpleServing),
        ("off-policy", SimpleOffPolicyServing),
        ("part-off-policy", PartOffPolicyServing),
        ("multi", MultiServing),
        ("serving_adapters.simple:SimpleServing", SimpleServing),
    ],
)
def test_an_adapter_is_found_by_entry_point_or_by_module(name, built):
    assert type(_loading.build_env(load(name), 0, None, lambda: MockEnv(1))) is built


def make_env():
    return "an env"


@pytest.mark.parametrize(
    ("factory", "given", "is_adapter"),
    [
        (lambda: (), (), False),
        (lambda seed: (seed,), (7,), False),
        (lambda size=3, **options: (size, options), (3, {}), False),
        (lambda env_config: (env_config,), ({},), False),
        (lambda simulator, *, seed: (simulator, seed), ("an env", 7), True),
        (lambda env_creator: (env_creator,), (make_env,), True),
    ],
)
def test_a_factory_gets_what_its_signature_asks_for(factory, given, is_adapter):
    assert _loading.build_env(factory, 7, None, make_env) == given
    assert bool(_loading.wrapped_parameter(factory)) is is_adapter


def test_something_that_cannot_be_called_is_refused():
    with pytest.raises(ConfigurationError, match="neither a class nor a function"):
        load("math:pi")


class _Seeded(ExternalEnv):
    def __init__(self, seed=None, rooms=1):
        super().__init__(spaces.Discrete(2), spaces.Box(0, 1, (1,)))
        self.got = {"seed": seed, "rooms": rooms}


class _Configured(_Seeded):
    def __init__(self, cfg, seed=None):
        super().__init__(seed, cfg["rooms"])


class _Required(_Seeded):
    def __init__(self, rooms, seed=None):
        super().__init__(seed, rooms)


@pytest.mark.parametrize("make", [_Seeded, _Configured, _Required])
def test_python_and_the_commands_build_an_env_by_one_rule(build_algo, api_stack, make):
    config = recipe("pg", stack=api_stack, seed=7).environment(make, env_config={"rooms": 3})
    env = build_algo(config).env_runner.env
    assert getattr(env, "unwrapped", env).got == {"seed": 7, "rooms": 3}
    assert _loading.build_env(make, 7, {"rooms": 3}).got == {"seed": 7, "rooms": 3}
    assert not _loading.wrapped_parameter(make, {"rooms": 3})


def test_a_misspelt_key_of_an_env_config_is_named():
    with pytest.raises(ConfigurationError, match=r"'roms'.*Did you mean 'rooms'"):
        _loading.build_env(_Seeded, 0, {"roms": 3})
