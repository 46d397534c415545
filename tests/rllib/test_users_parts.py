"""What a user has changed in a network or a connector holds on every path."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models.torch.torch_distributions import TorchCategorical

import external_env as ee
from external_env.rllib import recipe
from external_env.testing._rig import sampled_steps
from mock_envs import CountingEnv
from serving_adapters import MultiServing, SimpleOffPolicyServing, SimpleServing
from tests.differential.paths import build_runner
from tests.helpers import Script, creator, play
from tests.networks import Watching


@pytest.fixture
def runner_of():
    runners = []

    def build(config, env):
        runners.append(build_runner(config, env))
        return runners[-1]

    yield build
    for runner in runners:
        runner.stop()


class NeverZero(TorchCategorical):
    @classmethod
    def from_logits(cls, logits, **kwargs):
        return cls(logits=torch.cat([logits[..., :1] - 1e9, logits[..., 1:]], -1))


class NeverZeroCatalog(PPOCatalog):
    def get_action_dist_cls(self, framework):
        return NeverZero


def test_a_catalogs_own_distribution_is_the_one_drawn_from(runner_of):
    config = recipe("ppo").rl_module(rl_module_spec=RLModuleSpec(catalog_class=NeverZeroCatalog))
    sample = runner_of(config, SimpleServing(CountingEnv())).sample(num_timesteps=300)
    assert {int(step.action) for step in sampled_steps(sample)} == {1, 2}


@pytest.mark.parametrize("callbacks", [None, Watching])
def test_nan_weights_fail_on_logged_steps_too(runner_of, callbacks):
    config = recipe("ppo").callbacks(callbacks) if callbacks else recipe("ppo")
    runner = runner_of(config, SimpleOffPolicyServing(CountingEnv(), 1))
    for weights in runner.module.parameters():
        weights.data.fill_(np.nan)
    with pytest.raises(ee.PolicyFailed):
        runner.sample(num_timesteps=3)


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
@pytest.mark.parametrize(("stack", "callbacks"), [("new", None), ("new", Watching), ("old", None)])
def test_a_category_that_does_not_exist_fails_its_own_episode_alone(runner_of, stack, callbacks):
    def loop(env):
        for last in [3, *[2] * 10]:
            episode = env.start_episode()
            env.get_action(episode, 0)
            env.log_returns(episode, last)
            env.end_episode(episode, last)

    config = recipe("pg", stack=stack).env_runners(rollout_fragment_length=5)
    config = config.callbacks(callbacks) if callbacks else config
    runner = runner_of(config, Script(loop, observation_space=gym.spaces.Discrete(3)))
    assert [step.reward for step in sampled_steps(runner.sample())] == [2] * 5


class CountsCalls(ConnectorV2):
    counts = ()

    def __call__(self, *, batch, shared_data, **kwargs):
        shared_data["calls"] = shared_data.get("calls", 0) + 1
        self.counts = (*self.counts, shared_data["calls"])
        return batch


def test_connectors_share_their_data_across_calls(runner_of):
    connector = CountsCalls()
    config = recipe("pg").env_runners(env_to_module_connector=lambda *_: connector)
    runner_of(config, Script(lambda env: play(env, [0] * 9))).sample(num_timesteps=4)
    assert connector.counts == (1, 2, 3, 4, 5)


def test_a_sample_of_episodes_holds_only_those_of_the_present_weights(runner_of):
    runner = runner_of(recipe("ppo"), MultiServing(lambda: CountingEnv([7]), 5, 5, seed=0))
    for action in 0, 2:
        state = runner.module.get_state()
        (bias,) = [name for name in state if name.startswith("pi.") and name.endswith("bias")]
        state[bias] = np.float32(100 * (np.arange(3) == action))
        runner.set_state({"rl_module": state})
        episodes = runner.sample(num_episodes=7)
        assert {int(step.action) for step in sampled_steps(episodes)} == {action}
        assert [len(episode) for episode in episodes] == [7] * 7


def test_the_old_stacks_batch_of_one_agent_is_read_by_column_or_by_policy(runner_of):
    config = recipe("pg", stack="old").env_runners(rollout_fragment_length=5)
    batch = runner_of(config, SimpleServing(CountingEnv([5]))).sample()
    assert (
        batch["rewards"].tolist() == batch["default_policy"]["rewards"].tolist() == [1, 2, 3, 4, 5]
    )


@pytest.mark.slow
def test_the_old_stack_never_acts_with_a_model_that_is_being_trained(build_algo):
    config = recipe("ppo", stack="old").resources(num_gpus=2, _fake_gpus=True)
    config.training(train_batch_size=200, minibatch_size=50, num_epochs=3)
    algo = build_algo(
        config.environment(creator(lambda: SimpleServing(CountingEnv(), max_policy_lag=1)))
    )
    policy, sizes = algo.get_policy(), set()
    for model in policy.model, *policy.model_gpu_towers:
        model._hidden_layers.register_forward_hook(lambda *both: sizes.add(len(both[-1])))
    for _ in range(2):
        algo.train()
    assert sizes == {25}


@pytest.mark.parametrize("algo", ["impala", "appo"])
def test_the_old_stacks_learner_thread_waits_for_years(algo):
    assert recipe(algo, stack="old").learner_queue_timeout > 10 * 365 * 86400
