"""The broker and the sampler together, on real threads, with no RLlib behind them."""

import _thread
import signal
import threading
import time

import pytest

import external_env as ee
from external_env.core.batching import Quota, Unit
from external_env.core.intake import Call
from external_env.core.records import Choice, Chooser, End, Ending, Exit, Turn
from external_env.core.sampler import Sampler
from external_env.core.tap import watcher_of_new_envs
from tests.helpers import (
    PATIENCE_S,
    Script,
    broker_of,
    passive_env,
    play,
    serving_threads,
    wait_until,
    wait_until_queued,
    wait_until_slowed,
)

ONE_STEP, ONE_EPISODE = Quota(1, Unit.STEPS), Quota(1, Unit.EPISODES)


class Echo:
    """A consumer that answers observation ``[n]`` with action ``n``, and notes what it is told."""

    def __init__(self, before_deciding=lambda: None):
        self.told = []
        self._before_deciding = before_deciding

    def decide(self, turns):
        self._note("decide", turns)
        self._before_deciding()
        return [t.logged or Choice(int(t.observation[0]), Chooser.POLICY) for t in turns]

    def conclude(self, exit_):
        self._note("conclude", [exit_])

    def confirm(self, events):
        self._note("confirm", events)

    def retract(self, event):
        self._note("retract", [event])

    def keeps(self, episode):
        return episode.training_enabled

    def _note(self, what, events):
        kinds = {Turn: "", Exit: "exit ", End: "end "}
        names = [kinds[type(event)] + event.episode.id for event in events]
        self.told.append(f"{what} {', '.join(names)}".strip())


def attach(env, consumer=None):
    return Sampler(env._attach_sampler(), consumer or Echo())


def observations(chunks):
    return [[int(step.observation[0]) for step in chunk.steps] for chunk in chunks]


def log_episode(env, episode_id, length=1, **start_options):
    env.start_episode(episode_id, **start_options)
    for t in range(length):
        env.log_action(episode_id, [t], 0, action_logp=-1)
    env.end_episode(episode_id, [length])


def is_asleep(env):
    return bool(broker_of(env)._has_work._waiters)


def test_a_loop_is_served_on_a_named_daemon_until_it_returns():
    threads = []

    def loop(env):
        threads.append(threading.current_thread())
        play(env, [1, 2, 4], truncated=True)

    sampler = attach(Script(loop))
    assert observations(sampler.sample(Quota(2, Unit.STEPS))) == [[0, 1]]
    (rest,) = sampler.sample(Quota(2, Unit.STEPS))
    (step,) = rest.steps
    assert (step.choice.action, step.reward, step.ending) == (2, 4, Ending.TRUNCATED)
    assert step.next_observation == [3]
    assert (rest.summary.length, rest.summary.total_reward) == (3, 7)
    with pytest.raises(ee.ServingFinished, match=r"no more steps: run\(\) has returned\.$"):
        sampler.sample(ONE_STEP)
    threads[0].join(PATIENCE_S)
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
    with pytest.raises(ee.ConfigurationError, match=r"^This Script is already .* on each call\.$"):
        attach(env)
    assert broker_of(env)._thread is None


def test_close_waits_for_the_loop_but_not_for_ever():
    release = threading.Event()
    env = Script(lambda env: (release.wait(), time.sleep(0.05)))
    attach(env)
    assert not broker_of(env).close(patience_s=0.01)
    release.set()
    assert broker_of(env).close(PATIENCE_S)
    assert serving_threads() == []


def test_a_loop_can_close_its_own_env():
    closed = []
    attach(Script(lambda env: closed.append(broker_of(env).close(PATIENCE_S))))
    wait_until(lambda: closed and not serving_threads())
    assert closed == [True]


def test_only_requests_that_wait_side_by_side_share_a_forward_pass(in_thread):
    env, echo = passive_env(), Echo()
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
    (chunk,) = attach(env, echo).sample(ONE_EPISODE)
    assert (both.result(PATIENCE_S), single.result(PATIENCE_S)) == ({"a": 1, "b": 2}, 3)
    assert chunk.steps[0].choice.chooser is Chooser.CALLER
    assert echo.told == [
        *("decide a, b, c", "confirm a, b, c", "decide d", "confirm d", "decide e", "confirm e"),
        *("conclude exit d", "confirm exit d, end d"),
    ]


def test_a_request_given_up_in_mid_pass_is_retracted_alone(in_thread):
    env, asking = passive_env(), []
    for n, episode_id in enumerate("abc"):
        asking.append(in_thread(env.get_action, env.start_episode(episode_id), [n]))
        wait_until_queued(env, n + 1)
    broker = broker_of(env)
    echo = Echo(lambda: broker.time_out(broker._queue[1]))
    sampling = in_thread(attach(env, echo).sample, ONE_STEP)
    assert [asking[0].result(PATIENCE_S), asking[2].result(PATIENCE_S)] == [0, 2]
    assert type(asking[1].exception(PATIENCE_S)) is ee.ActionTimeout
    env.close()
    assert type(sampling.exception(PATIENCE_S)) is ee.ServingFinished
    assert echo.told[:3] == ["decide a, b, c", "retract b", "confirm a, c"]


def raising(*errors):
    left = list(errors)

    def raise_next():
        if left:
            raise left.pop(0)

    return raise_next


def test_a_policys_error_reaches_both_sides_but_ctrl_c_only_the_trainer(in_thread):
    env, cause = passive_env(), KeyError("w")
    echo = Echo(raising(KeyboardInterrupt(), cause))
    asking, sampler = in_thread(env.get_action, env.start_episode("a"), [0]), attach(env, echo)
    with pytest.raises(KeyboardInterrupt):
        sampler.sample(ONE_STEP)
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 'a', .* KeyError: 'w'$") as raised:
        sampler.sample(ONE_STEP)
    callers = asking.exception(PATIENCE_S)
    assert str(callers) == "get_action(episode 'a'): the policy raised KeyError: 'w'"
    assert [raised.value.__cause__, callers.__cause__] == [cause, cause]
    assert echo.told == ["decide a", "retract a"] * 2


def test_a_logged_step_is_tried_again_after_an_error():
    env, echo = passive_env(), Echo(raising(KeyError()))
    log_episode(env, "a")
    sampler = attach(env, echo)
    with pytest.raises(ee.PolicyFailed):
        sampler.sample(ONE_STEP)
    (chunk,) = sampler.sample(ONE_STEP)
    assert chunk.steps[0].choice.logp == -1
    assert echo.told[:4] == ["decide a", "retract a", "decide a", "confirm a"]


def test_untrained_and_stepless_episodes_make_no_chunk(in_thread):
    env = passive_env()
    log_episode(env, "held out", 2, training_enabled=False)
    env.log_action(env.start_episode("abandoned"), [0], 0)
    for episode_id, trains in ("untrained", False), ("trained", True):
        env.log_action(env.start_episode(episode_id, trains), [5], 0)
    asking = in_thread(env.get_actions, {"untrained": [1], "trained": [1]})
    sampler = attach(env)
    assert observations(sampler.sample(ONE_STEP)) == [[5]]
    asking.result(PATIENCE_S)
    env.close()
    assert [(c.episode.id, c.steps) for c in sampler.sample(ONE_STEP)] == [("trained", ())]
    with pytest.raises(ee.EnvClosed):
        env.start_episode()


def test_a_time_out_keeps_the_steps_for_the_next_sample():
    env = passive_env()
    log_episode(env, "a")
    sampler = attach(env)
    assert sampler.sample(Quota(2, Unit.STEPS), timeout_s=0.05) == []
    log_episode(env, "b")
    assert observations(sampler.sample(Quota(2, Unit.STEPS), PATIENCE_S)) == [[0], [0]]


def test_a_time_out_comes_even_while_there_is_work():
    env, now = passive_env(), [0.0]
    broker_of(env).clock = lambda: now[0]
    log_episode(env, "a", 5)
    echo = Echo(lambda: now.__setitem__(0, now[0] + 1))
    assert attach(env, echo).sample(ONE_EPISODE, timeout_s=2) == []
    assert echo.told.count("decide a") == 2


def test_a_sleeping_sampler_wakes_for_work_and_for_an_expiry(in_thread):
    env, echo = passive_env(episode_timeout_s=0.05), Echo()
    frozen, broker = threading.Event(), broker_of(env)
    frozen.set()  # However slowly these calls run, none comes too late.
    start = time.monotonic()
    broker.clock = lambda: start if frozen.is_set() else time.monotonic()
    sampling = in_thread(attach(env, echo).sample, ONE_EPISODE)
    wait_until(lambda: is_asleep(env))
    env.start_episode("a")
    assert [env.get_action("a", [n]) for n in (1, 2)] == [1, 2]
    wait_until(lambda: is_asleep(env))
    frozen.clear()
    (chunk,) = sampling.result(PATIENCE_S)
    assert (observations([chunk]), chunk.summary.ending) == ([[1]], Ending.TRUNCATED)


def test_an_episode_is_idle_again_from_the_moment_that_its_request_is_given_up():
    env, now = passive_env(action_timeout_s=0.01, episode_timeout_s=10), [0.0]
    broker_of(env).clock = lambda: now[0]
    with pytest.raises(ee.ActionTimeout):
        env.get_action(env.start_episode("a"), [0])
    now[0] = 10.0
    with pytest.raises(ee.EpisodeEnded):
        env.log_action("a", [0], 0)


def test_slowed_producers_go_on_as_room_is_made_and_do_not_time_out(in_thread):
    env, now = passive_env(max_backlog=2, episode_timeout_s=10), [0.0]
    broker_of(env).clock = lambda: now[0]
    log_episode(env, "a")
    slowed = [in_thread(log_episode, env, episode_id) for episode_id in "bc"]
    wait_until_slowed(env, 2)
    wait_until_queued(env, 2)
    now[0] = 100.0
    chunks = attach(env).sample(Quota(3, Unit.EPISODES))
    assert [future.result(PATIENCE_S) for future in slowed] == [None, None]
    assert {(c.episode.id, c.summary.ending) for c in chunks} == {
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
    assert str(asking.exception(PATIENCE_S)) == "get_action(episode 'a'): the env was closed."
    (chunk,) = attach(env).sample(ONE_EPISODE)
    assert (observations([chunk]), chunk.steps[0].truncated) == ([[0]], True)
    with pytest.raises(ee.EnvClosed):
        env.log_action("a", [0], 42)  # Rather than a warning.


def test_a_watcher_sees_the_calls_of_envs_built_under_it():
    seen = []

    def watcher(method, args, kwargs):
        seen.append((method.__name__, args[1:], kwargs))
        return method(*args, **kwargs)

    token = watcher_of_new_envs.set(watcher)
    watched = passive_env()
    watcher_of_new_envs.reset(token)
    assert passive_env().start_episode(episode_id="unseen") == "unseen"
    assert watched.start_episode("a", training_enabled=False) == "a"
    assert seen == [("start_episode", ("a",), {"training_enabled": False})]


def test_a_nudge_gets_the_sampler_out_with_its_steps_kept(in_thread):
    env = passive_env()
    log_episode(env, "a")
    sampler = attach(env)
    gathering = in_thread(sampler.gather, Quota(2, Unit.STEPS))
    wait_until(lambda: is_asleep(env))
    broker_of(env).nudge()
    assert gathering.result(PATIENCE_S) is False
    assert observations(sampler.sample(ONE_STEP)) == [[0]]


def test_an_episode_can_be_abandoned_unless_an_action_is_awaited_in_it():
    env, call, settled = passive_env(max_backlog=1), Call("call", "a"), []
    broker = broker_of(env)
    broker.slows_callers = False
    env.start_episode("a")
    for t in range(2):
        env.log_action("a", [t], 0)
    assert (broker.has_room, broker.backlog) == (False, 2)
    request = broker.submit([(call, {None: [2]})], lambda: settled.append(True))
    broker.abandon(call, "was left")
    assert ("a" in broker.open_episodes, len(broker.open_episodes), settled) == (True, 1, [])
    broker.time_out(request)
    broker.abandon(call, "was left")
    with pytest.raises(ee.EpisodeEnded, match="this episode was left"):
        env.log_returns("a", 1)
    (chunk,) = attach(env).sample(ONE_EPISODE)
    assert (observations([chunk]), chunk.steps[0].truncated, settled) == ([[0]], True, [True])


def test_a_witness_hears_every_step_and_may_refuse_calls(in_thread):
    heard, refusals = [], []

    class Witness:
        def admit(self):
            if refusals:
                raise refusals.pop()

        def note(self, events):
            heard.extend(step.index for e in events for step in getattr(e, "released", ()))

        def close(self):
            heard.append("closed")

    env = passive_env()
    broker_of(env).witness = Witness()
    sampling = in_thread(attach(env).sample, ONE_EPISODE)
    play(env, [1, 2])
    refusals.append(ee.RecordingFailed())
    with pytest.raises(ee.RecordingFailed):
        env.start_episode()
    sampling.result(PATIENCE_S)
    env.close()
    assert heard == [0, 1, "closed", "closed"]


def test_a_signal_that_another_thread_caught_gets_a_sleeping_sampler_up(in_thread):
    """Python runs the handler on the main thread, but does not wake that from a wait."""
    env = passive_env()
    sampler = attach(env)

    def interrupt():
        wait_until(lambda: broker_of(env)._has_work._waiters)
        _thread.interrupt_main(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        in_thread(interrupt)
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            sampler.sample(ONE_STEP, timeout_s=PATIENCE_S)
        assert time.monotonic() - started < PATIENCE_S
    finally:
        signal.signal(signal.SIGUSR1, before)
