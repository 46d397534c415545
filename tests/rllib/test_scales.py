"""The same problem in other units is learned in the same way, and the user never sees the scale."""

import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from external_env import ExternalEnv, ExternalMultiAgentEnv
from external_env.policy import Policy
from external_env.rllib import recipe
from external_env.rllib.algorithms.scales import ObservationScale, RewardScale
from external_env.testing._rig import sampled_steps


@given(st.lists(st.integers(2, 40), min_size=1, max_size=6), st.sampled_from([1e-12, 1, 1e12]))
def test_a_scale_has_the_statistics_of_all_that_it_was_shown(sizes, unit):
    rows = np.float32(unit * np.random.default_rng(0).normal(3, 2, (sum(sizes) + 2, 3)))
    scale = ObservationScale(3)
    for part in np.split(rows, np.cumsum(sizes)):
        scale.update(torch.from_numpy(part))
    expected = (rows - rows.mean(0, float)) / rows.std(0, float)
    np.testing.assert_allclose(scale(torch.from_numpy(rows)), expected, atol=1e-4)
    np.testing.assert_allclose(scale.as_step()([rows])[0], expected, atol=1e-4)
    np.testing.assert_allclose(scale.before(lambda x, _: x)(rows, []), expected, atol=1e-4)


def test_a_reading_that_never_varied_is_ignored_and_a_mask_is_left_alone():
    scale, rounded = ObservationScale(3, mask_size=1), np.nextafter(np.float32(21), 22)
    scale.update(torch.tensor([[1, 21.0, 21.0], [1, 21.0, rounded], [0, 21.0, 21.0]]))
    shown = np.float32([[0, 21.001, 21.001], [1, 1e6, 0]])
    assert scale(torch.from_numpy(shown)).tolist() == [[0, 0, 0], [1, 0, 0]]
    assert scale.as_step()([shown])[0].tolist() == [[0, 0, 0], [1, 0, 0]]


def test_a_reading_that_begins_to_vary_late_is_faded_in():
    scale, shown = ObservationScale(1), []
    scale.update(torch.full((10_000, 1), 21.0))
    for rows in 10, 10**6:
        scale.update(21.001 + 0.001 * (torch.arange(rows) % 2)[:, None])
        shown.append(scale(torch.tensor([21.002])).item())
    assert shown[0] < 0.05
    assert shown[1] == pytest.approx(1, abs=0.05)


def test_a_rare_reward_does_not_become_a_huge_one():
    scale = RewardScale()
    assert scale(torch.zeros(100)).abs().max() == 0
    assert scale(torch.tensor([0] * 999 + [-5000.0]))[-1] == -1


class Meter(ExternalEnv):
    """Pays for a large action when its first reading is high. The config gives the units."""

    def __init__(self, config):
        actions = Box(-1, 1, (1,)) if config["is_continuous"] else Discrete(2)
        super().__init__(actions, Box(-np.inf, np.inf, config.get("shape", (2,))))
        self.config = config

    def run(self):
        rng, shape = np.random.default_rng(0), self.observation_space.shape
        while True:
            episode = self.start_episode()
            for _ in range(5):
                reading = rng.normal(3, 1, shape)
                action = self.get_action(episode, self.config["reading"] * reading)
                reward = np.sum(action) * (reading.flat[0] - 3) - 1
                self.log_returns(episode, self.config["reward"] * reward)
            self.end_episode(episode, self.config["reading"] * reading, truncated=True)


def small(algo, stack, **options):
    config = recipe(algo, stack=stack, seed=0, **options)
    if algo in ("dqn", "sac"):
        config.training(num_steps_sampled_before_learning_starts=40, train_batch_size=16)
        return config.reporting(min_sample_timesteps_per_iteration=64)
    minibatch = {"minibatch_size": 32, "num_epochs": 2} if algo == "ppo" else {}
    return config.training(train_batch_size=64, **minibatch)


def weights_of(algo):
    if algo.config.enable_rl_module_and_learner:
        return algo.learner_group.get_weights()
    return algo.get_weights()


@pytest.mark.slow
@pytest.mark.parametrize("algo_name", ["pg", "ppo", "dqn", "sac"])
@pytest.mark.extended("old-sac")
def test_the_unit_of_the_rewards_changes_no_weight(build_algo, api_stack, algo_name):
    def trained(unit, **options):
        env_config = {"reward": unit, "reading": 1, "is_continuous": algo_name == "sac"}
        config = small(algo_name, api_stack, **options)
        algo = build_algo(config.environment(Meter, env_config=env_config))
        algo.train()
        algo.train()
        (weights,) = weights_of(algo).values()
        return np.hstack([np.ravel(v) for name, v in weights.items() if "_scale." not in name])

    usual = trained(1)
    np.testing.assert_allclose(trained(2.0**-30), usual, atol=1e-5)
    if algo_name == "dqn":  # The control.
        assert not np.allclose(trained(2.0**-30, scale_rewards=False), usual, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (42, 42, 3)])
def test_batches_and_returns_keep_the_users_units(build_algo, api_stack, shape, tmp_path):
    env_config = {"reward": 1e6, "reading": 1e4, "is_continuous": False, "shape": shape}
    algo = build_algo(small("ppo", api_stack).environment(Meter, env_config=env_config))
    assert algo.train()["env_runners"]["episode_return_mean"] < -1e6
    steps = sampled_steps(algo.env_runner.sample())
    assert np.mean([step.observation for step in steps]) == pytest.approx(3e4, rel=0.1)
    assert np.mean([step.reward for step in steps]) == pytest.approx(-1e6, rel=0.5)
    (weights,) = weights_of(algo).values()
    assert weights["observation_scale.mean"] == pytest.approx([3e4] * shape[-1], rel=0.2)
    algo.save(str(tmp_path / "run"))
    Policy.load(tmp_path / "run").export(tmp_path / "policy.onnx")  # It verifies the file.


class Drifting(ExternalMultiAgentEnv):
    def __init__(self, config=None):
        super().__init__(Discrete(2), Box(-np.inf, np.inf, (1,)), agents=["pupil", "expert"])

    def run(self):
        episode = self.start_episode()
        for t in range(10**6):
            actions = self.get_action(episode, {"pupil": [t], "expert": [t]})
            self.log_returns(episode, {agent: t * action for agent, action in actions.items()})


@pytest.mark.slow
@pytest.mark.parametrize("algo_name", ["ppo", "dqn"])
def test_a_policy_that_is_not_trained_keeps_its_scales(build_algo, api_stack, algo_name):
    config = small(algo_name, api_stack, multi_agent=True).environment(Drifting)
    config.multi_agent(
        policies={"pupil", "expert"},
        policy_mapping_fn=lambda agent, *_, **__: agent,
        policies_to_train=["pupil"],
    )
    algo = build_algo(config)
    before = tree.map_structure(np.copy, weights_of(algo))
    algo.train()
    np.testing.assert_equal(weights_of(algo)["expert"], before["expert"])
    assert weights_of(algo)["pupil"]["observation_scale.mean"] > 10
