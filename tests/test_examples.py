import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from external_env.testing import check_serving_env
from external_env.testing._report import REPLAY_RULES


@pytest.fixture(scope="module")
def dispatch():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dispatch.py"))


@pytest.mark.slow
def test_the_dispatch_env_conforms(dispatch):
    def make():
        return dispatch["DispatchServing"]({"shifts_on_the_rule": 1})

    report = check_serving_env(make, timeout_s=60)
    # The env takes no seed, its rule passes no probabilities, and there is no score.
    others = {
        each.rule: each.status.value for each in report.results if each.status.value != "passed"
    }
    assert others == dict.fromkeys(
        [*REPLAY_RULES, "logp-matches", "returns-match-score"], "not exercised"
    ), str(report)


@pytest.mark.slow
@pytest.mark.extended
def test_the_learned_dispatcher_beats_the_rule(private_ray, dispatch, learning_seed):
    rule, policy = dispatch["compare"](learning_seed)
    print(f"dispatch, seed {learning_seed}: rule {rule:.2f}, policy {policy:.2f}")
    assert policy < 0.7 * rule


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.extended
def test_the_tutorial_goes_from_sumo_to_a_policy_that_beats_the_rule(run, tmp_path, learning_seed):
    """It runs the tutorial's own commands, with fewer steps and episodes."""
    root = Path(__file__).parents[1]
    for file in root.glob("examples/junction.*"):
        shutil.copy(file, tmp_path)
    tutorial = (root / "docs/tutorial.md").read_text()
    shorter = {
        "check": ["--steps", "300", "--timeout", "4"],
        "train": ["--max-steps", "6000", "--seed", learning_seed],
        "evaluate": ["--episodes", "10", "--json"],
        "export": [],
    }
    printed = {}
    for name, *arguments in map(shlex.split, re.findall(r"^external-env (.*)", tutorial, re.M)):
        if name in shorter:
            printed[name] = result = run(name, *arguments, *shorter[name])
            assert result.returncode == 0, result.stdout + result.stderr
    assert printed.keys() == shorter.keys()
    assert json.loads(printed["evaluate"].stdout)["difference"]["low"] > 0
    (program,) = re.findall(r"^```python\n(.*?)^```", tutorial, re.M | re.S)
    code = f"import sys; sys.modules.update(ray=None, torch=None)\n{program}"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [
        b"1",
        b"0",
    ]
