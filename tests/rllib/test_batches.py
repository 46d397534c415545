"""How large batches are, and what the runners refuse."""

import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.external_env import ExternalEnv as RLlibExternalEnv
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.policy.sample_batch import convert_ma_batch_to_sample_batch

from external_env import ConfigurationError, ExternalEnv
from external_env.rllib import ExternalEnvRunner, ExternalRolloutWorker, recipe
from external_env.testing._rig import Rig, mock_config
from mock_envs import MockEnv, MockPolicy, MockRLModule
from serving_adapters import MultiServing, SimpleServing
from tests.helpers import NUMBER, passive_env, serving_threads


def test_a_fragment_is_exact_though_one_call_completes_more_steps_than_fit(make_rig):
    rig = make_rig(MultiServing(lambda: MockEnv(25), 7, 7), fragment_length=3)
    assert [len(rig.sample()) for _ in range(10)] == [3] * 10


def test_the_worker_is_built_as_rllibs_own_is():
    worker = ExternalRolloutWorker(
        env_creator=lambda _: SimpleServing(MockEnv(25)),
        default_policy_class=MockPolicy,
        config=AlgorithmConfig().env_runners(
            rollout_fragment_length=40, batch_mode="complete_episodes", num_env_runners=0
        ),
    )
    batch = worker.sample()
    assert isinstance(worker, RolloutWorker)
    assert worker.foreach_env(type) == [SimpleServing]
    worker.stop()
    assert batch.count == convert_ma_batch_to_sample_batch(batch)["rewards"].sum() == 50


def test_the_runner_takes_a_size_in_steps_or_episodes():
    with Rig(SimpleServing(MockEnv(25)), "new") as rig:
        sample = rig.runner.sample
        assert [len(e) for e in sample(num_episodes=2, force_reset=True)] == [25, 25]
        assert [len(e) for e in sample(num_timesteps=30.0, force_reset=True)] == [25, 5]
        assert [(e.t_started, len(e)) for e in sample(num_episodes=1)] == [(5, 20)]
        assert sample(num_episodes=0) == []


def test_a_horizon_is_refused(api_stack):
    runner = ExternalEnvRunner if api_stack == "new" else ExternalRolloutWorker
    with pytest.raises(ValueError, match=r"episode_horizon=20.*end_episode\(..., truncated=True\)"):
        runner(
            config=mock_config(api_stack, MockRLModule),
            env_creator=lambda _: SimpleServing(MockEnv(25)),
            default_policy_class=MockPolicy,
            episode_horizon=20,
        )


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda c: c.env_runners(num_envs_per_env_runner=2), "cannot copy.*raise num_env_runners"),
        (lambda c: c.multi_agent(policies={"a", "b"}), "has one agent"),
    ],
)
def test_settings_for_a_stepped_env_are_refused(make_rig, configure, message):
    with pytest.raises(ValueError, match=message):
        make_rig(SimpleServing(MockEnv(25)), configure=configure)


class ForgotSuperInit(ExternalEnv):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MockEnv(1), "Wrap a gymnasium env in serving_adapters.SimpleServing"),
        (lambda: RLlibExternalEnv(spaces.Discrete(2), NUMBER), "change the import"),
        (ForgotSuperInit, r"ForgotSuperInit.__init__ must call super\(\).__init__"),
    ],
)
def test_the_wrong_kind_of_env_is_explained(make_rig, make, message):
    with pytest.raises(ConfigurationError, match=message):
        make_rig(make())


def test_the_other_stacks_runner_is_explained(build_algo, api_stack):
    wrong, right = ExternalEnvRunner, ExternalRolloutWorker
    if api_stack == "new":
        wrong, right = right, wrong
    config = recipe("ppo", stack=api_stack).environment("CartPole-v1")
    with pytest.raises(ConfigurationError, match=f"Use {right.__name__}"):
        build_algo(config.env_runners(env_runner_cls=wrong))


def test_a_config_without_an_env_or_a_module_is_explained():
    with pytest.raises(ConfigurationError, match="names no env"):
        ExternalEnvRunner(config=PPOConfig())
    with pytest.raises(ConfigurationError, match="no RLModule"):
        ExternalEnvRunner(config=AlgorithmConfig().environment(lambda _: passive_env()))


def test_the_loop_starts_with_the_first_sample_and_for_one_runner_only(make_rig):
    env = SimpleServing(MockEnv(25))
    first, second = make_rig(env), make_rig(env)
    assert serving_threads() == []
    first.sample()
    first.sample()
    with pytest.raises(ConfigurationError, match="already sampled by another runner"):
        second.sample()
    assert len(serving_threads()) == 1
