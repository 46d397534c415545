"""Runners in other processes."""

import time

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.tune import register_env

from external_env import ConfigurationError, ExternalEnv
from external_env.rllib import ExternalEnvRunner, recipe
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.testing._rig import sampled_steps
from mock_envs import MockEnv, SlowEnv
from serving_adapters import SimpleServing

pytestmark = pytest.mark.slow


def watch_learner(algo):
    """Collects the steps that the algorithm hands to its learner."""
    steps = []
    if algo.config.enable_env_runner_and_connector_v2:
        owner, method = algo.learner_group, "update"
    else:
        owner, method = algo.env_runner, "learn_on_batch"
    learn = getattr(owner, method)

    def watched(*batch, **kwargs):
        steps.extend(sampled_steps(kwargs.get("episodes") or batch[0]))
        return learn(*batch, **kwargs)

    setattr(owner, method, watched)
    return steps


@pytest.mark.extended("old")
def test_every_logged_step_reaches_a_slow_learner_from_two_runners(build_algo, api_stack, tmp_path):
    class Logger(ExternalEnv):
        def __init__(self, context):
            space = gym.spaces.Box(0, 1, (1,))
            super().__init__(gym.spaces.Discrete(2), space, max_backlog=8, action_timeout_s=0.01)
            self.first = 1000 * context.worker_index
            (tmp_path / f"built-{context.worker_index}").touch(exist_ok=False)

        def run(self):
            for n in range(self.first, self.first + 1000):
                self.log_action(self.start_episode(n), [0], n % 2)
                self.log_returns(n, n)
                self.end_episode(n, [1])

    config = recipe("pg", stack=api_stack).environment(Logger).training(train_batch_size=40)
    algo = build_algo(config.env_runners(num_env_runners=2))
    learned = watch_learner(algo)
    for _ in range(3):
        algo.train()
        time.sleep(
            0.1
        )  # The slow learner: both backlogs are full for far longer than the time-out.
    assert sorted(step.reward for step in learned) == [*range(1000, 1060), *range(2000, 2060)]
    assert {path.name for path in tmp_path.iterdir()} >= {"built-1", "built-2"}


@pytest.mark.extended("old")
def test_training_waits_for_a_fragment_that_outlasts_the_sample_timeout(build_algo, api_stack):
    register_env("slow", lambda _: SimpleServing(SlowEnv(1000, seconds=0.25)))
    config = recipe("pg", stack=api_stack).environment("slow").training(train_batch_size=20)
    config.env_runners(num_env_runners=1, batch_mode="truncate_episodes", sample_timeout_s=4)
    algo = build_algo(config)
    learned = watch_learner(algo)
    algo.train()
    assert [step.t for step in learned] == list(range(20))


@pytest.mark.extended("old")
def test_only_runners_that_sample_start_a_loop_and_they_get_new_weights(
    build_algo, api_stack, tmp_path
):
    class Marked(SimpleServing):
        def __init__(self, context):
            super().__init__(MockEnv(5))
            self.mark = tmp_path / f"{context['role']}-{context.worker_index}"

        def run(self):
            self.mark.touch(exist_ok=False)
            super().run()

    config = recipe("ppo", stack=api_stack).environment(Marked, env_config={"role": "train"})
    config.env_runners(num_env_runners=1).training(train_batch_size=250)
    config.evaluation(
        evaluation_interval=1,
        evaluation_num_env_runners=1,
        evaluation_duration=3,
        evaluation_config={"env_config": {"role": "evaluate"}},
    )
    algo = build_algo(config)

    def logps():
        (batch,) = algo.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(), local_env_runner=False
        )
        return {int(step.action): step.action_logp for step in sampled_steps(batch)}

    before = logps()
    result = algo.train()["evaluation"]["env_runners"]
    assert logps() != pytest.approx(before)
    assert (result["num_episodes"], result["episode_return_mean"]) == (3, 5)
    assert {path.name for path in tmp_path.iterdir()} == {"train-1", "evaluate-1"}


def held(algo):
    (state,) = algo.env_runner_group.foreach_env_runner(
        lambda runner: runner.get_state(components=["rl_module"]), local_env_runner=False
    )
    return state


def train_until_it_changes(algo, weights):
    for _ in range(300):
        algo.train()
        if any(np.any(own != weights[name]) for name, own in held(algo)["rl_module"].items()):
            return
    pytest.fail("The runner got no new weights.")


@pytest.mark.extended
def test_a_runner_that_asks_for_the_latest_weights_keeps_the_restored_ones(build_algo, tmp_path):
    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    algo = build_algo(recipe("appo").environment("mock").env_runners(num_env_runners=1))
    train_until_it_changes(algo, held(algo)["rl_module"])
    algo.save(tmp_path)
    for _ in range(3):
        train_until_it_changes(algo, held(algo)["rl_module"])
    algo.restore(str(tmp_path))
    restored = held(algo)
    algo.env_runner_group.foreach_env_runner(lambda r: len(r.sample()), local_env_runner=False)
    np.testing.assert_equal(held(algo)["rl_module"], restored["rl_module"])
    train_until_it_changes(algo, restored["rl_module"])


@pytest.mark.extended("ppo-same", "dqn-new", "appo-new")
@pytest.mark.parametrize(
    ("algo_name", "target"), [("ppo", "same"), ("ppo", "new"), ("dqn", "new"), ("appo", "new")]
)
def test_a_restore_reaches_a_runner_that_is_busy_or_has_later_weights(
    build_algo, algo_name, target, tmp_path
):
    class Slow(ExternalEnvRunner):
        def set_state(self, state):
            time.sleep(0.3 * self.worker_index)  # RLlib drops a sync while another is under way.
            super().set_state(state)

    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    config = recipe(algo_name).environment("mock")
    config.env_runners(num_env_runners=1, env_runner_cls=Slow)
    if algo_name == "dqn":
        config.training(num_steps_sampled_before_learning_starts=0)
        config.reporting(min_sample_timesteps_per_iteration=1)
    algo = build_algo(config)
    train_until_it_changes(algo, held(algo)["rl_module"])
    algo.save(tmp_path)
    steps = algo.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"))
    saved = Checkpoint.read(tmp_path).weights()["default_policy"]
    if target == "same":
        train_until_it_changes(algo, saved)
    else:
        algo.stop()
        algo = build_algo(config)

    algo.restore(str(tmp_path))
    state = held(algo)
    np.testing.assert_equal(state["rl_module"], {name: saved[name] for name in state["rl_module"]})
    assert state["num_env_steps_sampled_lifetime"] == steps  # Exploration runs on it.
    train_until_it_changes(algo, saved)


@pytest.mark.extended("old")
def test_a_runner_that_cannot_be_built_is_reported_with_its_error(build_algo, api_stack):
    def create(context):
        raise RuntimeError(f"runner {context.worker_index} has no licence")

    register_env("unlicensed", create)
    config = recipe(stack=api_stack).environment("unlicensed").env_runners(num_env_runners=1)
    with pytest.raises(ConfigurationError, match="RuntimeError: runner 1 has no licence"):
        build_algo(config)


@pytest.mark.extended("old")
def test_tune_runs_a_trial(private_ray, api_stack, tmp_path):
    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    config = recipe("pg", stack=api_stack).environment("mock")
    run = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path), verbose=0)
    (trial,) = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert trial.error is None
    assert trial.metrics["training_iteration"] == 2
    assert trial.metrics["env_runners"]["episode_return_mean"] == 25
