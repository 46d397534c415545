"""From settings to a run, and from that run to the next."""

import errno
import json
import os
import shutil
import signal
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from tensorboardX.proto.event_pb2 import Event

from external_env import ConfigurationError, ExternalEnv, Policy
from external_env._spaces.spaces import Spaces
from external_env.offline import evaluate
from external_env.policy.loading import load_policy
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.training import train
from external_env.training._events import Events
from external_env.training.config import config_for
from external_env.training.folder import RunFolder
from external_env.training.settings import Settings, gather
from tests.helpers import NUMBER
from tests.training import plants

TANK = "tests.training.plants:Tank"
CLEAN = (
    "algo: ppo\nlr: 0.0003\nmax_steps: 20000\nnormalize: true\nmodel:\n  fcnet_hiddens: [8, 8]\n"
)


def read(tmp_path, data, *assignments):
    (tmp_path / "experiment.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    given = gather(tmp_path / "experiment.yaml", assignments, {})
    config = config_for(Settings(**given), Spaces.single(plants.Discrete(2), NUMBER))
    return config.lr, config.model_config["fcnet_hiddens"], given["normalize"], given["max_steps"]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("0.0003", "3e-4").replace("20000", "2e4"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# A title\n\n" + CLEAN.replace("ppo", "PPO").replace("max_steps: 20", "Max-Steps: 20_"),
        CLEAN.replace("true", "yes").replace("lr:", "training:\n  lr:"),
    ],
)
def test_a_file_means_what_it_appears_to_mean(tmp_path, data):
    assert read(tmp_path, data) == (0.0003, [8, 8], True, 20_000)


def test_set_outranks_the_file(tmp_path):
    assert read(tmp_path, CLEAN, "lr=1e-2", "model.fcnet_hiddens=[4]")[:2] == (0.01, [4])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gama: 0.9", "no setting 'gama'. Did you mean 'gamma'"),
        ("max_step: 5", "Did you mean 'max_steps'"),
        ("fcnet_hiddens: [4]", "Did you mean 'model.fcnet_hiddens'"),
        ("  fcnet_activaton: relu", "Did you mean 'fcnet_activation'"),
        ("gamma: 0,9", "must be a number"),
        ("gamma: 99", "must be from 0 to 1"),
        ("clip_param: -1", "must be from 0"),
        ("lr: 0.1", "duplicate key"),
        ("env_runner_cls: x", "follows from serving"),
        ("seed: many", "Expected `int"),
        ("\tgamma: 1", "as YAML"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, line, message):
    with pytest.raises(ConfigurationError, match=message):
        read(tmp_path, CLEAN + line)


def tags_in(folder):
    data, tags = b"".join(file.read_bytes() for file in folder.iterdir()), set()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        tags |= {each.tag for each in Event.FromString(data[12 : 12 + size]).summary.value}
        data = data[16 + size :]
    return tags


def outputs_of(path):
    return load_policy(path).outputs([np.float32([[57], [60], [63]])])


@pytest.fixture(scope="module")
def first_run(private_ray, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    settings = {"algo": "ppo", "normalize": True, "max_steps": 4000, "eval_every": 2000}
    return out, train(serving=TANK, out=out, model={"fcnet_hiddens": [16]}, lr=0.01, **settings)


@pytest.mark.slow
def test_a_run_is_watched_and_keeps_its_best_checkpoint(first_run):
    out, result = first_run
    wanted = {"episodes/mean_return", "evaluation/mean_return", "info/level", "learner/entropy"}
    assert wanted | {"learner/policy_loss", "speed/steps_per_second"} <= tags_in(
        out / "tensorboard"
    )
    evaluations = RunFolder(out).read().evaluations
    assert [steps for steps, _ in evaluations] == [2000, 4000]
    seeds = range(2**30, 2**30 + 10)
    assert evaluate(out / "best", plants.Tank, seeds).mean_return.mean == result["best_return"]
    assert result["best_return"] == max(mean for _, mean in evaluations)


@pytest.mark.slow
@pytest.mark.extended
def test_a_scaled_policy_learns_in_plant_units_and_is_compared_on_paired_seeds(first_run):
    learned, rule, chance = (
        evaluate(each, plants.Tank, range(20))
        for each in (first_run[0], "tests.training.plants:thermostat", "random")
    )
    assert min(learned.minus(chance).low, rule.minus(chance).low) > 3
    assert {episode.length for episode in learned.episodes} == {10}
    assert evaluate(first_run[0], plants.Tank, range(20), workers=2) == learned


@pytest.mark.slow
def test_a_run_is_repeated_from_its_own_file(first_run, tmp_path):
    train(first_run[0] / "experiment.yaml", out=tmp_path, eval_every=10**6, eval_episodes=1)
    np.testing.assert_array_equal(outputs_of(tmp_path), outputs_of(first_run[0]))
    assert json.loads((tmp_path / "spaces.json").read_text())["action_space"]["n"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "stack"), [("ppo", "new"), ("pg", "old"), ("dqn", "new")])
def test_a_warm_start_acts_as_its_source_did(first_run, tmp_path, algo, stack):
    def start(**more):
        train(serving=TANK, algo=algo, stack=stack, init_from=first_run[0], max_steps=1, **more)

    if algo == "dqn":
        with pytest.raises(ConfigurationError, match="but this run's has the layers"):
            start(out=tmp_path, model={"fcnet_hiddens": [5]})
    else:
        start(out=tmp_path, lr=0.0, train_batch_size=250, env_config={"target": 60.01})
        np.testing.assert_allclose(outputs_of(tmp_path), outputs_of(first_run[0]), 0.15, 0.15)


@pytest.mark.slow
def test_a_resumed_run_meets_new_scenarios_and_needs_no_sigusr1(private_ray, tmp_path, monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR1")
    firsts = []
    for steps in 1000, 2000:
        plants.FIRST_LEVELS.clear()
        assert train(serving=TANK, out=tmp_path, max_steps=steps)["steps"] == steps
        firsts.append(set(plants.FIRST_LEVELS))
    assert not firsts[0] & firsts[1]


@pytest.mark.slow
@pytest.mark.extended("old")
def test_agents_get_the_policies_that_the_settings_name(private_ray, api_stack, tmp_path):
    policies = {
        "left": {"agents": "red", "model": {"fcnet_hiddens": [3]}, "lr": 0.01},
        "right": ["blue-*"],
    }
    options = {"serving": "tests.training.plants:Pair", "stack": api_stack, "max_steps": 1}
    train(policies=policies, out=tmp_path / "run", **options)
    weights = Checkpoint.read(tmp_path / "run").weights()
    assert (3, 1) in map(np.shape, weights["left"].values())
    assert (64, 1) in map(np.shape, weights["right"].values())
    with pytest.raises(ConfigurationError, match="'blue-1' has no policy"):
        train(policies={"left": ["red"]}, out=tmp_path / "other", **options)


def test_run_format_2_opens(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "samples/run-v2-ppo-new.zip", tmp_path)
    run = RunFolder(tmp_path).read()
    assert (run.settings.normalize, len(run.evaluations)) == (True, 2)
    assert gather(tmp_path / "experiment.yaml", (), {})["rllib"]["model"]["fcnet_hiddens"] == [4]
    assert Policy.load(tmp_path).act([0, 0, 0.2, 0.2]) == 1


def test_run_format_3_opens(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "samples/run-v3-ppo-new.zip", tmp_path)
    settings, policy = RunFolder(tmp_path).read().settings, Policy.load(tmp_path)
    assert (settings.algo, settings.normalize, settings.scale_rewards) == ("ppo", True, True)
    assert [policy.act([0, 0, lean, lean]) for lean in (-0.2, 0.2)] == [0, 1]


@pytest.mark.slow
def test_a_stored_run_resumes_as_it_was_and_starts_a_run_that_acts_alike(private_ray, tmp_path):
    stored, tuned = tmp_path / "stored", tmp_path / "tuned"
    shutil.unpack_archive(Path(__file__).parents[1] / "samples/run-v2-ppo-new.zip", stored)
    train(init_from=stored, lr=1e-12, max_steps=1, out=tuned, train_batch_size=2)
    seen = np.random.default_rng(0).normal(0, 0.1, (50, 4))
    before, after = (list(map(Policy.load(run).act, seen)) for run in (stored, tuned))
    assert before == after
    assert set(after) == {0, 1}
    train(resume=stored, max_steps=RunFolder(stored).read().history[-1].steps + 1)
    assert RunFolder(stored).read().settings.scale_rewards is False
    assert Checkpoint.read(stored).config().vf_loss_coeff == 0.01


@pytest.mark.slow
def test_a_stored_duelling_dqn_starts_a_run_that_acts_alike(private_ray, tmp_path):
    stored, tuned = tmp_path / "stored", tmp_path / "tuned"
    shutil.unpack_archive(Path(__file__).parents[1] / "samples/run-v1-dqn-old.zip", stored)
    train(algo="dqn", stack="old", init_from=stored, max_steps=1, out=tuned)
    np.testing.assert_equal(*(Checkpoint.read(run).weights() for run in (stored, tuned)))


@pytest.mark.slow
def test_a_failed_run_is_saved_and_then_raises(private_ray, tmp_path):
    with pytest.raises(ConfigurationError, match=r"came from log_action.*Use dqn"):
        train(serving="off-policy", max_steps=1000, out=tmp_path)
    assert RunFolder(tmp_path).read().history[-1].steps == 1000


@pytest.mark.slow
def test_a_clone_ignores_a_reading_that_never_varied_in_its_log(private_ray, tmp_path):
    with closing(
        ExternalEnv(Box(0, 100, (1,)), Box(0, 50, (2,)), record_to=tmp_path / "log")
    ) as env:
        episode = env.start_episode()
        for inside in np.random.default_rng(0).uniform(17, 21, 500):
            env.log_action(episode, [inside, 21.0], [25 * (21 - inside)])
    train(algo="bc", recording=tmp_path / "log", max_steps=8000, out=tmp_path / "run")
    Policy.load(tmp_path / "run").export(tmp_path / "clone.onnx")
    for clone in map(Policy.load, (tmp_path / "run", tmp_path / "clone.onnx")):
        actions = [clone.act([inside, 21.001])[0] for inside in (17.5, 18.5, 19.5, 20.5)]
        assert actions == pytest.approx([87.5, 62.5, 37.5, 12.5], abs=4)


def test_events_go_on_after_a_full_disk(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    events = Events(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for steps in range(100):  # That is more than a writer's queue holds.
            events.add(steps, {"before": 1})
    events.add(100, {"after": 1})
    events.close()
    assert "after" in tags_in(tmp_path)
