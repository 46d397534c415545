"""Settings and fixtures for the whole suite, beside those of our own pytest plugin."""

import os

# A test that starts Ray without the private_ray fixture must fail, not reach for the network.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# The networks here are tiny, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gc
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from external_env._process.garbage import collect_garbage_less_often

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("tests.helpers")

# The quick profile draws the same examples on every run. Choose with --hypothesis-profile.
_untimed = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", _untimed, max_examples=15, derandomize=True)
settings.register_profile(
    "thorough", _untimed, max_examples=200, derandomize=False, print_blob=True
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--learning-seed", type=int, default=0, help="the learning tests' seed")
    parser.addoption("--no-extended", action="store_true", help="leave out the long variants")
    parser.addoption("--toolchains", action="store_true", help="also what needs C++, .NET or Node")
    parser.addoption("--whole-matrix", action="store_true", help="every known-answer case")


def pytest_configure():
    collect_garbage_less_often()


def pytest_collection_modifyitems(config, items):
    def is_extended(item):
        mark = item.get_closest_marker("extended")
        return mark and (not mark.args or item.callspec.id in mark.args)

    def is_left_out(item):
        if item.get_closest_marker("toolchain") and not config.getoption("--toolchains"):
            return True
        return config.getoption("--no-extended") and is_extended(item)

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    gc.freeze()  # What has been imported by now stays.


@pytest.fixture
def learning_seed(request):
    return request.config.getoption("--learning-seed")


@pytest.fixture
def build_algo(private_ray):
    """Builds an algorithm from a config, and stops it after the test."""
    from external_env.testing._rig import build_quickly

    with ExitStack() as algos:

        def build(config):
            algo = build_quickly(config.build_algo)
            algos.callback(algo.stop)
            return algo

        yield build


@pytest.fixture
def in_thread():
    """Calls a function on a new thread and returns its future. A daemon, so no test can hang."""

    def submit(function, *args, **kwargs):
        future = Future()

        def call():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future

    return submit


@pytest.fixture(autouse=True)
def _no_serving_thread_is_left():
    before = set(threading.enumerate())
    yield
    left = [t.name for t in set(threading.enumerate()) - before if "external-env" in t.name]
    assert not left
