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

from external_env._spaces.layout import join
from external_env._spaces.validation import Validator
from external_env.offline import estimate_value
from external_env.policy.loading import load_policy
from tests.compat.envs import Masked, first_outputs, level

SAMPLES = Path(__file__).parents[1] / "samples"
# Checkpoints name these, under "external_env.", so none of them may move.
PICKLED = {
    "_loading": ["NamedServing"],
    "offline._runner": ["EstimateRunner", "Unread"],
    "rllib.dqn": ["DQN", "DQNConfig"],
    "rllib.env_runner": ["ExternalEnvRunner"],
    "rllib._old_stack.masking": ["MaskedModel"],
    "rllib.masking": ["MaskedRLModule", "MaskedAPPORLModule", "MaskedDQNRLModule"],
    "rllib.offline_algorithms": ["BC", "MARWIL", "CQL", "CQLConfig", "CQLRLModule"],
    "rllib.multi_agent_runner": ["ExternalMultiAgentEnvRunner", "_AnyAgent"],
    "rllib.pg.algorithm": ["PG", "PGConfig"],
    "rllib.pg.learner": ["PGCatalog", "PGTorchLearner", "PGTorchRLModule"],
    "rllib.pg.policy": ["PGTorchPolicy"],
    "rllib.pg.tf_policy": ["PGTF2Policy"],
    "rllib.recipes": [
        "flatten_unless_box",
        "shared_policy",
        "own_policy",
        "policy_by_pattern",
        "_flatten",
        "_flatten_and_normalize",
    ],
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


@pytest.mark.slow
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
    estimates = estimate_value(tmp_path / "recording.parquet", tmp_path, explore=True)
    assert estimates.loss == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["patterns", "masked-old", "masked-appo", "masked-dqn", "bc", "marwil", "cql"]
)
def test_a_checkpoint_of_format_2_acts_as_it_did(tmp_path, name):
    expected, policy = unpack(name, tmp_path, 2), load_policy(tmp_path)
    observe = {"masked": Masked.observe, "patterns": lambda t: (t % 2, level(t))}
    seen = list(map(observe.get(name.partition("-")[0], level), range(4)))
    for (agent, layouts), before in zip(policy.spaces.layouts.items(), expected, strict=True):
        rows = join([Validator(layouts.observation).check(each, []) for each in seen])
        now, is_allowed = policy.outputs(rows, agent), np.greater(before, -1000)
        np.testing.assert_allclose(now[is_allowed], np.array(before)[is_allowed], atol=1e-5)
        assert (now[~is_allowed] < -1000).all()
