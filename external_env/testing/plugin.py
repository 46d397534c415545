"""The pytest plugin. It imports nothing of weight until a test asks for one of its fixtures."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

GATE_METRIC = "gate_metric"


@pytest.fixture(scope="session")
def private_ray() -> Iterator[None]:
    """A Ray on loopback for the whole session, with room for a few remote runners."""
    from external_env import rllib

    with rllib.private_ray(num_cpus=8):
        yield


@pytest.fixture(params=["new", "old"])
def api_stack(request: pytest.FixtureRequest) -> str:
    """Runs the test once for each of RLlib's API stacks."""
    return str(request.param)


@pytest.fixture
def make_rig(api_stack: str) -> Iterator[Callable[..., Any]]:
    """``make_rig(env, **options)`` is a ``Rig`` on each stack in turn, closed after the test."""
    from external_env.testing import Rig

    with ExitStack() as rigs:
        yield lambda env, **options: rigs.enter_context(Rig(env, api_stack, **options))


@pytest.fixture
def gate_metric(request: pytest.FixtureRequest) -> Callable[..., None]:
    """``gate_metric(name, value, rel=0.05, abs=0)`` reports a number to ``external-env gate``.

    The gate finds a regression if the candidate's value differs from the baseline's by more than
    ``abs``, and by more than the share ``rel``. Outside the gate, the number is only noted.
    """
    names = set()

    def report(name: str, value: float, *, rel: float | None = None, abs: float = 0.0) -> None:
        rel = (0.0 if abs else 1e-6) if rel is None else rel
        numbers = {"value": float(value), "rel": float(rel), "abs": float(abs)}
        if not all(map(math.isfinite, numbers.values())) or min(rel, abs) < 0:
            raise ValueError(
                f"gate_metric({name!r}) needs finite numbers and no negative tolerance."
            )
        if name in names:
            raise ValueError(
                f"This test has reported {name!r} already. Give each number its own name."
            )
        names.add(name)
        request.node.user_properties.append((GATE_METRIC, (str(name), numbers)))

    return report
