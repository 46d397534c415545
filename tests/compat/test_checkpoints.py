"""Checkpoints that earlier releases wrote still open, and their policies act as they did."""

import ast
import importlib.util
import json
import pickletools
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from external_env.offline import estimate_value
from tests.compat.envs import first_outputs

SAMPLES = Path(__file__).parents[1] / "samples"
# Checkpoints name these, under "external_env.", so none of them may move.
PICKLED = {
    "_loading": ["NamedServing"],
    "offline._runner": ["EstimateRunner", "Unread"],
    "rllib.dqn": ["DQN", "DQNConfig"],
    "rllib.env_runner": ["ExternalEnvRunner"],
    "rllib.masking": ["MaskedRLModule"],
    "rllib.multi_agent_runner": ["ExternalMultiAgentEnvRunner", "_AnyAgent"],
    "rllib.pg.algorithm": ["PG", "PGConfig"],
    "rllib.pg.learner": ["PGCatalog", "PGTorchLearner", "PGTorchRLModule"],
    "rllib.pg.policy": ["PGTorchPolicy"],
    "rllib.pg.tf_policy": ["PGTF2Policy"],
    "rllib.recipes": ["flatten_unless_box", "shared_policy", "own_policy", "_flatten"],
    "rllib.rollout_worker": ["ExternalRolloutWorker"],
    "rllib.sac": ["SAC", "SACConfig"],
}


@pytest.fixture(scope="module")
def strings_in_pickles():
    found = set()
    for path in SAMPLES.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith(".pkl"):
                    found |= {str(arg) for _, arg, _ in pickletools.genops(archive.read(name))}
    return found


@pytest.mark.parametrize("module", PICKLED)
def test_every_pickled_name_has_a_sample_and_is_still_defined(strings_in_pickles, module):
    """It reads the source, since one of the modules imports TensorFlow, which is an extra."""
    assert {f"external_env.{module}", *PICKLED[module]} <= strings_in_pickles
    source = Path(importlib.util.find_spec(f"external_env.{module}").origin).read_text()
    assert set(PICKLED[module]) <= {getattr(node, "name", None) for node in ast.parse(source).body}


def unpack(name, folder, version=1):
    shutil.unpack_archive(SAMPLES / f"checkpoint-v{version}-{name}.zip", folder)
    return json.loads((folder / "outputs.json").read_text())


@pytest.mark.parametrize("name", ["any-agents", "own-policies", "masked", "sac-new", "pg-old"])
def test_a_restored_algorithm_acts_as_it_did_and_trains_on(private_ray, tmp_path, name):
    expected = unpack(name, tmp_path)
    algo = Algorithm.from_checkpoint(str(tmp_path))
    try:
        for now, before in zip(first_outputs(algo), expected, strict=True):
            np.testing.assert_allclose(now, before, atol=1e-5)
        assert algo.train()["training_iteration"] == 2
    finally:
        algo.stop()


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")  # It has four episodes.
def test_a_checkpoint_with_offline_evaluation_scores_as_it_did(tmp_path):
    expected = unpack("estimates", tmp_path)
    assert estimate_value(tmp_path / "recording.parquet", tmp_path).loss == pytest.approx(expected)
