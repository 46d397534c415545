"""The Python clients against a real server."""

import asyncio
import copy
import math
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

import external_env as ee
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.testing import _rig, check_adapter, strategies
from serving_adapters import MultiServing, PartOffPolicyServing
from tests.helpers import LONG_WAIT_S, NUMBER, play, transitions, wait_until_queued
from tests.net.conftest import wait_until_delivered
from tests.networks import Doubles

ROOT = Path(__file__).parents[2]
CALLS = ["start_episode", "get_action", "get_actions", "log_action", "log_returns", "end_episode"]


def test_a_loop_written_for_an_env_runs_on_a_client(serve, mode):
    served = serve()
    client = served.client(mode)
    play(client, [1, 2], episode_id=("any", 1))
    play(client, [4], first=10, truncated=True)
    play(client, [8], training_enabled=False)
    steps = served.steps()
    assert transitions(steps) == [(0, 1, 1), (1, 2, 2), (10, 4, 11)]
    assert [(s.terminated, s.truncated, s.logged) for s in steps] == [
        (False, False, False),
        (True, False, False),
        (False, True, False),
    ]
    assert [s.behavior_logp for s in steps] == pytest.approx(
        [s.action_logp for s in steps], abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter",
    [
        lambda make: PartOffPolicyServing(make(), 0.5, seed=0),
        lambda make: MultiServing(make, seed=0),
    ],
    ids=["part-off-policy", "multi"],
)
def test_the_conformance_rules_hold_through_a_client(monkeypatch, mode, adapter):
    monkeypatch.setitem(_rig._POLICIES["random"], "new", PGTorchRLModule)

    def relay(env_creator):
        loop = adapter(env_creator)
        server = ee.PolicyServer(loop.action_space, loop.observation_space, port=0, max_backlog=50)
        client = ee.PolicyClient(server.address, mode, retry_timeout_s=0.1)
        vars(loop).update({name: getattr(client, name) for name in CALLS})
        server.run = loop.run
        server.close = lambda close=server.close: (client.close(), close())
        return server

    report = check_adapter(relay, stacks=("new", "old") if mode == "remote" else ("new",))
    report.raise_for_failures()
    assert sum(result.status.value == "passed" for result in report) >= 16


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(space=strategies.spaces(), data=st.data())
def test_every_space_crosses_the_wire(serve, space, data):
    described = Spaces.single(space, space)
    assert json_format.from_json(json_format.to_json(described)) == described
    served, value = serve(space, space, {"policy": "random"}), data.draw(strategies.values(space))
    client = served.client()
    assert space.contains(client.get_action(client.start_episode("e"), value))
    client.log_action("e", value, value)
    client.end_episode("e", value)
    for step in served.steps():
        np.testing.assert_equal(step.observation, value)


def test_many_agents_with_their_own_spaces(serve, mode):
    actions, observations = {"a": spaces.Discrete(2), 7: NUMBER}, {"a": NUMBER, 7: NUMBER}
    served = serve(actions, observations, reward_window=1)
    client = served.client(mode)
    assert client.action_space == actions
    assert client.get_action(client.start_episode("e"), {"a": [0], 7: [10]}).keys() == {"a", 7}
    client.log_returns("e", {"a": 1, 7: 2}, {7: {"x": np.arange(2)}}, {7: True})
    client.log_action("e", {"a": [1], 7: [11]}, {"a": 1}, action_logp={"a": -1})
    client.log_returns("e", {"a": 4}, step=0)
    client.end_episode("e", {"a": [2]}, truncated=True)
    steps = sorted(served.steps(), key=lambda step: step.observation[0])
    assert transitions(steps) == [(0, 5, 1), (1, 0, 2), (10, 2, 11)]
    assert [(s.agent, s.terminated, s.truncated) for s in steps[1:]] == [("a", 0, 1), (7, 1, 0)]
    assert (steps[1].behavior_logp, steps[2].info) == (-1, {"x": [0, 1]})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.get_action("e", [1, 2]), ee.InvalidObservation, r"shape \(2,\)"),
        (lambda c: c.get_action("e", [1e30]), ee.InvalidObservation, "beyond the limit"),
        (lambda c: c.log_action("e", [0], 42), ee.InvalidAction, "strict=True"),
        (lambda c: c.log_returns("e", math.nan), ee.InvalidReward, "NaN"),
        (lambda c: c.log_returns("e", 1e30), ee.InvalidReward, "beyond the limit"),
        (lambda c: c.log_returns("e", 1, {"x": {1}}), ee.InvalidInfo, "holds a set"),
        (lambda c: c.log_returns("e", 1, {"x": "y" * 10**5}), ee.InvalidInfo, "too large"),
        (lambda c: c.log_returns("other", 1), ee.UnknownEpisode, "no open episode"),
        (lambda c: c.start_episode("e"), ee.DuplicateEpisode, "is open"),
        (lambda c: c.start_episode("f"), ee.TooManyEpisodes, "max_concurrent=1"),
    ],
)
def test_a_bad_call_fails_at_once_and_changes_nothing(serve, call, error, message):
    served = serve(max_concurrent=1)
    client = served.client()
    client.log_action(client.start_episode("e"), [0], 0)
    with pytest.raises(error, match=message):
        call(client)
    client.end_episode("e", [1])
    assert transitions(served.steps()) == [(0, 0, 1)]


def test_a_call_too_large_for_one_request_is_split(serve):
    served = serve(observation_space=spaces.Box(0, 1, (100,)), limits={"message_bytes": 700})
    client, episodes = served.client(), [0, 1, 2]
    for episode in episodes:
        client.get_action(client.start_episode(episode), np.zeros(100))
        client.log_returns(episode, episode)
    actions = client.get_actions({each: np.full(100, each / 2) for each in episodes})
    for episode in episodes:
        client.log_returns(episode, 10 + episode)
        client.end_episode(episode, np.zeros(100))
    steps = sorted(served.steps(), key=lambda step: step.reward)
    assert [step.reward for step in steps] == [0, 1, 2, 10, 11, 12]
    assert {2 * step.observation[0]: step.action for step in steps[3:]} == actions


def test_an_observation_too_large_to_send_is_refused(serve):
    served = serve(observation_space=spaces.Box(0, 1, (200,)), limits={"message_bytes": 700})
    client = served.client()
    with pytest.raises(ee.BadRequest, match="the server's limit is 700"):
        client.get_actions({client.start_episode(): np.zeros(200)})


def test_after_a_time_out_the_episode_goes_on(serve):
    served = serve(samples=False, action_timeout_s=0.01)
    client = served.client()
    client.log_action(client.start_episode("e"), [0], 0)
    client.log_returns("e", 1)
    with pytest.raises(ee.ActionTimeout):
        client.get_action("e", [9])
    client.end_episode("e", [1])
    served.server.close()
    assert transitions(served.rig.sample()) == [(0, 1, 1)]


@pytest.mark.parametrize("closed", ["client", "server"])
def test_closing_either_end_wakes_a_waiting_call(serve, in_thread, closed):
    served = serve(samples=False)
    client = served.client()
    waiting = in_thread(client.get_action, client.start_episode(), [0])
    wait_until_queued(served.server, 1)
    (client if closed == "client" else served.server).close()
    assert type(waiting.exception(LONG_WAIT_S)) is ee.EnvClosed


def test_the_asyncio_twin_plays_episodes_side_by_side(serve, mode):
    served = serve()

    async def one(client, n):
        episode = await client.start_episode()
        await client.get_action(episode, [n])
        await client.log_returns(episode, n)
        await client.end_episode(episode, [n + 1])

    async def main():
        async with ee.AsyncPolicyClient(served.server.address, mode) as client:
            await asyncio.gather(*(one(client, n) for n in range(20)))

    asyncio.run(main())
    assert sorted(transitions(served.steps())) == [(n, n, n + 1) for n in range(20)]


NEST = spaces.Dict(b=spaces.Discrete(3), a=spaces.Tuple([spaces.MultiDiscrete([2, 3]), NUMBER]))


@pytest.mark.parametrize("action_space", [spaces.Discrete(3, start=1), spaces.Box(0, 10, (2,))])
def test_local_inference_preprocesses_and_explores_as_the_runner_does(serve, action_space):
    def configure(config):
        filters = [FlattenObservations(), MeanStdFilter(update_stats=False)]
        config.env_runners(env_to_module_connector=lambda *_: filters, rollout_fragment_length=1000)

    served = serve(action_space, NEST, {"configure": configure}, samples=False)
    connector = served.rig.runner._env_to_module.connectors[1]
    connector._init_new_filters()
    for row in np.random.default_rng(0).normal(1, 2, (9, 9)):
        connector._filters[None](row)
    served._trainer.start()
    client, observations = served.client("local", seed=0), copy.deepcopy(NEST)
    observations.seed(0)
    episode = client.start_episode()
    actions = [client.get_action(episode, observations.sample()) for _ in range(50)]
    client.end_episode(episode, observations.sample())
    steps = served.steps()
    assert all(map(action_space.contains, actions))
    assert len({str(action) for action in actions}) > 2
    stretch = 0 if isinstance(action_space, spaces.Discrete) else 2 * np.log(5)
    ours = [step.behavior_logp + stretch for step in steps]
    assert ours == pytest.approx([step.action_logp for step in steps], abs=1e-4)


def test_a_local_client_follows_the_weights_and_each_step_carries_its_version(serve, tmp_path):
    served = serve(record_to=tmp_path, rig={"fragment_length": 1000})
    client, runner = served.client("local", update_interval=None), served.rig.runner

    def prefer(action, version):
        with runner._exporter.changing_weights, torch.no_grad():
            *_, bias = runner.module.pi.parameters()
            bias.copy_(100 * torch.eye(4)[action])
            runner._weights_seq_no = version

    def act():
        action = client.get_action(episode := client.start_episode(), [0])
        client.end_episode(episode, [0])
        wait_until_delivered(client)
        return action

    prefer(1, version=1)
    assert act() == 1
    prefer(2, version=2)  # The client sees from its next reply that it is behind.
    assert act() == 2
    prefer(3, version=2)
    assert act() == 2
    client.update_policy_weights()
    assert act() == 3
    served.steps()
    assert pd.read_parquet(tmp_path)["weights_version"].tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("rig", "reason"),
    [
        (
            {"configure": lambda c: c.env_runners(env_to_module_connector=lambda *_: Doubles())},
            "it has the connector Doubles",
        ),
        ({"policy": "random"}, "its actions do not come from one of RLlib's own distributions"),
        ({"policy": "random", "stack": "old"}, "it is not one of the built-in torch policies"),
    ],
)
def test_a_policy_that_cannot_be_exported_is_refused(serve, rig, reason):
    client = serve(rig=rig).client("local")
    with pytest.raises(ee.CannotExport, match=f'{reason}. Use inference_mode="remote"'):
        client.get_action(client.start_episode(), [0])


@pytest.mark.slow
def test_the_client_runs_where_neither_ray_nor_torch_is_installed(serve, tmp_path):
    """The environment holds what the manual says to install, and what that requires."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "external_env").symlink_to(ROOT / "external_env")
    listed = (
        "gymnasium msgspec onnxruntime",
        "numpy cloudpickle typing_extensions farama-notifications",
    )
    for distribution in map(metadata.distribution, " ".join(listed).split()):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    cartpole = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (4,))
    served, python = serve(*cartpole), tmp_path / "bin/python"
    for mode in "remote", "local":
        options = f"{served.server.address} --mode {mode} --stop-return 0".split()
        subprocess.run([python, "-I", ROOT / "examples/cartpole_client.py", *options], check=True)
    assert subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode
    assert sum(step.terminated for step in served.steps()) == 200
