"""The pytest plugin. It imports nothing of weight until a test asks for one of its fixtures."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest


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
