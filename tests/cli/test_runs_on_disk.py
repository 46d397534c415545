"""Checkpoints, rollback, the lock, failed updates and orderly stops."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
from contextlib import ExitStack

import pandas as pd
import pytest

from external_env import PolicyClient
from external_env.training.folder import RunFolder
from external_env.training.record import Row, Run
from external_env.training.settings import Settings
from tests.helpers import assert_one_line, wait_until
from tests.net.process import read

pytestmark = pytest.mark.timeout(300)

# The command, with faults that are on for as long as a file of their name exists.
FAULTY = """
import errno, os, torch
from external_env.cli import main

step, fsync = torch.optim.Adam.step, os.fsync

def faulty_step(self, *args, **kwargs):
    if os.path.exists("raises"):
        raise RuntimeError("the learner is broken")
    for group in self.param_groups if os.path.exists("nan") else ():
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.fill_(float("nan"))
    return step(self, *args, **kwargs)

def faulty_fsync(descriptor):
    if os.path.exists("full"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fsync(descriptor)

torch.optim.Adam.step, os.fsync = faulty_step, faulty_fsync
main()
"""


@pytest.fixture
def faulty(tmp_path):
    with ExitStack() as cleanup:

        def start(arguments):
            process = subprocess.Popen(
                [sys.executable, "-c", FAULTY, *arguments.split()],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


def address_of(server):
    line = next(line for line in server.stderr if line.startswith("Listening on"))
    return line.split()[2].rstrip(",")


def readiness(address):
    try:
        return json.loads(read(f"{address}/readyz"))
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


def play(client, steps=50):
    episode = client.start_episode()
    for t in range(steps):
        client.get_action(episode, [0, 0, 0, t / 100])
        client.log_returns(episode, t % 2)
    client.end_episode(episode, [0, 0, 0, 0])
    return steps


def has_finite_weights(checkpoint):
    from gymnasium import make

    from external_env import ExternalEnv
    from external_env.rllib.algorithms.last_good import is_finite
    from external_env.rllib.checkpoints.checkpoint import Checkpoint

    cartpole = make("CartPole-v1")
    env = ExternalEnv(cartpole.action_space, cartpole.observation_space)
    runner = Checkpoint.read(checkpoint).runner(env, explore=False)
    return is_finite(
        runner.module.get_state() if hasattr(runner, "module") else runner.get_weights()
    )


def saved(path, *steps, keep=3):
    folder = RunFolder(path)
    path.mkdir(exist_ok=True)
    for each in steps:
        folder.save(Run(Settings(keep=keep), [Row(each)]), lambda _: None)
    return folder


@pytest.mark.parametrize(("keep", "earlier"), [(1, []), (3, [30, 40])])
def test_the_last_checkpoints_are_kept_and_each_can_be_read(tmp_path, keep, earlier):
    folder = saved(tmp_path, 10, 20, 30, 40, 50, keep=keep)
    kept = [RunFolder.containing(each) for each in (*folder.earlier(), folder.checkpoint)]
    assert [each.read().history[-1].steps for each in kept] == [*earlier, 50]
    assert {each.path for each in kept} == {tmp_path}


@pytest.mark.parametrize("killed_at", range(3))
def test_a_save_that_dies_at_any_rename_leaves_a_whole_checkpoint(tmp_path, killed_at):
    saved(tmp_path, 10, 20, 30)
    program = f"""
import itertools, os, pathlib
from external_env.training.folder import RunFolder
from external_env.training.record import Row, Run
from external_env.training.settings import Settings
rename, count = pathlib.Path.rename, itertools.count()
pathlib.Path.rename = lambda *a: os._exit(9) if next(count) == {killed_at} else rename(*a)
RunFolder(pathlib.Path.cwd()).save(Run(Settings(), [Row(40)]), lambda _: None)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    assert RunFolder.containing(tmp_path).read().history[-1].steps == (30, 30, 40)[killed_at]
    assert saved(tmp_path, 50).read().history[-1].steps == 50


def test_a_second_run_in_a_folder_is_refused(command, tmp_path):
    first = saved(tmp_path / "run", 10)
    first.lock()
    assert_one_line(command("train", "--out", "run"), "Another run is using")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--limit connections", "Pass a name and a number"),
        ("--limit conections=3", "limits has conections=3.0"),
        ("--action-timeout 0", "action_timeout_s is 0.0"),
        ("--record-every 1", "needs a folder"),
    ],
)
def test_a_bad_server_option_gets_one_line(command, arguments, message):
    assert_one_line(command("serve", "--env", "CartPole-v1", *arguments.split()), message)


@pytest.mark.slow
@pytest.mark.extended("old")
def test_serving_outlives_the_learner_and_the_disk(faulty, tmp_path, api_stack, in_thread):
    server = faulty(
        f"serve --env CartPole-v1 --stack {api_stack} --port 0 --out run --record steps --json "
        "--checkpoint-every 0 --record-every 0.1 --limit episodes_per_client=7 --reward-window 2"
    )
    address, played = address_of(server), 0
    logged = in_thread(server.stderr.read)  # Or the server would block on a full pipe.
    hello = json.loads(read(f"{address}/v1/hello"))
    assert (hello["limits"]["episodes_per_client"], hello["reward_window"]) == (7, 2)

    def play_until(**expected):
        nonlocal played
        for _ in range(2000):
            played += play(client)
            if expected.items() <= readiness(address).items():
                return
        pytest.fail(f"The server never reported {expected}.")

    with PolicyClient(address) as client:
        for fault, parts in (
            ("nan", ["learner"]),
            ("raises", ["learner"]),
            ("full", ["checkpoints", "recorder"]),
        ):
            (tmp_path / fault).touch()
            play_until(ready=False, policy="ok", **dict.fromkeys(parts, "failing"))
            played += play(client, 1000)
            assert json.loads(read(f"{address}/healthz")) == {"status": "ok"}
            assert has_finite_weights(tmp_path / "run")
            (tmp_path / fault).unlink()
            play_until(ready=True)
        played += play(client, 7)
    metrics = dict(line.rsplit(" ", 1) for line in read(f"{address}/metrics").splitlines())
    assert float(metrics['external_env_steps_dropped_total{reason="update_failed"}']) > 0
    assert float(metrics["external_env_checkpoint_age_seconds"]) >= 0
    server.terminate()
    output, log = server.stdout.read(), logged.result()
    assert server.wait() == 0, log
    assert all(cause in log for cause in ("NaN", "the learner is broken", "No space left"))
    assert 0 < json.loads(output)["untrained_steps"] < played
    assert len(pd.read_parquet(tmp_path / "steps")) == played


@pytest.mark.slow
@pytest.mark.extended
def test_train_stops_at_nan_with_good_weights_and_an_earlier_checkpoint_rolls_back(
    faulty, tmp_path
):
    assert faulty("train --out run --max-steps 4000 --checkpoint-every 0 --keep 4").wait() == 0
    folder = RunFolder(tmp_path / "run")
    oldest, *others = folder.earlier()
    before = RunFolder.containing(oldest).read().history
    assert len(others) == 2
    (tmp_path / "nan").touch()
    process = faulty(f"train --resume {oldest} --json")
    output, log = process.communicate()
    assert (process.returncode, "NaN" in log) == (3, True)
    assert folder.read().history[:-1] == before
    assert json.loads(output)["untrained_steps"] >= json.loads(output)["steps"] - before[-1].steps
    assert has_finite_weights(folder.path)


@pytest.mark.slow
@pytest.mark.parametrize("runners", [0, 2])
@pytest.mark.extended("2")
def test_sigterm_to_the_process_group_saves_everything(spawn, tmp_path, runners):
    options = f"--env CartPole-v1 --algo ppo --port 0 --runners {runners} --out run --record steps"
    server = spawn("serve", *options.split(), "--json")
    address = address_of(server)
    with PolicyClient(address) as first, PolicyClient(address) as second:
        played = play(first, 30) + play(second, 40)
    wait_until(lambda: readiness(address)["ready"])
    os.killpg(server.pid, signal.SIGTERM)
    output, log = server.communicate()
    assert (server.returncode, "Traceback" in log) == (0, False), log
    assert json.loads(output)["untrained_steps"] == played
    assert len(pd.read_parquet(tmp_path / "steps")) == played
    assert RunFolder(tmp_path / "run").has_checkpoint()
