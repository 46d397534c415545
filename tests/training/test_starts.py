"""What a run needs to start, and what a resumed one starts with."""

import subprocess
import sys

import numpy as np
import pytest

from external_env.rllib.algorithms.transitions import ArrayBuffer
from external_env.training import train

pytestmark = pytest.mark.slow

COUNTS_STARTS = """
import sys
from external_env._ray import private
from external_env.training import train

start = private._start
private._start = lambda *given: (print("started"), start(*given))
for number, options in enumerate({}):
    for steps in 1, 1001:
        train(**options, max_steps=steps, out=f"{{sys.argv[1]}}/{{number}}")
        print("trained")
"""


def output_of(folder, *runs):
    command = [sys.executable, "-c", COUNTS_STARTS.format(runs), str(folder)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_a_run_without_actors_starts_no_ray(tmp_path):
    runs = [{"algo": "ppo", "stack": "new"}, {"algo": "dqn", "stack": "old"}]
    assert output_of(tmp_path, *runs) == ["trained"] * 4


def test_an_env_that_asks_for_ray_gets_a_private_one(tmp_path):
    run = {"serving": "tests.training.plants:AsksRay"}
    assert output_of(tmp_path, run) == ["started", "trained"] * 2


def test_a_resumed_run_goes_on_with_its_replay_buffer(private_ray, api_stack, tmp_path):
    def stored():
        buffer = ArrayBuffer({"capacity": 10**6, "alpha": 0}, 1, seed=0)
        count = buffer.load(file := tmp_path / "checkpoint/replay_buffer.npz")
        with np.load(file) as columns:
            return count, columns["0/obs"]

    options = {"serving": "tests.training.plants:Tank", "algo": "dqn", "stack": api_stack}
    first = train(**options, max_steps=600, out=tmp_path)["steps"]
    count, seen = stored()
    assert count == first
    second = train(resume=tmp_path, max_steps=first + 1)["steps"]
    count, seen_later = stored()
    assert first < count == second
    np.testing.assert_array_equal(seen_later[:first], seen)
