import csv
import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm

from external_env.training.folder import RunFolder
from external_env.training.record import Row, Run
from external_env.training.settings import Settings
from tests.helpers import assert_one_line, gcs_server

SAMPLES = Path(__file__).parents[1] / "samples"

OWN_ENVS = """
from gymnasium import spaces
from external_env import ExternalEnv

class Plant(ExternalEnv):
    def __init__(self):
        super().__init__(spaces.Discrete(2), spaces.Dict(level=spaces.Discrete(3)))

    def run(self):
        print("the plant is starting")
        for _ in range(450):
            episode = self.start_episode()
            self.get_action(episode, {"level": 1})
            self.log_returns(episode, 7)
            self.end_episode(episode, {"level": 2})
        self.finish()

    def finish(self):
        pass

class Crashing(Plant):
    def finish(self):
        raise OSError("valve [stuck]")

class Silent(Plant):
    def run(self):
        print("the plant is starting", flush=True)
        self.closing.wait()

    import threading
    closing = threading.Event()

    def close(self):
        self.closing.set()
        super().close()
"""


@pytest.fixture(autouse=True)
def _own_envs(tmp_path):
    (tmp_path / "plant.py").write_text(OWN_ENVS)


def stored_run(path, **settings):
    folder = RunFolder(path)
    path.mkdir()
    folder.save(Run(Settings(**settings), [Row(10, 1, 10.0, 1.0)], [10.0]), lambda _: None)
    return folder


def test_help_does_not_import_ray(run):
    result = run("train", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "--stop-return" in result.stdout) == (0, True)
    assert "<bool>" not in result.stdout
    assert imported & {"typer", "ray", "torch"} == {"typer"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algo a2c", "--algo"),
        ("--max-steps 0", "--max-steps"),
        ("--stop-return nan", "--stop-return is nan"),
        ("--colour", "--colour"),
        ("--serving fast", "one of multi, off-policy, part-off-policy, simple"),
        ("--serving plant:Missing", "has no attribute 'Missing'"),
        ("--serving plant:Plant --env CartPole-v1", "Leave out --env"),
        ("--resume nowhere", "no run to resume"),
        ("--out first --algo dqn", "has --algo ppo, not dqn"),
        ("--resume first/checkpoint --out second", "holds another run"),
        ("--out foreign", "not a checkpoint of `external-env train`"),
        pytest.param("--env Nope-v0", "`Nope` doesn't exist", marks=pytest.mark.slow),
        pytest.param("--algo dqn --env Pendulum-v1", "needs a Discrete", marks=pytest.mark.slow),
        pytest.param("--out plant.py", "Cannot write to", marks=pytest.mark.slow),
    ],
)
def test_bad_arguments_get_one_line_and_leave_nothing(
    command, request, tmp_path, arguments, message
):
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("private_ray")
    stored_run(tmp_path / "first")
    stored_run(tmp_path / "second")
    (tmp_path / "foreign" / "checkpoint").mkdir(parents=True)
    assert_one_line(command("train", *arguments.split()), message)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_dead_cluster_address_is_refused_at_once(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run("train", "--ray-address", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert_one_line(result, "No Ray cluster answers at '127.0.0.1:")


def test_a_run_from_a_later_release_is_refused(command, tmp_path):
    folder = stored_run(tmp_path / "run")
    (folder.checkpoint / "external_env_run.json").write_text('{"format_version": 99}')
    assert_one_line(command("train", "--out", "run"), "Upgrade external-env")


def test_a_save_that_is_cut_short_keeps_the_last_checkpoint(tmp_path):
    folder = stored_run(tmp_path / "run", seed=5)

    def full_disk(path):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        folder.save(Run(Settings(seed=6)), full_disk)
    folder.checkpoint.rename(tmp_path / "run" / "checkpoint.previous")  # As a kill in mid-swap.
    assert RunFolder.containing(folder.path).read().settings.seed == 5


@pytest.mark.slow
@pytest.mark.extended("old")
def test_a_run_is_saved_and_resumed(run, tmp_path, home, api_stack, private_ray):
    out = tmp_path / "my $run [1]"
    arguments = "train", "--out", out, "--json", "--stop-return"
    first = run(*arguments, 500, "--max-steps", 800, "--stack", api_stack, "--serving", "multi")
    missed = json.loads(first.stdout)
    assert (first.returncode, missed["reached"]) == (1, False)
    assert "mean return" in first.stderr
    assert "WARNING" not in first.stderr.upper()

    second = run(*arguments, 40)
    reached = json.loads(second.stdout)
    assert (second.returncode, reached["reached"]) == (0, True)
    assert 800 <= missed["steps"] < reached["steps"] < 16_000
    assert reached["mean_return"] >= 40
    with (out / "metrics.csv").open() as file:
        steps = [int(row["steps"]) for row in csv.DictReader(file)]
    assert steps == sorted(set(steps))
    assert {missed["steps"], reached["steps"]} <= set(steps)
    assert (out / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert list(home.iterdir()) == []

    algo = Algorithm.from_checkpoint(reached["checkpoint"])
    assert algo.train()["training_iteration"] == len(steps)
    algo.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "stopped_by"), [("Plant", 0, "serving_finished"), ("Crashing", 3, "error")]
)
def test_your_own_env_is_trained_until_it_stops(command, private_ray, name, status, stopped_by):
    result = command("train", "--algo", "pg", "--serving", f"plant:{name}", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["stopped_by"]) == (status, stopped_by)
    assert (report["reached"], report["mean_return"]) == (None, 7)
    assert RunFolder.containing(Path(report["checkpoint"])).read().history[-1].steps >= 400
    assert ("valve [stuck]" in result.stderr) == (status == 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("serving", "sign_of_life"), [("off-policy", "steps"), ("plant:Silent", "starting")]
)
@pytest.mark.extended("plant:Silent-starting")
def test_ctrl_c_saves(spawn, tmp_path, serving, sign_of_life):
    process = spawn("train", "--serving", serving, "--max-steps", 10**9, "--out", "run")
    assert any(sign_of_life in line for line in process.stderr)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to Ray's daemons too.
    stdout, stderr = process.communicate()
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert RunFolder(tmp_path / "run").read().describe() in stdout


@pytest.mark.slow
@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("run-*.zip")), ids=lambda path: path.stem)
@pytest.mark.extended("run-v2-ppo-new")
def test_runs_stored_by_earlier_releases_go_on(command, private_ray, tmp_path, sample):
    shutil.unpack_archive(sample, tmp_path / "old")
    before = RunFolder(tmp_path / "old").read().history
    result = command(
        "train", "--resume", "old", "--out", "new", "--max-steps", before[-1].steps + 1
    )
    assert result.returncode == 0
    assert RunFolder(tmp_path / "new").read().history[:-1] == before
    assert RunFolder(tmp_path / "old").read().history == before


@pytest.mark.slow
def test_a_given_cluster_is_used_and_left_running(run, private_ray):
    access = {k: v for k, v in gcs_server().environ().items() if "TOKEN" in k or "OSX" in k}
    jobs = len(ray._private.state.jobs())
    address = ray.get_runtime_context().gcs_address
    assert run("train", "--max-steps", 1, "--ray-address", address, **access).returncode == 0
    assert len(ray._private.state.jobs()) == jobs + 1


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_runners_feed_an_aggregator(run):
    options = "--algo impala --runners 1 --aggregators 1 --max-steps 2000 --json"
    result = run("train", *options.split())
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["steps"] >= 2000


def test_aggregators_need_an_algorithm_that_has_them(command):
    assert_one_line(
        command("train", "--aggregators", "1"), "--aggregators is for --algo appo or impala"
    )
