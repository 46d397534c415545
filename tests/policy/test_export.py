"""An exported file gives its checkpoint's actions, with ONNX Runtime alone."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from ray.rllib.connectors.connector_v2 import ConnectorV2

import external_env as ee
from external_env import Policy
from external_env.rllib import recipe
from external_env.rllib.checkpoints import export, onnx_graph
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.recipes import own_policy
from tests.differential.test_spaces import ACTIONS, OBSERVATIONS, VECTOR, Sampled, cases, small
from tests.helpers import creator

SAMPLES = Path(__file__).parents[1] / "samples"
pytestmark = pytest.mark.slow


@pytest.fixture
def saved(build_algo, tmp_path):
    def save(config, make, iterations=0):
        algo = build_algo(config.environment(creator(make)))
        for _ in range(iterations):
            algo.train()
        algo.save(str(tmp_path / "checkpoint"))
        return tmp_path / "checkpoint"

    return save


def assert_exports(folder):
    """Exporting compares the file with RLlib's own runner. This compares the other ways to act."""
    file, loaded = folder.with_suffix(".onnx"), Policy.load(folder)
    loaded.export(file)
    from_file, session = Policy.load(file), onnxruntime.InferenceSession(file)
    space = from_file.observation_space
    space.seed(0)
    for _ in range(3):
        observation = space.sample()
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][0] = 1
        action = from_file.act(observation)
        assert from_file.action_space.contains(action)
        for ours, theirs in zip(*map(tree.flatten, (action, loaded.act(observation))), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4)
    assert from_file.action_space.contains(from_file.act(observation, explore=True))
    return session


@pytest.mark.parametrize(("name", "algo", "stack"), list(cases(OBSERVATIONS)))
def test_every_observation_space_is_exported(saved, name, algo, stack):
    actions = VECTOR if algo == "sac" else Discrete(3)
    assert_exports(saved(small(algo, stack), lambda: Sampled(actions, OBSERVATIONS[name])))


@pytest.mark.parametrize(("name", "algo", "stack"), list(cases(ACTIONS)))
def test_every_action_space_is_exported(saved, name, algo, stack):
    takes = {"dqn": Discrete, "sac": Box | Discrete}.get(algo, object)
    algo = algo if isinstance(ACTIONS[name], takes) else "ppo"
    assert_exports(saved(small(algo, stack), lambda: Sampled(ACTIONS[name], VECTOR)))


def test_the_scale_goes_into_the_file_and_any_batch_size_works(saved, api_stack):
    plant = Box(50, 70, (2,))
    folder = saved(
        small("ppo", api_stack, normalize=True), lambda: Sampled(Box(0, 9, (1,)), plant), 1
    )
    session = assert_exports(folder)
    rows = np.random.default_rng(0).uniform(50, 70, (7, 2)).astype(np.float32)
    (actions,) = session.run(["action"], {"observation": rows})
    np.testing.assert_allclose(actions, list(map(Policy.load(folder).act, rows)), atol=1e-4)
    assert np.ptp(actions) > 0


def test_a_recurrent_policy_remembers_each_episode(saved, api_stack):
    config, model = small("ppo", api_stack), {"use_lstm": True, "lstm_cell_size": 4}
    config.rl_module(model_config=model) if api_stack == "new" else config.training(model=model)
    folder = saved(config, lambda: Sampled(VECTOR, VECTOR))
    assert "state_in_1" in [each.name for each in assert_exports(folder).get_inputs()]
    policy, seen = Policy.load(folder.with_suffix(".onnx")), [1, 0, -1]
    first, second, other = policy.act(seen), policy.act(seen), policy.act(seen, episode_id=2)
    policy.reset()
    assert first.tolist() == other.tolist() == policy.act(seen).tolist() != second.tolist()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_mask_goes_into_the_file(saved, api_stack, algo):
    space = Dict([("speed", VECTOR), ("action_mask", MultiBinary(5))])
    session = assert_exports(
        saved(small(algo, api_stack, masked=True), lambda: Sampled(Discrete(5), space))
    )
    given = {
        "observation.speed": np.zeros((5, 3), "f"),
        "observation.action_mask": np.eye(5, dtype="b"),
    }
    assert session.run(["action"], given)[0].tolist() == [0, 1, 2, 3, 4]


def test_each_policy_of_many_agents_is_exported(saved, api_stack, tmp_path):
    config = recipe("pg", stack=api_stack, multi_agent=True)
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=own_policy)
    actions, observations = {"a": Discrete(3), "b": VECTOR}, {"a": VECTOR, "b": Discrete(4)}
    policy = Policy.load(saved(config, lambda: ee.ExternalMultiAgentEnv(actions, observations)))
    policy.export(tmp_path / "all.onnx")
    policy.export(tmp_path / "b.onnx", agent="b")
    expected = policy.act({"a": [0, 1, 0], "b": 2})
    both = Policy.load(tmp_path / "all.onnx").act({"a": [0, 1, 0], "b": 2})
    assert both["a"] == expected["a"]
    np.testing.assert_allclose(
        [both["b"], Policy.load(tmp_path / "b.onnx").act(2)], [expected["b"]] * 2, atol=1e-5
    )
    with pytest.raises(ee.UnknownAgent):
        policy.act({"c": 1})


def test_a_file_that_would_act_otherwise_is_not_written(saved, tmp_path, monkeypatch):
    folder = saved(
        small("ppo", "new", normalize=True), lambda: Sampled(VECTOR, Box(50, 70, (2,))), 1
    )
    monkeypatch.setattr(onnx_graph, "_normalize", lambda graph, step, value: value)
    with pytest.raises(ee.CannotExport, match="was not written"):
        Policy.load(folder).export(tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("*.onnx*"))


def test_the_verification_can_fail_where_several_actions_are_masked(saved, tmp_path, monkeypatch):
    def other_weights(spaces, policy):
        return to_model(spaces, Checkpoint.read(other).in_pipeline().export())

    def save(seed):
        config = small("ppo", "new", masked=True).debugging(seed=seed)
        return saved(config, lambda: Sampled(Discrete(8), space))

    space, to_model = Dict(speed=VECTOR, action_mask=MultiBinary(8)), onnx_graph.to_model
    other = save(1).rename(tmp_path / "other")
    monkeypatch.setattr(export, "to_model", other_weights)
    with pytest.raises(ee.CannotExport, match="was not written"):
        Policy.load(save(2)).export(tmp_path / "policy.onnx")


def test_a_model_that_takes_its_last_action_acts_and_is_refused_with_that_reason(saved, tmp_path):
    model = {"use_lstm": True, "lstm_cell_size": 4, "lstm_use_prev_action": True}
    folder = saved(small("ppo", "old").training(model=model), lambda: Sampled(VECTOR, VECTOR))
    policy = Policy.load(folder)
    assert policy.act([0, 0, 1]) in VECTOR
    with pytest.raises(ee.CannotExport, match="lstm_use_prev_action"):
        policy.export(tmp_path / "policy.onnx")


class Unknown(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


def test_a_policy_with_a_connector_of_the_users_loads_but_is_not_exported(saved, tmp_path):
    config = recipe("pg").env_runners(env_to_module_connector=lambda *_: Unknown())
    policy = Policy.load(saved(config, lambda: Sampled(Discrete(3, start=5), VECTOR)))
    assert policy.act([0, 0, 1]) in (5, 6, 7)
    best = [policy.act([0, 0, 1]) for _ in range(20)]
    assert len({policy.act([0, 0, 1], explore=True) for _ in range(50)}) > len(set(best)) == 1
    assert [policy.act([0, 0, 1]) for _ in range(20)] == best
    with pytest.raises(ee.CannotExport, match="connector Unknown"):
        policy.export(tmp_path / "policy.onnx")


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_acts_as_it_did_without_ray_or_torch(version):
    code = (
        "import sys; sys.modules.update(ray=None, torch=None); from external_env import Policy;"
        f"policy = Policy.load({str(SAMPLES / f'policy-v{version}.onnx')!r});"
        "print([int(policy.act([0, 0, angle, angle])) for angle in (-0.2, 0.2)])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == [0, 1]


def test_bad_input_is_explained(tmp_path):
    (tmp_path / "notes.onnx").write_text("text")
    with pytest.raises(ee.ConfigurationError, match="not a file from `external-env export`"):
        Policy.load(tmp_path / "notes.onnx")
    with pytest.raises(ee.InvalidObservation, match=r"has shape \(2,\)"):
        Policy.load(SAMPLES / "policy-v1.onnx").act([1, 2])
