"""The direct policy gives the training data of RLlib's own pipeline, and gives way when it must."""

from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env._inference.networks import Mlp
from external_env.rllib import ExternalEnvRunner, PGConfig, internals, recipe
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.rllib.recipes import flatten_unless_box
from external_env.rllib.runners.direct import DirectPolicy
from external_env.testing._rig import build_quickly, sampled_steps
from mock_envs import CountingEnv
from serving_adapters import MultiServing, PartOffPolicyServing, SimpleServing
from tests.helpers import LONG_WAIT_S, collector_of, passive_env, policy_of, wait_until_queued
from tests.networks import Doubles, Watching

pytestmark = pytest.mark.timeout(120)  # `make mutants` has a much shorter default.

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
        assert isinstance(policy_of(runner), DirectPolicy) == is_fast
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


def assert_same(direct, general):
    for (name, fast), (slow_name, slow) in zip(direct, general, strict=True):
        assert (name, np.asarray(fast).dtype) == (slow_name, np.asarray(slow).dtype)
        np.testing.assert_allclose(fast, slow, rtol=1e-4, atol=1e-5, err_msg=name)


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

    assert_same(run(True), run(False))


def filtered(algo):
    config = recipe(algo, seed=0, normalize=False)
    return config.env_runners(
        env_to_module_connector=lambda env, *_: [*flatten_unless_box(env), MeanStdFilter()]
    )


@pytest.mark.parametrize(
    ("algo", "normalize", "has_parts"),
    [("ppo", True, False), ("ppo", False, True), ("ppo", True, True), ("dqn", False, True)],
)
def test_both_paths_preprocess_alike(algo, normalize, has_parts):
    parts = gym.spaces.Dict([("z", gym.spaces.Discrete(3)), ("a", gym.spaces.Box(0, 9, (2,)))])

    def run(is_fast):
        simulator = CountingEnv([3, 4], payload_space=parts if has_parts else None)
        env = PartOffPolicyServing(simulator, 0.5, seed=0)
        config = filtered(algo) if normalize else recipe(algo, seed=0)
        config.env_runners(explore=False, rollout_fragment_length=5)
        return list(
            contents(sample(config if is_fast else config.callbacks(Watching), env, is_fast))
        )

    assert_same(run(True), run(False))


@pytest.fixture
def runner_on():
    with ExitStack() as runners:

        def build(env, config):
            runner = build_quickly(ExternalEnvRunner, config=config, env_creator=lambda _: env)
            runners.callback(runner.stop)
            return runner

        yield build


@pytest.mark.parametrize("is_logged", [False, True])
def test_calls_that_share_a_pass_each_get_their_own_results(runner_on, in_thread, is_logged):
    env = passive_env(gym.spaces.Box(0, 10, (1,)), gym.spaces.Box(-9, 9, (1,)))
    runner = runner_on(env, recipe("ppo", seed=0).env_runners(explore=False))
    numbers, executed = [-3.0, 1.0, 4.0], {}

    def play(number):
        episode = env.start_episode()
        if is_logged:
            env.log_action(episode, [number], [number + 5])
        executed[number] = [number + 5] if is_logged else env.get_action(episode, [number])
        env.end_episode(episode, [0.0])

    callers = [in_thread(play, number) for number in numbers]
    wait_until_queued(env, 6 if is_logged else 3)
    episodes = runner.sample(num_episodes=3)
    assert [each.result() for each in callers] == [None] * 3
    for episode in episodes:
        seen, (drawn,) = episode.observations.data[:1], episode.actions.data
        outputs = runner.module.forward_exploration({"obs": torch.tensor(seen)})
        np.testing.assert_allclose(5 + 5 * drawn, executed.pop(seen.item()), rtol=1e-5)
        if not is_logged:
            np.testing.assert_allclose(drawn, outputs["action_dist_inputs"][0, :1], atol=1e-6)
        mean, log_std = outputs["action_dist_inputs"][0]
        logp = torch.distributions.Normal(mean, log_std.exp()).log_prob(torch.tensor(drawn))
        np.testing.assert_allclose(
            episode.get_extra_model_outputs("action_logp", 0), logp * is_logged, atol=1e-5
        )
    assert not executed


@pytest.mark.parametrize("is_logged", [False, True])
def test_the_filter_learns_only_from_episodes_that_train(runner_on, in_thread, is_logged):
    env = passive_env(observation_space=gym.spaces.Box(-np.inf, np.inf, (1,)))
    runner = runner_on(env, filtered("ppo"))

    def play():
        for numbers, trains in ([1000.0, 2000.0], False), ([1.0, 3.0], True):
            episode = env.start_episode(training_enabled=trains)
            if is_logged:
                env.log_action(episode, numbers[:1], 0)
            else:
                env.get_action(episode, numbers[:1])
            env.end_episode(episode, numbers[1:])

    caller = in_thread(play)
    runner.sample(num_timesteps=1)
    caller.result()
    statistics = internals.filter_of(internals.env_to_module(runner)[0], None).running_stats
    np.testing.assert_allclose([statistics.mean, statistics.std], [[2], [2**0.5]], atol=1e-5)


def test_dqn_explores_on_its_schedule(runner_on):
    config = recipe("dqn", seed=0).training(epsilon=[[0, 1.0], [299, 1.0], [300, 0.0]])
    runner = runner_on(SimpleServing(CountingEnv([1000])), config)

    def share_of_greedy():
        (episode,) = runner.sample(num_timesteps=300)
        seen = torch.tensor(episode.get_observations(slice(1, 300)))
        best = runner.module.compute_q_values({"obs": seen})["qf_preds"].argmax(1).numpy()
        return np.mean(episode.get_actions(slice(1, 300)) == best)

    assert 0.23 < share_of_greedy() < 0.43
    assert share_of_greedy() == 1


def test_random_actions_are_scored_by_the_policy(runner_on):
    runner = runner_on(SimpleServing(CountingEnv([1000])), recipe("ppo", seed=0))
    runner.set_state({**runner.get_state(), "weights_seq_no": 7})
    (episode,) = runner.sample(num_timesteps=60, random_actions=True)
    seen, actions = torch.tensor(episode.observations.data[:-1]), episode.actions.data
    logps = runner.module.forward_exploration({"obs": seen})["action_dist_inputs"].log_softmax(1)
    columns = episode.extra_model_outputs
    np.testing.assert_allclose(columns["action_logp"].data, logps[range(60), actions], atol=1e-5)
    assert (set(actions), set(columns["weights_seq_no"].data)) == ({0, 1, 2}, {7})
    assert {step.behavior_logp for step in sampled_steps([episode])} == {None}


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
        assert isinstance(policy_of(runner), DirectPolicy)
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
        lambda c: c.callbacks(on_episode_start=lambda **_: None),
        lambda c: c.env_runners(env_to_module_connector=lambda *_: Doubles()),
        lambda c: c.rl_module(rl_module_spec=RLModuleSpec(OwnModule)),
        lambda c: c.env_runners(episodes_to_numpy=False),
    ],
)
def test_it_gives_way_to_anything_of_the_users(change):
    config = change(PGConfig().env_runners(rollout_fragment_length=2))
    assert all(sample(config, SimpleServing(CountingEnv()), is_fast=False))


@pytest.mark.parametrize("normalize", [False, True])
def test_requests_that_wait_together_take_one_pass_in_numpy(
    runner_on, in_thread, monkeypatch, normalize
):
    passes, run = [], Mlp.__call__

    def note(network, inputs, state):
        passes.append((len(inputs), type(network)))
        return run(network, inputs, state)

    monkeypatch.setattr(Mlp, "__call__", note)
    env = passive_env(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-9, 9, (1,)))
    runner = runner_on(env, recipe("ppo", seed=0, normalize=normalize))
    a, b, c = (env.start_episode() for _ in range(3))
    asking = []
    for observations in {a: [1], b: [2]}, {c: [3]}:
        asking.append(in_thread(env.get_actions, observations))
        wait_until_queued(env, len(asking))
    sampling = in_thread(runner.sample, num_timesteps=3)
    actions = asking[0].result(LONG_WAIT_S) | asking[1].result(LONG_WAIT_S)
    for episode in a, b, c:
        env.end_episode(episode, [0])
    episodes = sampling.result(LONG_WAIT_S)
    drawn = [9 * np.clip(each.get_actions(0), -1, 1) for each in episodes]
    np.testing.assert_allclose(drawn, list(actions.values()), atol=1e-5)
    assert passes == [(3, Mlp)]
    assert episodes[0].observation_space.shape == (1,)


@pytest.mark.parametrize("normalize", [False, True])
def test_an_episode_that_is_abandoned_after_its_steps_have_gone_makes_no_sample(
    runner_on, normalize
):
    env = passive_env()
    runner = runner_on(env, filtered("ppo") if normalize else recipe("ppo", seed=0))
    for episode in map(env.start_episode, "ab"):
        for number in 0, 1:
            env.log_action(episode, [number], 0)
    assert len(runner.sample(num_timesteps=2)) == 2
    collector_of(env).abandon("a", "was left")
    env.end_episode("b", [2])
    assert [len(each) for each in runner.sample(num_timesteps=1)] == [1]


def test_the_episodes_of_two_runners_have_different_ids(runner_on):
    runners = [runner_on(SimpleServing(CountingEnv()), recipe("ppo", seed=0)) for _ in range(2)]
    assert len({runner.sample(num_timesteps=1)[0].id_ for runner in runners}) == 2
