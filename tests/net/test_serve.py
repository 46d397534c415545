"""``external-env serve`` with a real learner behind it, and with none."""

import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import numpy as np
import pandas as pd
import psutil
import pytest
from gymnasium.spaces import Box

from external_env import ActionTimeout, Policy, PolicyClient
from external_env._spaces import json_format
from external_env.rllib import recipe
from external_env.training.folder import RunFolder
from tests.cli.test_runs_on_disk import address_of, play, readiness
from tests.helpers import LONG_WAIT_S, wait_until
from tests.net.process import OBSERVATIONS, read
from tests.net.proxy import Proxy
from tests.net.test_fault_schedules import DEADLINE_S, Controller

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SPACES = {
    "observation_space": {"type": "Box", "low": "-inf", "high": "inf", "shape": OBSERVATIONS.shape},
    "action_space": {"type": "Discrete", "n": 3},
}


@pytest.fixture
def started(spawn, in_thread):
    """Returns the server's process, its address, and a function that stops it with a signal."""

    def start(options):
        server = spawn("serve", "--port", 0, *options.split())
        address, log = address_of(server), in_thread(server.stderr.read)

        def stop(number=signal.SIGTERM):
            server.send_signal(number)
            output = server.stdout.read()
            assert (server.wait(), "Traceback" in log.result()) == (0, False), log.result()
            return output and json.loads(output)

        return server, address, stop

    return start


def is_connected(client):
    """A client with a deadline may miss it while it connects."""
    with suppress(ActionTimeout):
        return client.action_space is not None
    return False


def metric(address, name):
    lines = read(f"{address}/metrics").splitlines()
    return float(dict(line.rsplit(" ", 1) for line in lines)[f"external_env_{name}"])


def test_served_memory_is_that_of_act_and_a_recording_says_who_acted(checkpoint, started, tmp_path):
    config = recipe("ppo").rl_module(model_config={"use_lstm": True, "lstm_cell_size": 4})
    Policy.load(checkpoint(config, Box(-1, 1, (1,)))[0]).export(tmp_path / "lstm.onnx")
    policy = Policy.load(tmp_path / "lstm.onnx")
    expected, served = [policy.act([t])[0] for t in range(5)], {}
    for name in "lstm.onnx", "random":
        (tmp_path / "spaces.json").write_text(json.dumps(json_format.to_json(policy._spaces)))
        _, address, stop = started(
            f"--no-train --resume {name} --spaces spaces.json --record steps"
        )
        with PolicyClient(address, timeout_s=LONG_WAIT_S) as client:
            episode = client.start_episode()
            served[name] = [client.get_action(episode, [t])[0] for t in range(5)]
            client.end_episode(episode, [5])
        stop(signal.SIGHUP)
    np.testing.assert_allclose(served["lstm.onnx"], expected, atol=1e-6)
    assert len(set(expected)) == 5
    assert pd.read_parquet(tmp_path / "steps").groupby("policy_id").size().tolist() == [5, 5]


@pytest.mark.parametrize(
    "options", ["--algo ppo", "--algo appo", "--algo appo --runners 2", "--algo ppo --runners 2"]
)
@pytest.mark.extended("--algo appo", "--algo ppo --runners 2", "--algo ppo")
def test_a_learner_gets_every_step_once_through_cuts_and_a_freeze(
    started, in_thread, tmp_path, options
):
    def loop(controller):
        while not is_over.is_set():
            controller.play(10)

    def await_calls(controllers, count):
        goals = [(each, each.num_calls + count) for each in controllers]
        wait_until(lambda: any(map(Future.done, loops)) or all(c.num_calls >= n for c, n in goals))

    (tmp_path / "spaces.json").write_text(json.dumps(SPACES))
    server, address, stop = started(
        f"--spaces spaces.json --record steps --out run --json {options}"
    )
    is_over, messages = threading.Event(), itertools.count(1)
    with ExitStack() as stack:
        proxy = stack.enter_context(
            Proxy(int(address.rpartition(":")[2]), lambda _: next(messages) % 200 == 0)
        )
        controllers = [
            Controller(
                stack.enter_context(PolicyClient(proxy.address, timeout_s=limit)), limit, 10**6 * n
            )
            for n, limit in enumerate([None, DEADLINE_S])
        ]
        wait_until(lambda: is_connected(controllers[1].client))
        loops = [in_thread(loop, each) for each in controllers]
        await_calls(controllers, 1000)
        os.killpg(server.pid, signal.SIGSTOP)
        await_calls(controllers[1:], 10)
        os.killpg(server.pid, signal.SIGCONT)
        await_calls(controllers[:1], 3000)  # These have over 1,500 steps.
        is_over.set()
        for each in loops:
            each.result(LONG_WAIT_S)
        wait_until(lambda: not controllers[1].client._external_env.backend.sender.is_behind)
    result, steps = stop(), pd.read_parquet(tmp_path / "steps")
    recorded = [(*row.obs[:2], row.actions, row.rewards) for row in steps.itertuples()]
    played = [step[:4] for c in controllers for episode in c.episodes for step in episode.steps]
    assert sorted(recorded) == sorted(played)
    iterations = pd.read_csv(tmp_path / "run/metrics.csv")["steps"].tolist()
    assert len(played) - result["untrained_steps"] in iterations[-2:]
    assert steps["weights_version"].nunique() > 1


@pytest.mark.extended
def test_an_idle_server_with_a_remote_runner_stops_in_order(started, tmp_path):
    _, address, stop = started("--env CartPole-v1 --algo appo --runners 1 --out run --json")
    wait_until(lambda: readiness(address)["ready"])
    assert stop()["stopped_by"] == "interrupt"
    assert RunFolder(tmp_path / "run").has_checkpoint()


@pytest.mark.extended
def test_the_steps_of_a_runner_that_is_killed_are_counted(started):
    server, address, stop = started("--env CartPole-v1 --runners 1 --out run --json")
    port = int(address.rpartition(":")[2])
    with PolicyClient(address, retry_timeout_s=0) as client:
        played = play(client, 435)
    wait_until(lambda: metric(address, "steps_waiting") == played)
    time.sleep(2)  # The manual leaves a runner's last tenth of a second uncounted.
    (runner,) = [
        each
        for each in psutil.Process(server.pid).children(recursive=True)
        if any(
            link.laddr.port == port and link.status == "LISTEN" for link in each.net_connections()
        )
    ]
    runner.kill()
    assert stop()["untrained_steps"] == played
