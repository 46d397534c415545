"""RLlib's metrics, callbacks, connectors, evaluation and checkpoints work unchanged."""

import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.observation_preprocessor import ObservationPreprocessor
from ray.tune import register_env

from external_env.rllib import ExternalEnvRunner, recipe
from external_env.testing._rig import Rig, sampled_steps
from mock_envs import CountingEnv, MockEnv
from serving_adapters import MultiServing, PartOffPolicyServing, SimpleServing
from tests.helpers import Script, all_steps, play, serving_threads, transitions


def config_for(algo, api_stack, make_env, batch_size=None):
    register_env("serving", lambda _: make_env())
    config = recipe(algo, stack=api_stack, seed=0).environment("serving")
    return config.training(train_batch_size=batch_size) if batch_size else config


def weights(algo):
    if algo.config.enable_env_runner_and_connector_v2:
        return tree.flatten(algo.env_runner.module.get_state())
    return [array.copy() for array in tree.flatten(algo.get_policy().get_weights())]


def test_reported_episodes_match_those_played(build_algo, api_stack):
    lengths = range(1, 21)

    def loop(env):
        for length in lengths:
            play(env, [length] * length)
            play(env, [-1] * 3, training_enabled=False)

    config = config_for("pg", api_stack, lambda: Script(loop), batch_size=sum(lengths))
    config.env_runners(batch_mode="truncate_episodes", rollout_fragment_length=7)
    result = build_algo(config).train()["env_runners"]
    assert result["num_episodes"] == 20
    assert result["episode_len_mean"] == 10.5
    assert result["episode_return_mean"] == np.mean(np.square(lengths))
    assert (result["episode_return_min"], result["episode_return_max"]) == (1, 400)
    # The last of the episodes with training off comes after the batch is full.
    if api_stack == "new":
        expected = {"num_episodes": 19, "episode_len_mean": 3, "episode_return_mean": -3}
        assert result["training_disabled"] == expected
    else:
        assert result["hist_stats"]["training_disabled_episode_return"] == [-3] * 19
        assert result["hist_stats"]["training_disabled_episode_len"] == [3] * 19


def test_callbacks_fire_in_order_with_the_episode_so_far(make_rig, api_stack):
    events = []

    class Callbacks(RLlibCallback):
        def on_environment_created(self, *, env, **kwargs):
            events.append(type(env))

        def on_sub_environment_created(self, *, sub_environment, **kwargs):
            events.append(type(sub_environment))

        def on_episode_created(self, **kwargs):
            events.append("created")

        def on_episode_start(self, **kwargs):
            events.append("start")

        def on_episode_step(self, *, episode, **kwargs):
            events.append(episode.t if api_stack == "new" else episode.length)

        def on_episode_end(self, *, episode, prev_episode_chunks=(), **kwargs):
            if api_stack == "new":
                total = sum(chunk.get_return() for chunk in [*prev_episode_chunks, episode])
            else:
                total = episode.total_reward
            events.append(f"end {total}")

        def on_sample_end(self, **kwargs):
            events.append("sample")

    env = Script(lambda env: play(env, [1, 2, 4]))
    all_steps(make_rig(env, fragment_length=2, configure=lambda c: c.callbacks(Callbacks)))
    assert events == [Script, "created", "start", 1, 2, "sample", 3, "end 7.0", "sample"]


def test_what_a_callback_notes_on_an_episode_survives_a_cut():
    seen = []

    def configure(config):
        config.callbacks(
            on_episode_start=lambda episode, **_: episode.custom_data.update(note="kept"),
            on_episode_end=lambda episode, **_: seen.append(episode.custom_data["note"]),
        )

    with Rig(Script(lambda env: play(env, [0] * 5)), fragment_length=2, configure=configure) as rig:
        rig.sample_all()
    assert seen == ["kept"]


def test_a_connector_rewrites_each_observation_exactly_once():
    class AddHundred(ObservationPreprocessor):
        def recompute_output_observation_space(self, input_observation_space, input_action_space):
            return input_observation_space

        def preprocess(self, observation, episode=None):
            return observation + 100

    def configure(config):
        config.env_runners(env_to_module_connector=lambda *_: AddHundred())

    with Rig(Script(lambda env: play(env, [0] * 5)), fragment_length=2, configure=configure) as rig:
        assert transitions(all_steps(rig)) == [(t, 0, t + 1) for t in range(100, 105)]


def test_the_mean_std_filter_sees_every_observation_once(make_rig, api_stack):
    def configure(config):
        if api_stack == "new":
            config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
        else:
            config.env_runners(observation_filter="MeanStdFilter")

    rig = make_rig(Script(lambda e: play(e, [0] * 8)), fragment_length=3, configure=configure)
    assert max(abs(step.next_observation.item()) for step in all_steps(rig)) < 2
    if api_stack == "new":
        stats = rig.runner._env_to_module.connectors[0]._filters[None].running_stats
    else:
        stats = rig.runner.filters["default_policy"].running_stats
    assert (stats.n, stats.mean.item()) == (9, 4)


@pytest.mark.slow
@pytest.mark.parametrize("algo_name", ["pg", "ppo"])
def test_real_networks_train_on_nested_spaces_with_logged_actions(build_algo, api_stack, algo_name):
    actions = spaces.Dict(
        flow=spaces.Box(0, 10, (2,)),
        modes=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3])]),
        switches=spaces.MultiBinary(2),
    )
    payload = spaces.Tuple(
        [spaces.Discrete(3), spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)]
    )

    def make_env():
        return PartOffPolicyServing(CountingEnv(action_space=actions, payload_space=payload), 0.5)

    config = config_for(algo_name, api_stack, make_env, batch_size=50)
    algo = build_algo(config.training(minibatch_size=25) if algo_name == "ppo" else config)
    before = weights(algo)
    algo.train()
    assert all(np.isfinite(array).all() for array in weights(algo))
    assert any((old != new).any() for old, new in zip(before, weights(algo), strict=True))
    serving = algo.env_runner.env.unwrapped if api_stack == "new" else algo.env_runner.env
    executed = [step.action for episode in serving.env.ledger.episodes for step in episode]
    assert all(actions.contains(action) for action in executed)


def test_a_real_policy_scores_the_logged_action_as_it_scores_its_own(build_algo, api_stack):
    def make_env():
        return PartOffPolicyServing(MockEnv(10), 0.5, seed=0)

    algo = build_algo(config_for("ppo", api_stack, make_env, batch_size=250))
    algo.train()
    steps = sampled_steps(algo.env_runner.sample())[1:]  # The first was chosen before the update.
    logps = {(step.logged, int(step.action)): step.action_logp for step in steps}
    assert logps[False, 0] != pytest.approx(logps[False, 1])
    assert [logps[True, 0], logps[True, 1]] == pytest.approx([logps[False, 0], logps[False, 1]])


def test_epsilon_greedy_is_given_no_behaviour_probability(build_algo, api_stack):
    algo = build_algo(config_for("dqn", api_stack, lambda: SimpleServing(MockEnv(10))))
    assert {step.behavior_logp for step in sampled_steps(algo.env_runner.sample())} == {None}


def test_pg_trains_a_recurrent_network_on_interleaved_episodes(build_algo, api_stack):
    config = config_for("pg", api_stack, lambda: MultiServing(lambda: CountingEnv([3, 7])), 40)
    network = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5}
    config.rl_module(model_config=network) if api_stack == "new" else config.training(model=network)
    algo = build_algo(config)
    before = weights(algo)
    algo.train()
    assert any((old != new).any() for old, new in zip(before, weights(algo), strict=True))


def test_evaluation_counts_episodes_with_training_off(build_algo, api_stack):
    def loop(env):
        while True:
            play(env, [2, 2], training_enabled=False)

    config = config_for("pg", api_stack, lambda: SimpleServing(MockEnv(5)), batch_size=20)
    register_env("held-out", lambda _: Script(loop, spaces.Discrete(2)))
    config.evaluation(
        evaluation_interval=1, evaluation_duration=3, evaluation_config={"env": "held-out"}
    )
    algo = build_algo(config)
    result = algo.train()["evaluation"]["env_runners"]
    assert (result["num_episodes"], result["episode_return_mean"]) == (3, 4)
    algo.stop()
    assert serving_threads() == []


@pytest.mark.slow
@pytest.mark.parametrize("algo_name", ["pg", "dqn"])
def test_a_checkpoint_restores_the_weights_and_trains_on(
    build_algo, api_stack, algo_name, tmp_path
):
    config = config_for(algo_name, api_stack, lambda: SimpleServing(gym.make("CartPole-v1")))
    config.reporting(min_sample_timesteps_per_iteration=0)
    if algo_name == "dqn":
        config.training(num_steps_sampled_before_learning_starts=0)
    algo = build_algo(config)
    algo.train()
    algo.save(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        np.testing.assert_equal(weights(restored), weights(algo))
        assert restored.train()["training_iteration"] == 2
    finally:
        restored.stop()


def test_a_runner_is_restored_from_its_own_checkpoint(private_ray, tmp_path):
    runner = ExternalEnvRunner(config=config_for("pg", "new", lambda: SimpleServing(MockEnv(5))))
    runner.save_to_path(tmp_path)
    restored = ExternalEnvRunner.from_checkpoint(tmp_path)
    assert [len(episode) for episode in restored.sample(num_episodes=1)] == [5]
    restored.stop()
