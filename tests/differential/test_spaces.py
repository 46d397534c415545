"""Every kind of space trains with every recipe on both stacks, or is refused with a way out."""

import itertools

import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from external_env import ConfigurationError, ExternalEnv
from external_env.rllib import recipe
from mock_envs import CountingEnv
from serving_adapters import MultiServing
from tests.helpers import creator

ALGOS = ["pg", "ppo", "dqn", "sac", "appo", "impala"]
VECTOR = Box(-1, 1, (3,))
NEST = Dict([("mode", Discrete(2, start=3)), ("gear", Tuple([MultiBinary(2), Box(0, 5, (2, 2))]))])
COMMON = {
    "discrete from 1": Discrete(3, start=1, dtype=np.int32),
    "multi-discrete": MultiDiscrete([[2, 3], [2, 2]], start=[[1, -4], [0, 0]]),
    "multi-binary": MultiBinary(3),
    "scalar": Box(0, 1, ()),
    "float64 matrix": Box(-2, 2, (2, 3), np.float64),
    "half-bounded": Box(0, np.inf, (2,)),
    "integers": Box(-3, 3, (2,), np.int32),
    "nest": NEST,
}
OBSERVATIONS = COMMON | {
    "camera": Box(0, 255, (84, 84, 3), np.uint8),
    "odd camera": Box(0, 255, (48, 60, 1), np.uint8),
    "grid": Box(0, 9, (7, 7, 3), np.uint8),
    "camera in a nest": Dict(image=Box(0, 255, (42, 42, 1), np.uint8), gear=Discrete(3)),
}
ACTIONS = COMMON | {"many integers": Box(0, 10**6, (1,), np.int64)}


class Sampled(ExternalEnv):
    """Observes samples of its space, logs every fourth action, and keeps the policy's."""

    def __init__(self, action_space, observation_space, amend=lambda observation: observation):
        super().__init__(action_space, observation_space, strict=True)
        self.amend, self.served = amend, []

    def run(self):
        self.observation_space.seed(0)
        self.action_space.seed(0)
        while True:
            episode = self.start_episode()
            for t in range(6):
                observation = self.amend(self.observation_space.sample())
                if t % 4 == 3 and self.served:
                    self.log_action(episode, self.served[-1][0], self.served[-1][1])
                else:
                    self.served.append((observation, self.get_action(episode, observation)))
                self.log_returns(episode, t)
            self.end_episode(episode, observation)


def small(algo, stack, **options):
    """A recipe whose first iteration is one short update."""
    config = recipe(algo, stack=stack, seed=0, **options).training(train_batch_size=12)
    config.env_runners(rollout_fragment_length=12)
    config.reporting(min_sample_timesteps_per_iteration=24, min_time_s_per_iteration=0)
    if stack == "new" or algo == "sac":
        config.training(train_batch_size_per_learner=12)
    if algo == "ppo":
        config.training(minibatch_size=12, num_epochs=1)
    if algo in ("dqn", "sac"):
        config.training(num_steps_sampled_before_learning_starts=12)
    return config


def train_until_changed(algo):
    def weights():
        state = algo.get_module().get_state() if algo.learner_group else algo.get_weights()
        return np.concatenate([torch.as_tensor(w).ravel().numpy() for w in tree.flatten(state)])

    before = weights()
    for _ in range(200):  # IMPALA and APPO learn on another thread.
        algo.train()
        if (weights() != before).any():
            assert np.isfinite(weights()).all()
            return
    pytest.fail("No update changed the weights.")


def cases(names):
    """Every combination. Those off one diagonal are extended."""
    for (i, name), (j, algo), (k, stack) in itertools.product(
        *map(enumerate, (names, ALGOS, ["new", "old"]))
    ):
        marks = [] if (i + 3 * k) % len(ALGOS) == j else [pytest.mark.extended]
        yield pytest.param(name, algo, stack, marks=marks, id=f"{name}-{algo}-{stack}")


def assert_trains(build_algo, config, *arguments):
    algo = build_algo(config.environment(creator(lambda: Sampled(*arguments))))
    train_until_changed(algo)
    env = getattr(algo.env_runner.env, "unwrapped", algo.env_runner.env)
    assert all(env.action_space.contains(action) for _, action in env.served)
    return env


@pytest.mark.slow
@pytest.mark.parametrize(("name", "algo", "stack"), list(cases(OBSERVATIONS)))
def test_every_observation_space_trains(build_algo, name, algo, stack):
    actions = VECTOR if algo == "sac" else Discrete(3)
    assert_trains(build_algo, small(algo, stack), actions, OBSERVATIONS[name])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "algo", "stack"), list(cases(ACTIONS)))
def test_every_action_space_trains_or_is_refused_with_a_way_out(build_algo, name, algo, stack):
    space = ACTIONS[name]
    if isinstance(space, {"dqn": Discrete, "sac": Box | Discrete}.get(algo, object)):
        assert_trains(build_algo, small(algo, stack), space, VECTOR)
    else:
        with pytest.raises(ConfigurationError, match="Use PPO or PG"):
            assert_trains(build_algo, small(algo, stack), space, VECTOR)


@pytest.mark.slow
@pytest.mark.extended(*(f"{stack}-{a}" for stack in ("new", "old") for a in ("pg", "impala")))
@pytest.mark.parametrize("algo", [algo for algo in ALGOS if algo != "sac"])
@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_mask_is_honoured_wherever_its_key_stands(build_algo, stack, algo):
    space = Dict([("speed", VECTOR), ("action_mask", MultiBinary(5)), ("a", Discrete(2))])

    def allow_one_or_more(observation):
        observation["action_mask"][observation["a"]] = 1
        return observation

    config = small(algo, stack, masked=True)
    env = assert_trains(build_algo, config, Discrete(5), space, allow_one_or_more)
    assert all(observation["action_mask"][action] for observation, action in env.served)


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        Tuple([Tuple([MultiBinary(4)])]),
        Tuple([Dict(a=Discrete(3, start=1)), Box(0, 1, (2, 3))]),
        Tuple([Box(0, 1, ()), VECTOR]),
        Dict(a=Tuple([Discrete(3), VECTOR]), b=VECTOR),
    ],
    ids=str,
)
def test_sac_on_the_old_stack_takes_any_nest(build_algo, space):
    assert_trains(build_algo, small("sac", "old"), VECTOR, space)


@pytest.mark.slow
def test_a_recurrent_policy_chooses_nested_actions_for_many_episodes_at_once(build_algo):
    def simulator():
        return CountingEnv([5], action_space=Dict(speed=VECTOR, gear=Discrete(2)))

    config = small("ppo", "new").environment(creator(lambda: MultiServing(simulator, 3, 3)))
    config.rl_module(model_config={"use_lstm": True, "max_seq_len": 4})
    train_until_changed(build_algo(config))
