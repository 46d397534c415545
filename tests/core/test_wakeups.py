"""A sleeping sampler is woken when it has something to do. It does not rely on its own alarm."""

import pytest

import external_env as ee
from external_env._core import collector
from tests.core.sampling import ONE_STEP, Echo, attach, raising
from tests.helpers import LONG_WAIT_S, collector_of, passive_env, wait_until


@pytest.fixture
def asleep(monkeypatch, in_thread):
    """Returns an env with the open episode "a", and the future of a sampler that waits for it."""
    monkeypatch.setattr(collector, "_LONGEST_SLEEP_S", 10 * LONG_WAIT_S)
    env = passive_env()

    def start(policy):
        sampling = in_thread(attach(env, policy).sample, ONE_STEP)
        env.start_episode("a")
        wait_until(lambda: collector_of(env)._has_work._waiters)
        return env, sampling

    yield start
    env.close()


@pytest.mark.parametrize("is_stateful", [False, True])
def test_it_wakes_for_a_request_that_it_must_serve_and_for_a_full_batch(asleep, is_stateful):
    env, sampling = asleep(Echo(is_stateful=is_stateful))
    assert [env.get_action("a", [n]) for n in (1, 2)] == [1, 2]
    assert len(sampling.result(LONG_WAIT_S)) == 1


def test_it_wakes_for_an_error_on_a_callers_thread(asleep):
    env, sampling = asleep(Echo(raising(KeyError())))
    with pytest.raises(ee.PolicyFailed):
        env.get_action("a", [1])
    assert type(sampling.exception(LONG_WAIT_S)) is ee.PolicyFailed


def test_it_wakes_for_a_close_that_comes_while_a_caller_runs_the_policy(asleep):
    def close():
        env.close()
        wait_until(lambda: collector_of(env)._has_work._waiters)

    env, sampling = asleep(Echo(close))
    with pytest.raises(ee.EnvClosed):
        env.get_action("a", [1])
    assert type(sampling.exception(LONG_WAIT_S)) is ee.ServingFinished
