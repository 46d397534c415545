"""Real training from client processes, in Python and in JavaScript."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import gymnasium as gym
import pytest

from external_env import EnvClosed, PolicyClient, PolicyServer, ServingFinished
from external_env.rllib import recipe
from external_env.rllib.algorithms.iterations import (
    Goal,
    iterations,
    server_addresses,
    stop_serving,
)
from external_env.rllib.runners.sampling import Progress
from tests.helpers import LONG_WAIT_S, assert_one_line, wait_until
from tests.net.process import read

pytestmark = pytest.mark.timeout(300)

ROOT = Path(__file__).parents[2]
PYTHON_CLIENT = [sys.executable, ROOT / "examples/cartpole_client.py"]


class CartPoleServer:
    def __new__(cls, context):
        env = gym.make("CartPole-v1")
        return PolicyServer(env.action_space, env.observation_space, port=0)


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start_process(*command):
            process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start_process


def python_client(*options):
    return lambda address, seed: [*PYTHON_CLIENT, address, "--seed", seed, *options]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo_name", "commands"),
    [
        ("ppo", [python_client("--mode", "remote")]),
        ("ppo", [python_client("--mode", "local")] * 2),
        pytest.param(
            "ppo",
            [lambda address, seed: ["node", ROOT / "clients/node/cartpole.js", address, 80, seed]],
            marks=pytest.mark.toolchain,
        ),
        ("dqn", [python_client("--mode", "local", "--random-share", 0.2)]),
    ],
    ids=["remote", "local", "node", "dqn"],
)
@pytest.mark.extended("dqn", "node", "local")
def test_cartpole_is_learned_from_client_processes(
    build_algo, start, learning_seed, algo_name, commands
):
    """Each client exits with 0 once its own last 100 episodes average 80."""
    algo = build_algo(recipe(algo_name, seed=learning_seed).environment(CartPoleServer))
    (address,) = server_addresses(algo)
    clients = [start(*make(address, learning_seed + i)) for i, make in enumerate(commands)]
    threading.Thread(
        target=lambda: ([c.wait() for c in clients], stop_serving(algo)), daemon=True
    ).start()
    progress, lags = Progress(), set()
    with suppress(ServingFinished):
        for result in iterations(algo, Goal(40_000), progress):
            lags.add(result["env_runners"]["policy_lag"])
    assert [client.poll() for client in clients] == [0] * len(clients)
    print(f"seed {learning_seed}: {progress.steps} steps, lags {lags}")
    assert progress.mean_return >= 75
    assert algo_name == "dqn" or max(lags) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(("runners", "clients"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.extended("1-1", "2-1")
def test_remote_runners_share_clients_that_know_one_address(
    build_algo, in_thread, runners, clients
):
    config = recipe("pg").environment(CartPoleServer).env_runners(num_env_runners=runners)
    algo = build_algo(config.training(train_batch_size=100))
    first, *_ = addresses = server_addresses(algo)

    def loop():
        with PolicyClient(first, retry_timeout_s=0) as client:
            for _ in range(10**6):
                client.get_action(episode := client.start_episode(), [0, 0, 0, 0])
                client.log_returns(episode, 3)
                client.end_episode(episode, [0, 0, 0, 0])

    loops = [in_thread(loop) for _ in range(clients)]
    assert [algo.train()["env_runners"]["episode_return_mean"] for _ in range(2)] == [3, 3]
    is_busy = ["get_action" in read(f"{address}/metrics") for address in addresses]
    assert (len(set(addresses)), sum(is_busy)) == (runners, clients)
    algo.stop()
    assert all(isinstance(each.exception(LONG_WAIT_S), EnvClosed | OSError) for each in loops)


def stored_steps(folder):
    with suppress(OSError):
        return json.loads((folder / "checkpoint/external_env_run.json").read_text())["history"][-1][
            "steps"
        ]
    return 0


@pytest.mark.slow
@pytest.mark.extended
def test_after_kill_9_serve_resumes_and_the_client_carries_on(spawn, start, tmp_path, home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"serve --port {port} --out run --checkpoint-every 0 --json".split()
    server = spawn(*options, "--env", "CartPole-v1", "--algo", "ppo")
    client = start(*PYTHON_CLIENT, f"127.0.0.1:{port}", "--stop-return", 60)
    wait_until(lambda: stored_steps(tmp_path / "run") >= 3000)
    server.kill()
    server.wait()
    saved, server = stored_steps(tmp_path / "run"), spawn(*options)
    assert client.wait() == 0
    assert "the server has restarted" in client.stdout.read()
    server.send_signal(signal.SIGTERM)
    output, log = server.communicate()
    assert (server.returncode, "Resuming PPO" in log) == (0, True)
    assert json.loads(output)["steps"] == stored_steps(tmp_path / "run") > saved

    frozen = spawn("serve", "--no-train", "--resume", "run", "--port", port, "--record", "steps")
    assert (
        start(*PYTHON_CLIENT, f"127.0.0.1:{port}", "--mode", "local", "--stop-return", 60).wait()
        == 0
    )
    assert json.loads(read(f"http://127.0.0.1:{port}/healthz")) == {"status": "ok"}
    frozen.send_signal(signal.SIGTERM)
    assert frozen.wait() == 0
    assert list((tmp_path / "steps").glob("*.parquet"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "with --env or --spaces"),
        ("--env Nope-v0", "`Nope` doesn't exist"),
        ("--env CartPole-v1 --host 0.0.0.0", "needs a token"),
        ("--env CartPole-v1 --tls-cert none.pem", "Cannot load the certificate"),
        ("--spaces none.json", "Cannot read none.json"),
        ("--spaces spaces.json", "action_space has ['size'], but takes ['n', 'start']"),
        ("--no-train", "needs a policy"),
        ("--env CartPole-v1 --host 192.0.2.1 --token secret", "--no-tls"),
        ("--env CartPole-v1 --algo bc", "--algo"),
    ],
)
def test_bad_arguments_get_one_line(command, tmp_path, arguments, message):
    (tmp_path / "spaces.json").write_text('{"action_space": {"type": "discrete", "size": 2}}')
    assert_one_line(command("serve", *arguments.split()), message)
