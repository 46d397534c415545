"""The direct policy gives the training data of RLlib's own pipeline, and gives way when it must."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib import ExternalEnvRunner, PGConfig
from external_env.rllib._new_stack.direct import DirectPolicy
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.testing._rig import build_quickly
from mock_envs import CountingEnv
from serving_adapters import MultiServing, PartOffPolicyServing, SimpleServing
from tests.helpers import policy_of
from tests.networks import Doubles, Watching

ACTION_SPACES = [
    gym.spaces.Discrete(3),
    gym.spaces.Discrete(2, start=-1),
    gym.spaces.Box(0, 10, (2,)),
    gym.spaces.Box(-np.inf, np.inf, (1,)),
]


def sample(config, env, is_fast):
    runner = build_quickly(ExternalEnvRunner, config=config, env_creator=lambda _: env)
    try:
        torch.manual_seed(0)
        batches = [runner.sample() for _ in range(3)]
        assert (type(policy_of(runner)) is DirectPolicy) == is_fast
        return batches
    finally:
        runner.stop()


def contents(batches):
    """Ids become numbers, in the order that they appear."""
    ids = {}
    for episode in (episode for batch in batches for episode in batch):
        number = ids.setdefault(episode.id_, len(ids))
        yield "place", [number, episode.t_started, episode.t, episode.rewards.lookback]
        yield "flags", [episode.is_terminated, episode.is_truncated]
        yield "infos", [info.get("position", (-1, -1)) for info in episode.infos.data]
        for name in "observations", "actions", "rewards":
            yield name, getattr(episode, name).data
        for name, column in sorted(episode.extra_model_outputs.items()):
            yield name, column.data


@given(
    config_class=st.sampled_from([PGConfig, PPOConfig]),
    action_space=st.sampled_from(ACTION_SPACES),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    loop=st.sampled_from(["simple", "multi", "logged", "mixed"]),
    explore=st.booleans(),
    settings=st.fixed_dictionaries(
        {
            "batch_mode": st.sampled_from(["truncate_episodes", "complete_episodes"]),
            "rollout_fragment_length": st.integers(1, 12),
            "episode_lookback_horizon": st.integers(0, 3),
        }
    ),
    window=st.integers(0, 1),
)
def test_both_paths_give_the_same_data(
    config_class, action_space, lengths, loop, explore, settings, window
):
    def simulator():
        return CountingEnv(lengths, truncate=(False, True), action_space=action_space)

    def run(is_fast):
        options = {"seed": 0, "reward_window": window}
        if loop == "multi":
            env = MultiServing(simulator, 4, 3, **options)
        else:
            share = {"simple": 0, "mixed": 0.5, "logged": 1}[loop]
            env = PartOffPolicyServing(simulator(), share, **options)
        config = config_class().debugging(seed=0).rl_module(model_config={"fcnet_hiddens": [8]})
        # RLlib's pipeline draws a sample for a logged step too, so later draws would differ.
        config.env_runners(explore=explore and loop != "mixed", **settings)
        return list(
            contents(sample(config if is_fast else config.callbacks(Watching), env, is_fast))
        )

    for (name, fast), (slow_name, slow) in zip(run(True), run(False), strict=True):
        assert (name, np.asarray(fast).dtype) == (slow_name, np.asarray(slow).dtype)
        np.testing.assert_allclose(fast, slow, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "model",
    [
        {"fcnet_activation": "relu"},
        {"fcnet_activation": "swish"},
        {"fcnet_use_layernorm": True, "head_fcnet_hiddens": [4]},
        {"vf_share_layers": True},
    ],
    ids=str,
)
def test_it_serves_the_modules_own_numbers_however_the_weights_change(model):
    config = PPOConfig().rl_module(model_config=model).env_runners(rollout_fragment_length=3)
    runner = ExternalEnvRunner(config=config, env_creator=lambda _: SimpleServing(CountingEnv([9])))
    try:
        runner.sample()
        assert type(policy_of(runner)) is DirectPolicy
        for change in torch.Tensor.mul_, torch.Tensor.mul:
            for weights in runner.module.parameters():
                weights.data = change(weights.data, -0.5)
            (episode,) = runner.sample()
            later = slice(1, 3)  # The first action was chosen before the change.
            observations = torch.tensor(episode.get_observations(later), dtype=torch.float32)
            np.testing.assert_allclose(
                episode.get_extra_model_outputs("action_dist_inputs", later),
                runner.module.forward_exploration({"obs": observations})["action_dist_inputs"],
                atol=1e-5,
            )
    finally:
        runner.stop()


class OwnModule(PGTorchRLModule):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.callbacks(on_episode_end=lambda **_: None),
        lambda c: c.env_runners(env_to_module_connector=lambda *_: Doubles()),
        lambda c: c.rl_module(rl_module_spec=RLModuleSpec(OwnModule)),
        lambda c: c.rl_module(model_config={"use_lstm": True}),
        lambda c: c.env_runners(episodes_to_numpy=False),
    ],
)
def test_it_gives_way_to_anything_of_the_users(change):
    config = change(PGConfig().env_runners(rollout_fragment_length=2))
    assert all(sample(config, SimpleServing(CountingEnv()), is_fast=False))
