"""The collector and the sampler together, on real threads, with no RLlib behind them."""

import _thread
import signal
import threading
import time

import pytest

import external_env as ee
from external_env._core.batching import BatchSize, Unit
from external_env._core.hooks import hook_of_new_envs
from external_env._core.records import NO_VERSION, Ending
from external_env.env import state_of
from tests.core.sampling import (
    ONE_EPISODE,
    ONE_STEP,
    Echo,
    ListRecorder,
    attach,
    log_episode,
    steps_of,
)
from tests.helpers import (
    LONG_WAIT_S,
    Script,
    collector_of,
    passive_env,
    play,
    serving_threads,
    set_clock,
    wait_until,
    wait_until_queued,
    wait_until_slowed,
)


def observations(parts):
    return [[step.observation for step in steps_of(part)] for part in parts]


def is_asleep(env):
    return bool(collector_of(env)._has_work._waiters)


def test_a_loop_is_served_on_a_named_daemon_until_it_returns():
    threads = []

    def loop(env):
        threads.append(threading.current_thread())
        play(env, [1, 2, 4], truncated=True)

    sampler = attach(Script(loop))
    assert observations(sampler.sample(BatchSize(2, Unit.STEPS))) == [[0, 1]]
    (rest,) = sampler.sample(BatchSize(2, Unit.STEPS))
    (step,) = steps_of(rest)
    assert (step.action, step.reward, step.ending) == (2, 4, Ending.TRUNCATED)
    assert step.next_observation == 3
    assert (rest.episode.length, rest.episode.total_reward) == (3, 7)
    with pytest.raises(ee.ServingFinished, match=r"no more steps: run\(\) has returned\.$"):
        sampler.sample(ONE_STEP)
    threads[0].join(LONG_WAIT_S)
    assert (threads[0].name, threads[0].daemon) == ("external-env: Script", True)


def test_an_error_in_the_loop_is_the_cause():
    cause = OSError("valve stuck")

    def loop(env):
        raise cause

    env = Script(loop)
    with pytest.raises(ee.ServingFailed, match=r"^run\(\) raised OSError: valve stuck$") as raised:
        attach(env).sample(ONE_STEP)
    env.close()
    assert raised.value.__cause__ is cause


def test_an_env_has_one_sampler_and_a_closed_one_starts_no_loop():
    env = Script(lambda env: pytest.fail("the loop was started"))
    env.close()
    attach(env)
    with pytest.raises(ee.ConfigurationError, match=r"^This env is already .* on each call\.$"):
        attach(env)
    assert state_of(env)._thread is None


def test_close_waits_for_the_loop_but_not_for_ever():
    release = threading.Event()
    env = Script(lambda env: (release.wait(), time.sleep(0.05)))
    attach(env)
    assert not state_of(env).close(timeout_s=0.01)
    release.set()
    assert state_of(env).close(LONG_WAIT_S)
    assert serving_threads() == []


def test_a_loop_can_close_its_own_env():
    closed = []
    attach(Script(lambda env: closed.append(state_of(env).close(LONG_WAIT_S))))
    wait_until(lambda: closed and not serving_threads())
    assert closed == [True]


def test_only_requests_that_wait_side_by_side_share_a_forward_pass(in_thread):
    env, echo = passive_env(), Echo(is_stateful=True)
    for episode_id in "abcde":
        env.start_episode(episode_id)
    both = in_thread(env.get_actions, {"a": [1], "b": [2]})
    wait_until_queued(env, 1)
    single = in_thread(env.get_action, "c", [3])
    wait_until_queued(env, 2)
    env.log_action("d", [0], 0)
    in_thread(env.get_action, "e", [0])
    wait_until_queued(env, 4)
    env.end_episode("d", [1])
    (part,) = attach(env, echo).sample(ONE_EPISODE)
    assert (both.result(LONG_WAIT_S), single.result(LONG_WAIT_S)) == ({"a": 1, "b": 2}, 3)
    assert part.fragments[0].columns["version"][0] == NO_VERSION
    assert echo.heard == [
        *("compute a, b, c", "commit a, b, c", "observe d", "commit d", "compute e", "commit e"),
        *("observe last d", "commit last d, end d"),
    ]


def test_a_request_given_up_in_mid_pass_is_rolled_back_alone(in_thread):
    env, asking = passive_env(), []
    for n, episode_id in enumerate("abc"):
        asking.append(in_thread(env.get_action, env.start_episode(episode_id), [n]))
        wait_until_queued(env, n + 1)
    collector = collector_of(env)
    echo = Echo(lambda: collector.time_out(collector._queue[1]), is_stateful=True)
    sampling = in_thread(attach(env, echo).sample, ONE_STEP)
    assert [asking[0].result(LONG_WAIT_S), asking[2].result(LONG_WAIT_S)] == [0, 2]
    assert type(asking[1].exception(LONG_WAIT_S)) is ee.ActionTimeout
    env.close()
    assert type(sampling.exception(LONG_WAIT_S)) is ee.ServingFinished
    assert echo.heard[:3] == ["compute a, b, c", "rollback b", "commit a, c"]


def test_untrained_and_stepless_episodes_make_no_part(in_thread):
    env = passive_env()
    log_episode(env, "held out", 2, training_enabled=False)
    env.log_action(env.start_episode("abandoned"), [0], 0)
    for episode_id, trains in ("untrained", False), ("trained", True):
        env.log_action(env.start_episode(episode_id, trains), [5], 0)
    asking = in_thread(env.get_actions, {"untrained": [1], "trained": [1]})
    sampler = attach(env)
    assert observations(sampler.sample(ONE_STEP)) == [[5]]
    asking.result(LONG_WAIT_S)
    env.close()
    assert [(c.episode.id, c.fragments) for c in sampler.sample(ONE_STEP)] == [("trained", [])]
    with pytest.raises(ee.EnvClosed):
        env.start_episode()


def test_a_time_out_keeps_the_steps_for_the_next_sample():
    env = passive_env()
    log_episode(env, "a")
    sampler = attach(env)
    assert sampler.sample(BatchSize(2, Unit.STEPS), timeout_s=0.05) == []
    log_episode(env, "b")
    assert observations(sampler.sample(BatchSize(2, Unit.STEPS), LONG_WAIT_S)) == [[0], [0]]


def test_a_time_out_comes_even_while_there_is_work():
    env, now = passive_env(), [0.0]
    set_clock(env, lambda: now[0])
    log_episode(env, "a", 5)
    echo = Echo(lambda: now.__setitem__(0, now[0] + 1), is_stateful=True)
    assert attach(env, echo).sample(ONE_EPISODE, timeout_s=2) == []
    assert echo.heard.count("observe a") == 2


def test_a_sleeping_sampler_wakes_for_work_and_for_an_expiry(in_thread):
    env, echo = passive_env(episode_timeout_s=0.05), Echo()
    frozen = threading.Event()
    frozen.set()  # However slowly these calls run, none comes too late.
    start = time.monotonic()
    set_clock(env, lambda: start if frozen.is_set() else time.monotonic())
    sampling = in_thread(attach(env, echo).sample, ONE_EPISODE)
    wait_until(lambda: is_asleep(env))
    env.start_episode("a")
    assert [env.get_action("a", [n]) for n in (1, 2)] == [1, 2]
    wait_until(lambda: is_asleep(env))
    frozen.clear()
    (part,) = sampling.result(LONG_WAIT_S)
    assert (observations([part]), part.episode.ending) == ([[1]], Ending.TRUNCATED)


def test_an_episode_is_idle_again_from_the_moment_that_its_request_is_given_up():
    env, now = passive_env(action_timeout_s=0.01, episode_timeout_s=10), [0.0]
    set_clock(env, lambda: now[0])
    with pytest.raises(ee.ActionTimeout):
        env.get_action(env.start_episode("a"), [0])
    now[0] = 10.0
    with pytest.raises(ee.EpisodeEnded):
        env.log_action("a", [0], 0)


def test_slowed_producers_go_on_as_room_is_made_and_do_not_time_out(in_thread):
    env, now = passive_env(max_backlog=2, episode_timeout_s=10), [0.0]
    set_clock(env, lambda: now[0])
    log_episode(env, "a")
    slowed = [in_thread(log_episode, env, episode_id) for episode_id in "bc"]
    wait_until_slowed(env, 2)
    wait_until_queued(env, 2)
    now[0] = 100.0
    parts = attach(env).sample(BatchSize(3, Unit.EPISODES))
    assert [future.result(LONG_WAIT_S) for future in slowed] == [None, None]
    assert {(c.episode.id, c.episode.ending) for c in parts} == {
        (episode_id, Ending.TERMINATED) for episode_id in "abc"
    }


def test_close_hands_over_the_backlog_and_truncates_what_is_open(in_thread):
    env = passive_env()
    env.start_episode("a")
    for t in range(2):
        env.log_action("a", [t], 0)
    asking = in_thread(env.get_action, "a", [2])
    wait_until_queued(env, 3)
    env.close()
    assert str(asking.exception(LONG_WAIT_S)) == "get_action(episode 'a'): the env was closed."
    (part,) = attach(env).sample(ONE_EPISODE)
    assert (observations([part]), steps_of(part)[0].ending) == ([[0]], Ending.TRUNCATED)
    with pytest.raises(ee.EnvClosed):
        env.log_action("a", [0], 42)  # Rather than a warning.


def test_a_hook_sees_the_calls_of_envs_built_under_it():
    seen = []

    class Hook:
        def on_call(self, name, arguments, make, has_many_agents):
            seen.append((name, arguments, has_many_agents))
            return make(**arguments)

    token = hook_of_new_envs.set(Hook())
    hooked = passive_env()
    hook_of_new_envs.reset(token)
    assert passive_env().start_episode(episode_id="unseen") == "unseen"
    assert hooked.start_episode("a", training_enabled=False) == "a"
    assert seen == [("start_episode", {"episode_id": "a", "training_enabled": False}, False)]


def test_an_interruption_gets_the_sampler_out_with_its_steps_kept(in_thread):
    env = passive_env()
    log_episode(env, "a")
    sampler = attach(env)
    gathering = in_thread(sampler.gather, BatchSize(2, Unit.STEPS))
    wait_until(lambda: is_asleep(env))
    collector_of(env).interrupt()
    assert gathering.result(LONG_WAIT_S) is False
    assert observations(sampler.sample(ONE_STEP)) == [[0]]


def test_an_episode_can_be_abandoned_unless_an_action_is_awaited_in_it():
    env, settled = passive_env(max_backlog=1), []
    collector = collector_of(env)
    collector.slows_callers = False
    env.start_episode("a")
    for t in range(2):
        env.log_action("a", [t], 0)
    assert (collector.has_room, collector.backlog) == (False, 2)
    request = state_of(env).calls.observed("get_action", "a", [2])
    request.on_done = lambda: settled.append(True)
    collector.submit(request)
    collector.abandon("a", "was left")
    assert (list(collector.episodes.open), settled) == (["a"], [])
    collector.time_out(request)
    collector.abandon("a", "was left")
    with pytest.raises(ee.EpisodeEnded, match="this episode was left"):
        env.log_returns("a", 1)
    (part,) = attach(env).sample(ONE_EPISODE)
    assert (observations([part]), settled) == ([[0]], [True])
    assert steps_of(part)[0].ending is Ending.TRUNCATED


@pytest.mark.parametrize(
    "call",
    [
        lambda env: env.start_episode(),
        lambda env: env.get_action("a", [0]),
        lambda env: env.log_action("a", [0], 0),
        lambda env: env.log_returns("a", 1),
        lambda env: env.end_episode("a", [0]),
    ],
)
def test_a_recorder_gets_every_step_and_may_refuse_calls(in_thread, call):
    env = passive_env()
    recorder = ListRecorder(env, steps_per_file=100)
    sampling = in_thread(attach(env).sample, ONE_EPISODE)
    env.start_episode("a")
    play(env, [1, 2])
    recorder.refusals.append(ee.RecordingFailed())
    with pytest.raises(ee.RecordingFailed):
        call(env)
    sampling.result(LONG_WAIT_S)
    assert (recorder.written, recorder.wakes) == ([], 0)
    env.close()
    assert recorder.written == [0, 1]


def test_callers_wait_for_a_slow_recorder_only_once_three_files_are_due(in_thread):
    env = passive_env()
    recorder = ListRecorder(env, steps_per_file=2)
    logging = in_thread(log_episode, env, "a", 8)
    wait_until_slowed(env)
    assert (collector_of(env).backlog, recorder.wakes) == (6, 5)
    collector_of(env).flush_recorder()
    logging.result(LONG_WAIT_S)
    env.close()
    assert recorder.written == list(range(8))


def test_a_stateless_policy_runs_on_the_callers_thread_and_a_stateful_one_does_not(in_thread):
    for is_stateful in False, True:
        env, threads = passive_env(), []
        echo = Echo(lambda own=threads: own.append(threading.get_ident()), is_stateful=is_stateful)
        sampling = in_thread(attach(env, echo).sample, ONE_EPISODE)
        wait_until(lambda env=env: is_asleep(env))
        play(env, [1])
        sampling.result(LONG_WAIT_S)
        assert (threads == [threading.get_ident()]) != is_stateful


def test_the_results_of_untrained_episodes_are_taken_once():
    env = passive_env()
    log_episode(env, "held out", 2, training_enabled=False)
    log_episode(env, "trained")
    sampler = attach(env)
    sampler.sample(ONE_EPISODE)
    assert [sampler.take_untrained() for _ in range(2)] == [(1, [(2, 0)]), (0, [])]


def test_a_signal_that_another_thread_caught_gets_a_sleeping_sampler_up(in_thread):
    """Python runs the handler on the main thread, but does not wake that from a wait."""
    env = passive_env()
    sampler = attach(env)

    def interrupt():
        wait_until(lambda: collector_of(env)._has_work._waiters)
        _thread.interrupt_main(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        in_thread(interrupt)
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            sampler.sample(ONE_STEP, timeout_s=LONG_WAIT_S)
        assert time.monotonic() - started < LONG_WAIT_S
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_slowed_caller_hears_of_the_close_under_its_own_name(in_thread):
    env = passive_env(max_backlog=1)
    env.log_action(env.start_episode("a"), [0], 0)
    ending = in_thread(env.end_episode, "a", [1])
    wait_until_slowed(env)
    env.close()
    assert str(ending.exception(LONG_WAIT_S)) == "end_episode(episode 'a'): the env was closed."


def test_a_request_waits_for_as_long_as_its_timeout():
    env = passive_env(action_timeout_s=0.05)
    started = time.monotonic()
    with pytest.raises(ee.ActionTimeout):
        env.get_action(env.start_episode(), [0])
    assert time.monotonic() - started > 0.049


@pytest.mark.parametrize("call", [("get_action", [0]), ("log_returns", 1.0)])
def test_any_call_notices_that_its_episode_has_timed_out(call):
    env, now = passive_env(episode_timeout_s=1, action_timeout_s=0.01), [0]
    set_clock(env, lambda: now[0])
    env.start_episode("a")
    now[0] = 1
    with pytest.raises(ee.EpisodeEnded):
        getattr(env, call[0])("a", call[1])
