"""Recordings hold what happened, open everywhere, and outlast crashes and full disks."""

import errno
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
import tree
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.bc import BCConfig

import external_env as ee
from external_env._recording.reader import RecordingFiles
from external_env.env import state_of
from external_env.offline import estimate_value, record_only
from external_env.rllib import recipe
from external_env.testing import Rig, strategies
from mock_envs import CountingAgentsEnv, CountingEnv, Life
from serving_adapters import MultiAgentServing, MultiServing, ReplayServing
from tests.helpers import Script, all_steps, as_executed, creator, passive_env, play, wait_until
from tests.offline.flips import STATE, prefers_one, record_coin_flips

SAMPLES = Path(__file__).parents[1] / "samples"


def test_pandas_reads_who_chose_what_with_which_weights(make_rig, tmp_path):
    def script(env):
        env.get_action(env.start_episode(("line", 3)), [0])
        env.log_action(("line", 3), [1], 3, action_logp=-1)
        env.log_returns(("line", 3), 2, {"late": np.arange(2), "odd": {1}}, step=0)
        env.log_action(("line", 3), [2], 2)
        env.end_episode(("line", 3), [3], truncated=True)
        env.log_action(env.start_episode("held out", False), [9], 0)
        env.end_episode("held out", [9])

    all_steps(make_rig(Script(script, record_to=tmp_path, reward_window=1), policy="scripted"))
    table = pd.read_parquet(tmp_path).replace({np.nan: None}).to_dict("list")
    assert [each.partition(":")[2] for each in table["eps_id"]] == ["('line', 3)"] * 3 + [
        "held out"
    ]
    assert table["action_logged"] == [False, True, True, True]
    assert table["weights_version"] == [0, None, None, None]
    assert table["action_logp"] == [pytest.approx(np.log(0.99), abs=1e-6), -1, None, None]
    assert (table["rewards"], table["actions"]) == ([2, 0, 0, 0], [1, 3, 2, 0])
    assert table["infos"][0] == '{"late": [0, 1], "odd": "{1}"}'
    assert (table["truncateds"], table["training_enabled"]) == ([0, 0, 1, 0], [1, 1, 1, 0])


def assert_replay_gives_the_same_steps(make):
    def essence(step):
        space = state_of(rig.env).spaces.pairs[step.agent].action
        is_nested = isinstance(step.observation, dict)
        place = step.observation["position"] if is_nested else step.observation
        rest = step.observation, as_executed(space, step.action), step.reward, step.next_observation
        leaves = tree.flatten([place, step.t, step.terminated, rest])
        return np.hstack([np.ravel(leaf) for leaf in leaves]).tolist(), step.agent

    with tempfile.TemporaryDirectory() as folder:
        with Rig(make(record_to=folder), fragment_length=15) as rig:
            recorded = rig.sample()
            rig.env.close()
            recorded += all_steps(rig)
        with Rig(ReplayServing(folder)) as rig:
            replayed = all_steps(rig)
    assert all(step.logged for step in replayed)
    expected = [
        (pytest.approx(row, abs=1e-5), agent) for row, agent in sorted(map(essence, recorded))
    ]
    assert sorted(map(essence, replayed)) == expected


@given(strategies.spaces(), st.none() | strategies.spaces())
def test_any_spaces_are_replayed_as_recorded(action_space, payload_space):
    def simulator():
        settings = {"action_space": action_space, "payload_space": payload_space, "ledger": ledger}
        return CountingEnv((1, 4), truncate=(False, True, True), **settings)

    ledger = CountingEnv().ledger
    assert_replay_gives_the_same_steps(functools.partial(MultiServing, simulator, seed=0))


@pytest.mark.parametrize("turn_based", [True, False])
@pytest.mark.parametrize("num_actions", [2, 3], ids=["own spaces", "shared"])
def test_many_agents_are_replayed_as_recorded(turn_based, num_actions):
    lives = {"a": Life(), "b": Life(1, 4, num_actions=num_actions), "c": Life(2, 5, truncated=True)}
    env = CountingAgentsEnv(lives, turn_based=turn_based)
    assert_replay_gives_the_same_steps(functools.partial(MultiAgentServing, env))


def test_a_full_disk_refuses_calls_and_loses_nothing(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def is_refused():
        try:
            env.log_returns("e", 0)
        except ee.RecordingFailed as error:
            return "No space left on device" in str(error)

    env = passive_env(record_to=tmp_path, record_every_s=0.01)
    with monkeypatch.context() as patch:
        env.log_action(env.start_episode("e"), [0], 0)
        patch.setattr(os, "fsync", no_room)
        env.log_action("e", [1], 0)
        wait_until(is_refused)
        with pytest.raises(ee.RecordingFailed):
            env.log_action("e", [9], 0)
    env.end_episode("e", [2])
    env.close()
    assert [each[0] for each in pd.read_parquet(tmp_path)["obs"]] == [0, 1]
    assert {file.suffix for file in tmp_path.iterdir()} == {".parquet"}


def test_a_recording_that_is_cut_by_kill_9_opens(tmp_path):
    program = """
import sys, time, gymnasium as gym, external_env
bit = gym.spaces.Discrete(2)
env = external_env.ExternalEnv(bit, bit, record_to=sys.argv[1], record_every_s=0.001)
while True:
    episode = env.start_episode()
    for t in range(2):
        env.log_action(episode, t, 0)
        time.sleep(0.001)
    env.end_episode(episode, 0)
"""
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as writer:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.parquet"))) > 20)
        finally:
            writer.kill()
    steps = pd.read_parquet(tmp_path)
    assert set(steps.groupby("eps_id")["t"].agg(tuple)) <= {(0,), (0, 1)}
    with Rig(ReplayServing(tmp_path)) as rig:
        assert len(all_steps(rig)) == len(steps) > 0


def test_a_folder_takes_more_of_the_same_and_nothing_else(tmp_path):
    for _ in range(2):
        record_coin_flips(tmp_path, 2)
    assert pd.read_parquet(tmp_path)["eps_id"].nunique() == 4
    with pytest.raises(ee.ConfigurationError, match="other spaces"):
        passive_env(record_to=tmp_path)
    with pytest.raises(ee.ConfigurationError, match="no recording"):
        ReplayServing(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "not part of a recording"), ({"external_env": '{"format_version": 99}'}, "Upgrade")],
)
def test_other_parquet_files_are_refused(tmp_path, metadata, message):
    pyarrow.parquet.write_table(
        pyarrow.table({"x": [1]}, metadata=metadata), tmp_path / "x.parquet"
    )
    with pytest.raises(ee.ConfigurationError, match=message):
        ReplayServing(tmp_path)


def test_recordings_of_format_1_open_whole():
    with pytest.warns(ee.ExternalEnvWarning, match="too thin"):
        estimates = estimate_value(SAMPLES / "recording-v1.parquet", prefers_one(0.5))
    assert (estimates.steps, estimates["is"].value) == (8, pytest.approx(estimates.behavior_value))
    with Rig(ReplayServing(SAMPLES / "recording-v1-agents.parquet")) as rig:
        steps = all_steps(rig)
    assert [(s.agent, s.reward, s.terminated) for s in steps] == [("a", 1, True), (7, 2, True)]


@pytest.mark.slow
def test_dqn_learns_from_a_replay(build_algo, tmp_path, learning_seed):
    flips = record_coin_flips(tmp_path, 100, seed=learning_seed)
    env_class = creator(lambda: ReplayServing(flips, epochs=None))
    config = recipe("dqn", seed=learning_seed).environment(env_class)
    algo = build_algo(config.training(num_steps_sampled_before_learning_starts=100))
    for _ in range(3):
        algo.train()
    module = algo.get_module()
    values = module.compute_q_values({"obs": torch.tensor([[0.0], [1.0]])})["qf_preds"].detach()
    np.testing.assert_allclose(values * module.reward_scale.unit, [[0.99, 1.99], [0, 1]], atol=0.3)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_rllibs_bc_learns_from_a_recording_as_it_is(build_algo, tmp_path, learning_seed):
    def script(env):
        for n in range(200):
            env.log_action(episode := env.start_episode(), [n % 2], 1 - n % 2)
            env.end_episode(episode, [0])

    record_only(Script(script, spaces.Discrete(2), STATE, record_to=tmp_path))
    config = BCConfig().environment(observation_space=STATE, action_space=spaces.Discrete(2))
    config.offline_data(
        input_=[str(tmp_path)],
        dataset_num_iters_per_learner=30,
        map_batches_kwargs={"concurrency": 1},
    )
    config.debugging(seed=learning_seed).training(lr=0.01, train_batch_size_per_learner=50)
    algo = build_algo(config)
    algo.train()
    module = algo.learner_group._learner.module["default_policy"]
    logits = module.forward_inference({"obs": torch.tensor([[0.0], [1.0]])})["action_dist_inputs"]
    assert logits.softmax(1).fliplr().diagonal().min() > 0.9


def test_the_recording_is_whole_when_the_runner_hears_that_the_loop_has_ended(
    make_rig, tmp_path, monkeypatch
):
    def slowly(*arguments, write=pyarrow.parquet.write_table, **options):
        time.sleep(0.6)  # A slow disk.
        write(*arguments, **options)

    monkeypatch.setattr(pyarrow.parquet, "write_table", slowly)
    all_steps(make_rig(Script(lambda env: play(env, [1, 2]), record_to=tmp_path)))
    assert pd.read_parquet(tmp_path)["rewards"].tolist() == [1, 2]


def test_a_recording_of_format_3_opens_whole():
    rows = list(RecordingFiles.open(SAMPLES / "recording-v3.parquet").rows())
    assert [(r["rewards"], r["policy_id"] is None) for r in rows] == [(1, False), (2, True)]
