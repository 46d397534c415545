"""Nothing hangs, and an episode can go on after a time-out or a policy's error."""

import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from mock_envs import (
    CrashingEnv,
    MockEnv,
    MockPolicy,
    MockRLModule,
    NaNRewardEnv,
    WrongShapeEnv,
)
from serving_adapters import SimpleServing
from tests.helpers import (
    LONG_WAIT_S,
    Script,
    all_steps,
    collector_of,
    passive_env,
    play,
    serving_threads,
    set_clock,
    transitions,
    wait_until,
    wait_until_queued,
)


@pytest.fixture
def hooked_policy(api_stack):
    """Makes a random policy that calls ``hook(observation)`` before each forward pass."""

    def make(hook):
        class Module(MockRLModule):
            def _forward(self, batch, **kwargs):
                hook(batch["obs"][0].item())
                return super()._forward(batch)

        class Policy(MockPolicy):
            def compute_actions(self, obs_batch, *args, **kwargs):
                hook(obs_batch[0].item())
                return super().compute_actions(obs_batch)

        return Module if api_stack == "new" else Policy

    return make


def raises_once_on(bad_observation, error):
    errors = [error]

    def hook(observation):
        if observation == bad_observation and errors:
            raise errors.pop()

    return hook


def test_a_policy_that_raises_makes_sample_raise_and_the_loop_end(make_rig):
    rig = make_rig(SimpleServing(MockEnv(25)), policy="bad")
    with pytest.raises(ee.PolicyFailed, match="RuntimeError: intentional policy failure"):
        rig.sample()
    wait_until(lambda: not serving_threads())
    with pytest.raises(ee.ServingFailed, match="intentional policy failure"):
        rig.sample()


@pytest.mark.parametrize("bad_turn", [0, 1])
def test_both_sides_get_the_policys_error_and_can_go_on(make_rig, hooked_policy, bad_turn):
    cause, seen = KeyError("bad weights"), []

    def loop(env):
        episode = env.start_episode()
        for t in range(2):
            if t == bad_turn:
                with pytest.raises(ee.PolicyFailed, match=r"get_action.*bad weights") as raised:
                    env.get_action(episode, [99])
                seen.append(raised.value.__cause__)
            env.get_action(episode, [t])
            env.log_returns(episode, t + 1)
        env.end_episode(episode, [2])

    rig = make_rig(Script(loop), policy=hooked_policy(raises_once_on(99, cause)))
    with pytest.raises(ee.PolicyFailed) as raised:
        rig.sample()
    assert transitions(all_steps(rig)) == [(0, 1, 1), (1, 2, 2)]
    assert [raised.value.__cause__, *seen] == [cause, cause]


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyError(), ee.PolicyFailed), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_logged_step_outlives_a_failed_sample(make_rig, hooked_policy, error, raised):
    env = passive_env()
    episode = env.start_episode()
    for t in range(3):
        env.log_action(episode, [t], 0)
    env.end_episode(episode, [3])
    rig = make_rig(env, policy=hooked_policy(raises_once_on(2, error)), fragment_length=3)
    with pytest.raises(raised):
        rig.sample()
    assert transitions(rig.sample()) == [(0, 0, 1), (1, 0, 2), (2, 0, 3)]


def test_ctrl_c_in_the_trainer_leaves_the_caller_waiting(make_rig, hooked_policy):
    policy = hooked_policy(raises_once_on(1, KeyboardInterrupt()))
    rig = make_rig(Script(lambda env: play(env, [1, 2])), policy=policy)
    with pytest.raises(KeyboardInterrupt):
        rig.sample()
    assert transitions(all_steps(rig)) == [(0, 1, 1), (1, 2, 2)]


def test_a_nan_action_never_reaches_the_caller(make_rig, api_stack):
    nan = np.full((1, 1), np.nan, np.float32)

    class Module(MockRLModule):
        def _forward(self, batch, **kwargs):
            return {"actions": nan}

    class Policy(MockPolicy):
        def compute_actions(self, *args, **kwargs):
            return nan, [], {}

    env = Script(lambda env: play(env, [1]), spaces.Box(-1, 1, (1,)))
    with pytest.raises(ee.PolicyFailed, match="the policy's action holds NaN"):
        make_rig(env, policy=Module if api_stack == "new" else Policy).sample()


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (CrashingEnv, RuntimeError),
        (NaNRewardEnv, ee.InvalidReward),
        (WrongShapeEnv, ee.InvalidObservation),
    ],
)
def test_an_error_in_the_loop_is_the_cause_of_every_later_sample(make_rig, faulty, cause):
    rig = make_rig(SimpleServing(faulty(25, good_steps=45)))
    assert len(rig.sample()) == 40
    for _ in range(2):
        with pytest.raises(ee.ServingFailed, match=rf"run\(\) raised {cause.__name__}") as raised:
            rig.sample()
        assert type(raised.value.__cause__) is cause


def test_a_loop_that_exits_does_not_hang_the_trainer(make_rig):
    with pytest.raises(ee.ServingFailed, match="SystemExit: 3"):
        make_rig(Script(lambda env: sys.exit(3))).sample()


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_when_the_loop_returns_the_rest_is_handed_over(make_rig, mode):
    def loop(env):
        play(env, [1, 2, 3])
        unfinished = env.start_episode()
        for t in 10, 11:
            env.get_action(unfinished, [t])
            env.log_returns(unfinished, t)

    rig = make_rig(Script(loop), batch_mode=mode, fragment_length=3)
    assert len(rig.sample()) == 3
    (last,) = rig.sample()
    assert (transitions([last]), last.truncated) == ([(10, 10, 11)], True)
    with pytest.raises(ee.ServingFinished, match=r"run\(\) has returned"):
        rig.sample()
    with pytest.raises(ee.EnvClosed, match=r"run\(\) has returned"):
        rig.env.start_episode()


def test_close_wakes_the_trainer(make_rig, in_thread):
    rig = make_rig(passive_env())
    sampling = in_thread(rig.sample)
    wait_until(lambda: collector_of(rig.env)._has_work._waiters)
    assert serving_threads() == []
    rig.env.close()
    assert type(sampling.exception(LONG_WAIT_S)) is ee.ServingFinished


def test_stop_ends_the_loop(make_rig):
    rig = make_rig(SimpleServing(MockEnv(25)))
    rig.sample()
    rig.runner.stop()
    assert serving_threads() == []


def test_stop_ends_the_loop_of_a_subclass_whose_close_knows_nothing_of_ours(make_rig):
    class Ported(SimpleServing):
        def close(self):
            self.is_shut_down = True

    rig = make_rig(Ported(MockEnv(25)))
    rig.sample()
    rig.runner.stop()
    assert (rig.env.is_shut_down, serving_threads()) == (True, [])


def test_the_loop_may_close_its_own_env(make_rig):
    def loop(env):
        play(env, [1])
        env.close()

    assert len(all_steps(make_rig(Script(loop)))) == 1


def test_close_warns_of_a_loop_that_does_not_end(make_rig, monkeypatch):
    monkeypatch.setattr("external_env.env._CLOSE_TIMEOUT_S", 0.01)
    release = threading.Event()
    rig = make_rig(Script(lambda env: (play(env, [1]), release.wait())), fragment_length=1)
    rig.sample()
    with pytest.warns(ee.ExternalEnvWarning, match=r"Script.run\(\) is still going"):
        rig.env.close()
    release.set()
    wait_until(lambda: not serving_threads())


@pytest.mark.parametrize("during_the_forward_pass", [False, True])
def test_after_a_time_out_the_episode_is_as_before(
    make_rig, hooked_policy, in_thread, during_the_forward_pass
):
    env = passive_env()
    episode = env.start_episode()
    env.log_action(episode, [0], 0)
    env.log_returns(episode, 1, {"a": 1, "b": 1})
    asking = in_thread(env.get_action, episode, [99])
    wait_until_queued(env, 2)

    def time_out_and_go_on(observation=99):
        if observation == 99:
            env.log_returns(episode, 2, {"b": 2})
            collector_of(env).time_out(collector_of(env)._queue[-1])  # As the caller's timer would.
            assert type(asking.exception(LONG_WAIT_S)) is ee.ActionTimeout
            env.log_returns(episode, 4)
            env.log_action(episode, [1], 3)
            env.end_episode(episode, [2])

    if not during_the_forward_pass:
        time_out_and_go_on()
    steps = make_rig(env, policy=hooked_policy(time_out_and_go_on), fragment_length=2).sample()
    assert transitions(steps) == [(0, 7, 1), (1, 0, 2)]
    assert [(step.action, step.info) for step in steps] == [(0, {"a": 1, "b": 2}), (3, {})]


def test_a_slow_policy_does_not_hold_the_caller_past_its_time_out(
    make_rig, hooked_policy, in_thread
):
    env, release = passive_env(action_timeout_s=0.2), threading.Event()
    rig = make_rig(env, policy=hooked_policy(lambda _: release.wait()), fragment_length=1)
    sampling = in_thread(rig.sample)
    episode = env.start_episode()
    with pytest.raises(ee.ActionTimeout):
        env.get_action(episode, [99])
    release.set()
    env.log_action(episode, [0], 2)
    env.end_episode(episode, [1])
    assert transitions(sampling.result(LONG_WAIT_S)) == [(0, 0, 1)]


def test_an_abandoned_episode_is_truncated_while_the_trainer_waits(make_rig):
    env = passive_env(episode_timeout_s=0.05)
    set_clock(env, lambda: 0.0)  # However slowly these calls run, none comes too late.
    episode = env.start_episode()
    for t in range(3):
        env.log_action(episode, [t], 0)
        env.log_returns(episode, 1)
    times = iter([0.0] * 5)
    set_clock(env, lambda: next(times, 1.0))
    steps = make_rig(env, batch_mode="complete_episodes", fragment_length=1).sample()
    assert transitions(steps) == [(0, 1, 1), (1, 1, 2)]
    assert [(step.terminated, step.truncated) for step in steps] == [(False, False), (False, True)]
    with pytest.raises(ee.EpisodeEnded, match=r"truncated after episode_timeout_s=0.05"):
        env.get_action(episode, [3])
