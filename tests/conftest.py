"""Runs the command as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium import spaces

from external_env import ExternalEnv
from tests.helpers import creator
from tests.offline.flips import STATE

COMMAND = str(Path(sys.executable).with_name("external-env"))


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def spawn(tmp_path, home):
    """Starts the installed command in an empty folder, with an empty home."""
    processes = []

    def start(*arguments, **variables):
        process = subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"HOME": str(home)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def run(spawn):
    def finish(*arguments, **variables):
        process = spawn(*arguments, **variables)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return finish


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Does what `run` does, but in this process, which has imported torch and Ray already."""
    from external_env import cli  # Only here, since the gate's environments lack typer.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def finish(*arguments):
        capfd.readouterr()
        status = cli.run(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    yield finish
    for name, module in sys.modules.copy().items():
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def checkpoint(build_algo, tmp_path):
    """Saves an untrained policy that is far from uniform. Returns the folder and the algorithm."""

    from external_env.gate.checks._targets import fix_weights

    def save(config, action_space=None, observation_space=STATE):
        env = action_space or spaces.Discrete(2), observation_space
        algo = build_algo(config.environment(creator(lambda: ExternalEnv(*env))))
        fix_weights(algo)
        folder = tmp_path / f"checkpoint {len(list(tmp_path.iterdir()))}"
        algo.save(str(folder))
        return folder, algo

    return save
