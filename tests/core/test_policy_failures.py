"""What becomes of the callers, their episodes and the trainer when the policy raises."""

import pytest
from gymnasium import spaces

import external_env as ee
from external_env._core.batching import BatchSize, Unit
from tests.core.sampling import ONE_EPISODE, ONE_STEP, Echo, attach, log_episode, raising, steps_of
from tests.helpers import LONG_WAIT_S, collector_of, passive_env, wait_until_queued


def test_a_policys_error_reaches_both_sides_but_ctrl_c_only_the_trainer(in_thread):
    env, cause = passive_env(), KeyError("w")
    echo = Echo(raising(KeyboardInterrupt(), cause), is_stateful=True)
    asking, sampler = in_thread(env.get_action, env.start_episode("a"), [0]), attach(env, echo)
    with pytest.raises(KeyboardInterrupt):
        sampler.sample(ONE_STEP)
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 'a', .* KeyError: 'w'$") as raised:
        sampler.sample(ONE_STEP)
    callers = asking.exception(LONG_WAIT_S)
    assert str(callers) == "get_action(episode 'a'): the policy raised KeyError: 'w'"
    assert [raised.value.__cause__, callers.__cause__] == [cause, cause]
    assert echo.heard == ["compute a", "rollback a"] * 2


def test_a_logged_step_is_tried_again_after_an_error():
    env, echo = passive_env(), Echo(raising(KeyError()))
    env.log_action(env.start_episode("a"), [0], 0, action_logp=-1)
    sampler = attach(env, echo)
    with pytest.raises(ee.PolicyFailed):
        sampler.sample(ONE_STEP)
    env.end_episode("a", [1])
    (part,) = sampler.sample(ONE_STEP)
    assert steps_of(part)[0].logp == -1
    assert echo.heard[:4] == ["observe a", "rollback a", "observe a", "commit a"]


class OnlyKnownCategories(Echo):
    def choose(self, rows):
        return (0 * self.look_up(rows)).astype(int)

    def observe(self, events):
        for event in events:
            self.look_up(event.observation[0]) if event.observation else None

    def look_up(self, rows):
        return spaces.flatten(spaces.Discrete(3), rows.max()).sum() * rows


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_an_observation_that_the_policy_cannot_take_fails_its_own_episode_alone(in_thread, caplog):
    env, policy = passive_env(observation_space=spaces.Discrete(3)), OnlyKnownCategories()
    asking = []
    for episode_id, observation in ("bad", 3), ("good", 2):
        asking.append(in_thread(env.get_action, env.start_episode(episode_id), observation))
        wait_until_queued(env, len(asking))
    sampling = in_thread(attach(env, policy).sample, ONE_EPISODE)
    assert type(asking[0].exception(LONG_WAIT_S)) is ee.PolicyFailed
    assert asking[1].result(LONG_WAIT_S) == 0
    env.get_action("bad", 1)
    env.get_action("bad", 1)
    env.log_action("bad", 3, 0)
    with pytest.raises(ee.PolicyFailed, match=r"in episode 'bad', .* outside its space\. End it"):
        env.get_action("bad", 1)
    env.end_episode("bad", 1)
    env.end_episode("good", 0)
    assert [part.episode.id for part in sampling.result(LONG_WAIT_S)] == ["good"]
    assert "Episode 'bad' is not trained on" in caplog.text
    assert "forget bad" in policy.heard


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_a_policy_that_fails_in_every_episode_is_reported_to_the_trainer():
    env = passive_env(observation_space=spaces.Discrete(3))
    for n in range(100):
        env.log_action(env.start_episode(n), 3, 0)
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 99, "):
        attach(env, OnlyKnownCategories()).sample(ONE_STEP)


class FailsOn(Echo):
    """Cannot take the observation ``[13]``."""

    cause = KeyError("unlucky")

    def choose(self, rows):
        if 13 in rows:
            raise self.cause
        return super().choose(rows)

    def observe(self, events):
        super().observe(events)
        if any(13 in event.observation[0] for event in events if event.observation):
            raise self.cause


def test_a_logged_step_that_fails_twice_costs_its_own_episode_and_no_other(caplog):
    env, policy = passive_env(), FailsOn()
    for episode_id, numbers in ("bad", [0, 1, 2]), ("good", [0]), ("bad", [13]), ("good", [1]):
        if episode_id not in collector_of(env).episodes.open:
            env.start_episode(episode_id)
        for n in numbers:
            env.log_action(episode_id, [n], 0)
    env.end_episode("good", [2])
    env.end_episode("bad", [3])
    sampler = attach(env, policy)
    with pytest.raises(ee.PolicyFailed) as raised:
        sampler.sample(ONE_EPISODE)
    assert str(raised.value) == "In episode 'bad', the policy raised KeyError: 'unlucky'"
    assert (raised.value.episode_id, raised.value.__cause__) == ("bad", policy.cause)
    (part,) = sampler.sample(ONE_EPISODE)
    assert (part.episode.id, [step.observation for step in steps_of(part)]) == ("good", [0, 1])
    assert caplog.messages == [
        "Episode 'bad' is not trained on: the policy raised KeyError: 'unlucky'."
    ]
    env.close()
    with pytest.raises(ee.ServingFinished):
        sampler.sample(ONE_STEP)
    assert "observe last bad" not in policy.heard
    assert (collector_of(env).batcher.num_discarded, sampler.take_untrained()) == (2, (0, []))


def test_of_two_requests_in_one_pass_only_the_one_that_fails_is_refused(in_thread):
    env, asking = passive_env(), []
    for episode_id, number in ("good", 2), ("bad", 13):
        asking.append(in_thread(env.get_action, env.start_episode(episode_id), [number]))
        wait_until_queued(env, len(asking))
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 'bad', "):
        attach(env, FailsOn()).sample(ONE_STEP)
    assert asking[0].result(LONG_WAIT_S) == 2
    assert type(asking[1].exception(LONG_WAIT_S)) is ee.PolicyFailed


def test_an_error_on_a_callers_thread_reaches_the_trainer_once():
    env = passive_env()
    collector, sampler = collector_of(env), attach(env, FailsOn())
    with collector.expecting(ONE_STEP), pytest.raises(ee.PolicyFailed, match=r"^get_action"):
        env.get_action(env.start_episode("a"), [13])
    log_episode(env, "b")
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 'a', "):
        sampler.sample(ONE_STEP)
    assert [part.episode.id for part in sampler.sample(ONE_STEP)] == ["b"]


def test_ctrl_c_on_a_callers_thread_leaves_its_episode_free_for_the_next_call():
    env = passive_env()
    attach(env, Echo(raising(KeyboardInterrupt())))
    with collector_of(env).expecting(ONE_STEP):
        with pytest.raises(KeyboardInterrupt):
            env.get_action(env.start_episode("a"), [1])
        assert env.get_action("a", [2]) == 2


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_one_good_episode_starts_the_count_of_failures_anew():
    env = passive_env(observation_space=spaces.Discrete(3))
    for n in range(200):
        env.log_action(env.start_episode(n), 1 if n == 99 else 3, 0)
        env.end_episode(n, 0)
    sampler = attach(env, OnlyKnownCategories())
    assert [part.episode.id for part in sampler.sample(ONE_EPISODE)] == [99]
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 199, the policy raised \w+Error: "):
        sampler.sample(ONE_EPISODE)


def test_ctrl_c_while_a_caller_waits_takes_its_request_out_of_the_queue(monkeypatch):
    env = passive_env()
    monkeypatch.setattr(
        collector_of(env), "_wait_until_done", lambda *_: raising(KeyboardInterrupt())()
    )
    with pytest.raises(KeyboardInterrupt):
        env.get_action(env.start_episode("a"), [1])
    assert collector_of(env).backlog == 0
    env.log_action("a", [1], 0)


@pytest.mark.parametrize("count", [2, 3])
def test_logged_steps_that_fail_together_are_tried_one_by_one(count):
    env, policy = passive_env(), FailsOn()
    for episode_id in range(count):
        env.log_action(env.start_episode(episode_id), [13 if episode_id == 1 else 0], 0)
    with pytest.raises(ee.PolicyFailed, match=r"^In episode 1, "):
        attach(env, policy).sample(BatchSize(9, Unit.STEPS))
    assert policy.heard[2:6] == ["observe 0", "commit 0", "observe 1", "rollback 1"]


@pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning")
def test_the_trainer_does_not_hear_of_callers_faults_and_their_steps_are_counted_as_dropped():
    env = passive_env(observation_space=spaces.Discrete(3))
    for name in "ab":
        env.start_episode(name)
        for observation in 0, 1, 2, 3:
            env.log_action(name, observation, 0)
    env.start_episode("c")
    for _ in range(10):
        env.log_action("c", 1, 0)
    (part,) = attach(env, OnlyKnownCategories()).sample(BatchSize(9, Unit.STEPS))
    assert (part.episode.id, collector_of(env).batcher.num_discarded) == ("c", 4)


def test_ctrl_c_just_before_a_caller_runs_the_policy_leaves_the_policy_free(monkeypatch):
    env = passive_env()
    attach(env)
    collector = collector_of(env)
    with collector.expecting(ONE_STEP):
        monkeypatch.setattr(collector, "_serve_here", lambda *_: raising(KeyboardInterrupt())())
        with pytest.raises(KeyboardInterrupt):
            env.get_action(env.start_episode("a"), [1])
        monkeypatch.undo()
        assert env.get_action("a", [2]) == 2
