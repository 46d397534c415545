"""The steps of the guide for teams that come from Ray 2.38."""

import json
import pickle
import re
import shutil
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.utils.spaces.repeated import Repeated

from external_env import ConfigurationError, ExternalEnv, Policy, PolicyClient, PolicyServer
from external_env.offline import evaluate
from external_env.training import train
from tests.helpers import NUMBER

ROOT = Path(__file__).parents[2]


def unpack(name, folder):
    shutil.unpack_archive(ROOT / f"tests/samples/ray-2.38-{name}.zip", folder / name)
    return folder / name, json.loads((folder / name / "outputs.json").read_text())


@pytest.mark.parametrize("name", ["external-env", "policy-server"])
def test_a_checkpoint_acts_as_it_did_with_its_filter_also_after_export(tmp_path, name):
    folder, stored = unpack(name, tmp_path)
    Policy.load(folder).export(tmp_path / "policy.onnx")
    expected = np.clip(stored["actions"], -1, 1) if name == "policy-server" else stored["actions"]
    for policy in map(Policy.load, (folder, tmp_path / "policy.onnx")):
        np.testing.assert_allclose(
            list(map(policy.act, stored["observations"])), expected, atol=1e-4
        )


class Plant(ExternalEnv):
    def __init__(self, seed=None):
        super().__init__(Discrete(4), Dict(level=Box(0, 100, (2,)), mode=Discrete(3)))
        self.observation_space.seed(seed)

    def run(self):
        while True:
            episode = self.start_episode()
            self.log_returns(episode, self.get_action(episode, self.observation_space.sample()))
            self.end_episode(episode, self.observation_space.sample())


@pytest.mark.slow
def test_a_checkpoint_is_evaluated_and_starts_a_run_on_the_new_stack(private_ray, tmp_path):
    folder, _ = unpack("external-env", tmp_path)
    train(
        serving=f"{__name__}:Plant",
        algo="ppo",
        init_from=folder,
        lr=0.0,
        max_steps=1,
        out=tmp_path / "run",
    )
    old, new = (evaluate(each, Plant, range(30)).episodes for each in (folder, tmp_path / "run"))
    # The new run's filter has gone on learning, which may tip a close decision.
    assert sum(a == b for a, b in zip(old, new, strict=True)) >= 24


def test_a_checkpoint_that_cannot_be_loaded_names_both_versions_and_the_cause(tmp_path):
    folder, _ = unpack("external-env", tmp_path)
    (folder / "policies/default_policy/policy_state.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(ConfigurationError, match=r"KeyError.*Ray 2\.38\.0, and this is Ray 2"):
        Policy.load(folder)


@pytest.mark.slow
def test_the_guides_subclass_trains_with_a_dict_observation(private_ray):
    guide = (ROOT / "docs/migrating.md").read_text()
    (difference,) = re.findall(
        r"^```diff\n(-from ray.rllib.env.external_env.*?)^```", guide, re.M | re.S
    )
    names = {"__name__": "guide"}
    exec("\n".join(line[1:] for line in difference.splitlines() if line[:1] != "-"), names)
    algo = (
        names["config"]
        .env_runners(num_env_runners=0)
        .training(train_batch_size=128, num_epochs=1)
        .build_algo()
    )
    try:
        assert algo.train()["env_runners"]["episode_return_mean"] == 1
    finally:
        algo.stop()


def test_a_client_takes_rllibs_arguments_and_an_rllink_client_is_told_what_to_do():
    with closing(PolicyServer(Discrete(2), NUMBER, port=0)) as server:
        with PolicyClient(
            server.address, "remote", update_interval=10.0, session=object()
        ) as client:
            assert client.start_episode("e", training_enabled=True) == "e"
        with socket.create_connection(("127.0.0.1", server.port), 60) as link:
            link.sendall(b'00000016{"type": "PING"}')
            assert b"Use external_env's PolicyClient" in link.makefile("rb").read()


def test_a_repeated_space_is_refused_with_a_way_out():
    with pytest.raises(ConfigurationError, match="pad it into a Box"):
        ExternalEnv(Discrete(2), Repeated(NUMBER, 5))
