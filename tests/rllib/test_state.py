"""Recurrent modules and stateful connectors keep their state for each episode."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import tree
from ray.rllib.connectors.env_to_module import (
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule

from external_env.rllib import recipe
from external_env.testing import Rig
from mock_envs import MockRLModule
from tests.helpers import Script, all_steps, creator


def interleaved(env, names="ab", length=7):
    """Episode n observes 10 n + t. Every third action is logged."""
    see = functools.partial(np.full, env.observation_space.shape)
    for name in names:
        env.start_episode(name)
    for t in range(length):
        for n, name in enumerate(names):
            if t % 3 == 2:
                env.log_action(name, see(10 * n + t), 3)
            else:
                env.get_action(name, see(10 * n + t))
            env.log_returns(name, 100 * n + t)
    for n, name in enumerate(names):
        env.end_episode(name, see(10 * n + length))


def test_an_lstm_has_one_state_for_each_episode_across_fragments(build_algo, api_stack):
    def logits(names, fragment):
        config = recipe("ppo", stack=api_stack, seed=0).environment(
            creator(lambda: Script(lambda env: interleaved(env, names)))
        )
        model = {"use_lstm": True, "lstm_cell_size": 8, "fcnet_hiddens": [8], "max_seq_len": 3}
        config.rl_module(model_config=model) if api_stack == "new" else config.training(model=model)
        config.env_runners(rollout_fragment_length=fragment).training(
            train_batch_size=84, minibatch_size=84
        )
        runner, rows = build_algo(config).env_runner, {}
        for _ in range(7 * len(names) // fragment):
            sample = runner.sample()
            for part in sample if api_stack == "new" else sample.policy_batches.values():
                if api_stack == "new":
                    part = {
                        "obs": part.get_observations()[:-1],
                        "action_dist_inputs": part.get_extra_model_outputs("action_dist_inputs"),
                    }
                rows |= zip(part["obs"][:, 0], part["action_dist_inputs"], strict=True)
        return np.array([rows[t] for t in range(7)])

    alone = logits("a", 7)
    np.testing.assert_allclose(logits("abc", 3), alone, atol=1e-6)


class Seen(MockRLModule):
    inputs = []  # noqa: RUF012

    def _forward(self, batch, **kwargs):
        leaves = [leaf.reshape(len(leaf), -1) for leaf in tree.flatten(batch["obs"])]
        self.inputs.extend(np.concatenate(leaves, axis=1).tolist())
        return super()._forward(batch, **kwargs)


@pytest.fixture
def inputs_with():
    def run(connector, shape=(1,), **settings):
        Seen.inputs.clear()

        def configure(config):
            config.env_runners(env_to_module_connector=lambda *_: connector(), **settings)

        env = Script(interleaved, None, gym.spaces.Box(-99, 99, shape))
        with Rig(env, policy=Seen, fragment_length=3, configure=configure) as rig:
            return all_steps(rig), list(Seen.inputs)

    return run


def test_frames_are_stacked_within_an_episode(inputs_with):
    _, inputs = inputs_with(
        lambda: FrameStackingEnvToModule(num_frames=3), (1, 1, 1), episode_lookback_horizon=3
    )
    stacks = [
        [10 * n + i if i >= 0 else 0 for i in range(t - 2, t + 1)] for t in range(7) for n in (0, 1)
    ]
    assert inputs == stacks


def test_the_previous_action_is_the_one_executed(inputs_with):
    steps, inputs = inputs_with(PrevActionsPrevRewards)
    before = {step.next_observation["_orig_obs"].item(): step for step in steps}
    for seen, *action, reward in inputs[2:]:
        assert (np.argmax(action), reward) == (before[seen].action, before[seen].reward)
    assert len(inputs) == 14


def test_a_filter_sees_each_observation_once(inputs_with):
    made = []
    inputs_with(lambda: made.append(MeanStdFilter()) or made[-1])
    (stats,) = [each.running_stats for each in made[-1]._filters.values()]
    assert (stats.n, stats.mean) == (16, pytest.approx(8.5))
