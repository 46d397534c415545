"""The collector on one thread, as a server uses it. A call may bring many steps at once."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import external_env as ee
from external_env._core import buffer
from external_env._core.batching import BatchSize, Unit
from external_env._core.policy import FunctionPolicy
from external_env._core.records import Call, Observations, PolicyOutput
from external_env._spaces.layout import join
from external_env.env import state_of
from tests.core.sampling import (
    ONE_EPISODE,
    ONE_STEP,
    Echo,
    ListRecorder,
    attach,
    log_episode,
    raising,
    steps_of,
)
from tests.helpers import NUMBER, collector_of, passive_env


def submit(env, episode_id, number):
    call = state_of(env).calls.observed("get_action", episode_id, [number])
    assert collector_of(env).submit(call) is None
    return call


def log_steps(env, episode_id, numbers):
    layouts, ids = state_of(env).calls.arguments(None).layouts, (episode_id,) * len(numbers)
    output = PolicyOutput([np.array(numbers)], -np.float64(numbers), 5)
    values = join([layouts.observation.batch([n]) for n in numbers])
    call = Call("log_steps", ids, [Observations(ids, layouts, values, output=output)])
    collector_of(env).log(call, [10.0 * n for n in numbers])


def test_requests_that_were_submitted_together_are_served_together_on_this_thread():
    env, echo = passive_env(), Echo()
    collector, _ = collector_of(env), attach(env, echo)
    calls = [submit(env, env.start_episode(name), n) for n, name in enumerate("ab")]
    collector.serve_waiting()
    assert echo.heard == []  # No batch is expected yet.
    with collector.expecting(ONE_STEP):
        collector.serve_waiting()
    assert echo.heard == ["compute a, b"]
    assert [state_of(env).calls.actions(call) for call in calls] == [{"a": 0}, {"b": 1}]


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_provisional_action_is_chosen_but_makes_no_step(is_stateful):
    env, echo = passive_env(), Echo(is_stateful=is_stateful)
    call = submit(env, env.start_episode("a"), 3)
    call.is_provisional, sampler = True, attach(env, echo)
    log_episode(env, "b")
    sampler.sample(ONE_EPISODE)
    assert state_of(env).calls.actions(call) == {"a": 3}
    assert echo.heard[:2] == ["compute a", "rollback a" if is_stateful else "observe b"]
    env.log_action("a", [1], 2, action_logp=-1)
    env.end_episode("a", [0])
    (part,) = sampler.sample(ONE_EPISODE)
    assert (part.episode.id, part.length, part.episode.length) == ("a", 1, 1)


def test_steps_that_come_in_one_call_keep_their_own_values_and_each_count_towards_the_backlog():
    env = passive_env()
    collector, sampler = collector_of(env), attach(env)
    assert collector.takes_many_steps
    log_steps(env, env.start_episode("a"), [0, 1])
    log_steps(env, "a", [2, 3, 1])
    env.end_episode("a", [9])
    assert (collector.backlog, collector.count_untaken()) == (6, 5)
    (part,) = sampler.sample(ONE_EPISODE)
    assert [(s.observation, s.action, s.logp, s.version, s.reward) for s in steps_of(part)] == [
        (n, n, -n, 5, 10 * n) for n in (0, 1, 2, 3, 1)
    ]
    assert collector.backlog == 0


def test_logged_steps_share_a_pass_only_as_far_as_the_batch_needs_them():
    env, echo = passive_env(), Echo()
    sampler = attach(env, echo)
    for name, numbers in ("a", [0, 1]), ("b", [0, 1]), ("c", [0, 1, 2]), ("d", [0]):
        log_steps(env, env.start_episode(name), numbers)
    sampler.sample(BatchSize(4, Unit.STEPS))
    passes = [each for each in echo.heard if each.startswith("observe")]
    assert (passes, collector_of(env).backlog) == (["observe a, b", "observe c"], 1)


def test_a_stateful_policy_takes_one_step_at_a_time():
    env = passive_env()
    assert not collector_of(env).takes_many_steps
    attach(env, Echo(is_stateful=True))
    assert not collector_of(env).takes_many_steps


def test_a_function_can_be_the_policy():
    env = passive_env()
    sampler = attach(env, FunctionPolicy(lambda each: [each.values[0][:, 0].astype(int) + 1]))
    with collector_of(env).expecting(ONE_EPISODE):
        assert env.get_action(env.start_episode("a"), [2]) == 3
        env.end_episode("a", [0])
    (step,) = steps_of(*sampler.take(ONE_EPISODE))
    assert (step.version, np.isnan(step.logp)) == (0, True)


def test_outputs_can_be_joined_and_split_again():
    rows = [
        PolicyOutput([np.array([1.0])], np.array([-1.0]), 7, [np.array([1.5])]),
        PolicyOutput([np.array([0.5])], np.array([-2.0]), 7),
    ]
    joined = PolicyOutput.join(rows)
    joined.extras = {"value": np.array([3, 4])}
    assert PolicyOutput.join(rows[:1]) is rows[0]
    assert (joined.logp.tolist(), joined.logp.dtype) == ([-1, -2], np.float64)
    np.testing.assert_equal(joined.unclipped, [[1.5, 0.5]])
    last = joined.rows(1, 2)
    np.testing.assert_equal(
        [last.actions, last.logp, last.version, last.unclipped, last.extras],
        [[np.array([0.5])], np.array([-2]), 7, [np.array([0.5])], {"value": np.array([4])}],
    )
    assert PolicyOutput(joined.actions, -3.0).rows(0, 1).logp == -3


def test_a_caller_serves_whatever_is_queued_before_its_own_request():
    env, echo = passive_env(), Echo()
    attach(env, echo)
    log_steps(env, env.start_episode("a"), [0])
    with collector_of(env).expecting(ONE_EPISODE):
        assert env.get_action(env.start_episode("b"), [2]) == 2
        env.end_episode("b", [0])
        assert echo.heard[-1] == "commit last b, end b"
    assert echo.heard[:3] == ["observe a", "commit a", "compute b"]


def test_an_end_behind_other_work_is_left_to_the_sampler():
    env, echo = passive_env(), Echo()
    attach(env, echo)
    with collector_of(env).expecting(ONE_EPISODE):
        log_episode(env, "a")
    assert echo.heard == []


def test_an_episode_is_stale_once_the_weights_have_changed_under_it():
    env = passive_env()
    sampler, states = attach(env), collector_of(env).episodes.open
    with collector_of(env).expecting(ONE_EPISODE):
        env.get_action(env.start_episode("old"), [0])
        sampler.note_new_weights()
        env.get_actions({env.start_episode("new"): [0], "old": [1]})
    assert [sampler.is_stale(states[name]) for name in ("old", "new")] == [True, False]
    assert collector_of(env).count_untaken() == 1


def test_what_a_client_drew_before_clipping_is_stored_beside_its_action():
    env = passive_env(Box(0, 1, (1,)))
    call = state_of(env).calls.logged(env.start_episode("a"), [0], [1], -1.0)
    call.observations[0].output.unclipped = [np.float32([[1.5]])]
    collector_of(env).log(call)
    env.end_episode("a", [0])
    (part,) = attach(env).sample(ONE_EPISODE)
    columns = part.fragments[0].columns
    assert (columns[buffer.ACTION, 0][0], columns[buffer.UNCLIPPED, 0][0]) == (1, 1.5)


def test_the_end_of_an_episode_is_the_last_thing_that_a_pass_sees():
    env, echo = passive_env(), Echo()
    log_episode(env, "a")
    log_episode(env, "b", 9)
    attach(env, echo).sample(BatchSize(10, Unit.STEPS))
    assert echo.heard[0] == "observe a, last a"


def test_submitting_a_request_never_runs_the_policy():
    env = passive_env()
    attach(env)
    with collector_of(env).expecting(ONE_STEP):
        assert not submit(env, env.start_episode("a"), 0).is_done


def test_no_action_is_chosen_while_the_recorder_is_behind_unless_the_env_has_closed():
    env, echo = passive_env(), Echo()
    collector, recorder, sampler = collector_of(env), ListRecorder(env, 1), attach(env, echo)
    log_episode(env, "a", 2)
    with collector.expecting(ONE_EPISODE):
        collector.serve_waiting()
        assert echo.heard == []
    recorder.close = raising(ee.RecordingFailed())
    collector.close("it was stopped")
    assert len(steps_of(*sampler.sample(ONE_EPISODE))) == 2


@pytest.mark.parametrize("has_many_agents", [False, True])
@pytest.mark.parametrize("max_backlog", [1, 100])
def test_a_logged_action_is_refused_at_once_while_an_action_is_awaited(
    has_many_agents, max_backlog
):
    kind = ee.ExternalMultiAgentEnv if has_many_agents else ee.ExternalEnv
    env, value = (
        kind(NUMBER, NUMBER, max_backlog=max_backlog),
        {"x": [0]} if has_many_agents else [0],
    )
    collector_of(env).submit(
        state_of(env).calls.observed("get_action", env.start_episode("a"), value)
    )
    with pytest.raises(ee.EpisodeBusy) as raised:
        env.log_action("a", value, value)
    assert str(raised.value) == (
        "log_action(episode 'a'): another thread is waiting for an action in this episode. Let "
        "that call return first, or give each thread its own episode."
    )


def test_a_server_can_report_on_an_env_that_nothing_samples_yet():
    env = ee.ExternalMultiAgentEnv(NUMBER, NUMBER)
    for name in "ab":
        env.log_action(env.start_episode(name), {"x": [0]}, {"x": [0]})
    collector = collector_of(env)
    assert [each.serial for each in collector.episodes.open.values()] == [0, 1]
    env.end_episode("a", {"x": [1]})
    assert (collector.count_untaken(), collector.recording.steps_written) == (1, 0)


def test_an_action_is_not_chosen_while_no_batch_is_expected():
    env = passive_env()
    sampler = attach(env)
    assert not sampler.gather(ONE_STEP, 0)
    call = submit(env, env.start_episode("a"), 0)
    collector_of(env).serve_waiting()
    assert not call.is_done


def test_only_the_latest_results_of_untrained_episodes_are_kept():
    env = passive_env()
    for n in range(1001):
        log_episode(env, n, training_enabled=False)
    log_episode(env, "trained")
    (sampler := attach(env)).sample(ONE_EPISODE)
    count, results = sampler.take_untrained()
    assert (count, len(results)) == (1001, 1000)
