import pytest

from external_env import ConfigurationError, _loading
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
    assert type(_loading.build(_loading.load(name), lambda: MockEnv(1), seed=0)) is built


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
    assert _loading.build(factory, make_env, seed=7) == given
    assert _loading.wraps_an_env(factory) is is_adapter


def test_something_that_cannot_be_called_is_refused():
    with pytest.raises(ConfigurationError, match="neither a class nor a function"):
        _loading.load("math:pi")
