import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from external_env import ConfigurationError, InvalidAction, RandomActions, ServingFailed
from mock_envs import CountingEnv, MockEnv
from serving_adapters import (
    MultiServing,
    PartOffPolicyServing,
    SimpleOffPolicyServing,
    SimpleServing,
)

ADAPTERS = {
    "simple": lambda make, **options: SimpleServing(make(), **options),
    "off-policy": lambda make, **options: SimpleOffPolicyServing(make(), 1, **options),
    "part-off-policy": lambda make, **options: PartOffPolicyServing(make(), 0.5, **options),
    "multi": MultiServing,
}


@pytest.fixture(params=ADAPTERS.values(), ids=ADAPTERS)
def adapter(request):
    return request.param


def test_truncation_is_passed_on(make_rig, adapter):
    steps = make_rig(adapter(lambda: MockEnv(1, truncate=True))).sample()
    assert {(step.terminated, step.truncated) for step in steps} == {(False, True)}


def test_termination_at_the_time_limit_is_termination(make_rig, adapter):
    steps = make_rig(adapter(lambda: gym.wrappers.TimeLimit(MockEnv(1), 1))).sample()
    assert {(step.terminated, step.truncated) for step in steps} == {(True, False)}


def test_the_seed_fixes_the_episodes_without_making_them_all_alike(make_rig, adapter):
    def first_observations(seed):
        rig = make_rig(adapter(lambda: gym.make("CartPole-v1"), seed=seed), fragment_length=100)
        return [tuple(step.observation) for step in rig.sample() if step.t == 0]

    starts = first_observations(1)
    assert starts == first_observations(1) != first_observations(2)
    assert len(set(starts)) == len(starts) > 1


def test_close_closes_the_wrapped_envs(adapter):
    made, closed = [], []

    class Closing(MockEnv):
        def __init__(self):
            super().__init__(1)
            made.append(self)

        def close(self):
            closed.append(self)

    adapter(Closing).close()
    assert closed == made


def test_options_reach_the_base_class(adapter):
    env = adapter(lambda: MockEnv(1), strict=True)
    with pytest.raises(InvalidAction):
        env.log_action(env.start_episode(), [0], 42)


def test_a_controller_chooses_from_the_observation(make_rig):
    env = SimpleOffPolicyServing(CountingEnv([3]), lambda position: int(position[1]))
    steps = make_rig(env, fragment_length=6).sample()
    assert [step.action for step in steps] == [0, 1, 2, 0, 1, 2]
    assert {(step.logged, step.behavior_logp) for step in steps} == {(True, None)}


def test_the_given_share_of_actions_is_logged_with_its_probability(make_rig):
    steps = make_rig(PartOffPolicyServing(CountingEnv(), 0.2, seed=0), fragment_length=500).sample()
    logps = [step.behavior_logp for step in steps if step.logged]
    assert 70 < len(logps) < 130
    assert logps == pytest.approx([np.log(1 / 3)] * len(logps))


def test_multi_serving_keeps_all_its_episodes_open(make_rig):
    steps = make_rig(MultiServing(lambda: MockEnv(1000), 7, 3, seed=0), fragment_length=99).sample()
    assert len({step.episode for step in steps}) == 7
    with pytest.raises(ServingFailed, match="max_concurrent=6"):
        make_rig(MultiServing(lambda: MockEnv(1000), 7, 3, max_concurrent=6)).sample()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda env: PartOffPolicyServing(env, 20), "off_pol_frac is 20"),
        (lambda env: MultiServing(lambda: MockEnv(1), 2, 3), "num_active is 3"),
        (lambda env: MultiServing(lambda: env), "returned one env twice"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make(MockEnv(1))


@pytest.mark.parametrize(
    ("space", "action", "probability"),
    [
        (spaces.MultiDiscrete([2, 3]), [0, 0], 1 / 6),
        (spaces.MultiBinary((2, 2)), np.zeros((2, 2)), 1 / 16),
        (spaces.Box(np.float32([0, 3]), np.float32([4, 3])), [1, 3], 1 / 4),
        (spaces.Box(1, 3, (2,), np.int8), [1, 1], 1 / 9),
        (spaces.Box(1, np.inf, (1,)), [3], np.exp(-2)),
        (spaces.Box(-np.inf, 1, (1,)), [0], np.exp(-1)),
        (spaces.Box(-np.inf, np.inf, (1,)), [1], 0.24197072),
        (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)])), {"a": (0, 0)}, 0.1),
    ],
)
def test_a_random_actions_probability(space, action, probability):
    logp = RandomActions(space, np.random.SeedSequence(0)).logp(action)
    assert np.exp(logp) == pytest.approx(probability)


def test_a_probability_that_is_not_known_is_not_invented():
    space = spaces.Box(-np.inf, np.inf, (1,), np.int64)
    assert RandomActions(space, np.random.SeedSequence(0)).logp([0]) is None
