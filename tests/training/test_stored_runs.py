"""A stored run keeps its settings and its best, and a damaged one is refused by name."""

import gc
import json
import shutil
import signal
import warnings

import pandas as pd
import pytest
import torch

from external_env import ConfigurationError, Policy
from external_env.rllib.checkpoints import checkpoint
from external_env.training import train
from external_env.training.folder import RunFolder
from tests.training.test_experiments import TANK, tags_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_ray")]


@pytest.fixture(scope="module")
def original(private_ray, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    small = {"model": {"fcnet_hiddens": [8]}, "train_batch_size": 200, "lr": 0.01}
    train(serving=TANK, out=out, max_steps=1400, keep=10, checkpoint_every=0, **small)
    return out


@pytest.fixture
def stored(original, tmp_path):
    return RunFolder(shutil.copytree(original, tmp_path / "run"))


def test_a_resumed_run_keeps_as_many_checkpoints_as_it_did(stored):
    before = stored.earlier()
    train(resume=stored.path, max_steps=1600)
    assert (len(before), stored.earlier()[:6], len(stored.earlier())) == (6, before, 7)


def test_starts_that_take_no_step_leave_the_earlier_checkpoints(stored):
    before = stored.earlier()
    for _ in range(2):
        train(resume=stored.path, max_steps=1400, keep=3)
    assert stored.earlier() == before


def test_the_best_outlasts_a_rollback(stored):
    best = train(resume=stored.path, max_steps=3000, eval_every=10**6)["best_return"]
    after = train(resume=stored.earlier()[0], max_steps=1400, eval_every=10**6)
    assert RunFolder(stored.path).read().evaluations[-1][1] < best == after["best_return"]
    assert RunFolder.containing(stored.best).read().steps == 3000


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("part", ["env_runner", "learner_group", "learner_group/learner/state.pkl"])
def test_a_checkpoint_that_is_not_whole_is_refused_by_name(stored, part, has_digests):
    if not has_digests:  # As before format 3.
        file = stored.checkpoint / "external_env_run.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"sha256": None}))
    path, whole = stored.checkpoint / part, stored.earlier()[-1].name
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(path.read_bytes()[:100])
    metrics = stored.metrics.read_bytes()
    for use in Policy.load, lambda run: train(resume=run, max_steps=2000):
        with pytest.raises(
            ConfigurationError, match=rf"{part}.* is (missing|damaged).*{whole} is whole"
        ):
            use(stored.path)
    assert stored.metrics.read_bytes() == metrics


def test_an_exported_file_with_a_hole_is_refused(original, tmp_path):
    Policy.load(original).export(file := tmp_path / "policy.onnx")
    data = file.read_bytes()
    for start in range(0, len(data) - 16, len(data) // 20):
        if any(data[start : start + 16]):
            file.write_bytes(data[:start] + bytes(16) + data[start + 16 :])
            with pytest.raises(ConfigurationError, match=r"policy\.onnx.* damaged"):
                Policy.load(file)


def test_the_callers_process_is_as_it_was(stored):
    def state():
        handlers = [signal.getsignal(each) for each in signal.valid_signals()]
        return gc.get_freeze_count(), list(warnings.filters), torch.get_num_threads(), handlers

    before = state()
    with pytest.raises(ConfigurationError, match="has --algo ppo"):
        train(resume=stored.path, algo="dqn")
    train(resume=stored.path, max_steps=1600)
    after = state()
    assert (after[0] <= before[0], after[1:]) == (True, before[1:])


def test_remote_runners_of_a_running_ray_record(tmp_path):
    result = train(
        serving=TANK, runners=1, record=tmp_path / "steps", max_steps=1, out=tmp_path / "run"
    )
    assert len(pd.read_parquet(tmp_path / "steps")) >= result["steps"] > 0


@pytest.mark.extended("old")
def test_any_agent_id_and_many_numbers_in_an_info_are_trained_and_shown(api_stack, tmp_path):
    train(serving="tests.training.plants:Building", stack=api_stack, max_steps=1, out=tmp_path)
    assert Policy.load(tmp_path).act({"hall/pump": [1], "boiler": [1]}).keys() == {
        "hall/pump",
        "boiler",
    }
    assert sum("sensor" in tag for tag in tags_in(tmp_path / "tensorboard")) == 121


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_checkpoint_that_a_save_replaces_meanwhile_is_read_again(stored, monkeypatch, is_whole):
    saves, require_whole = [stored.earlier()[0]], checkpoint.require_whole

    def check_while_saving(folder):
        if not saves:
            return require_whole(folder)
        folder.rename(stored.path / "aside")
        try:
            return is_whole or require_whole(folder)
        finally:
            saves.pop().rename(folder)

    wanted = checkpoint.Checkpoint.read(saves[0]).files
    monkeypatch.setattr(checkpoint, "require_whole", check_while_saving)
    assert checkpoint.Checkpoint.read(stored.path).files == wanted
