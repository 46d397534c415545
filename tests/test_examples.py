import runpy
from pathlib import Path

import pytest

from external_env.testing import check_serving_env


@pytest.fixture(scope="module")
def dispatch():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dispatch.py"))


def test_the_dispatch_env_conforms(dispatch):
    def make():
        return dispatch["DispatchServing"]({"shifts_on_the_rule": 1})

    report = check_serving_env(make, timeout_s=60)
    assert {result.status.value for result in report.results} == {"passed"}, str(report)


@pytest.mark.slow
def test_the_learned_dispatcher_beats_the_rule(private_ray, dispatch, learning_seed):
    rule, policy = dispatch["compare"](learning_seed)
    print(f"dispatch, seed {learning_seed}: rule {rule:.2f}, policy {policy:.2f}")
    assert policy < 0.7 * rule
