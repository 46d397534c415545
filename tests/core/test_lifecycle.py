"""The episode table's rules and its clock, which the calls show only in part."""

import numpy as np
import pytest
from gymnasium import spaces

from external_env import EpisodeBusy, EpisodeEnded, TooManyEpisodes, UnknownEpisode
from external_env._core.lifecycle import EpisodeTable
from external_env._core.records import Call, Ending, Observations, PolicyOutput
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.env import state_of
from tests.core.sampling import ONE_EPISODE, attach, steps_of
from tests.helpers import NUMBER, collector_of, passive_env, set_clock

SPACES = Spaces.single(spaces.Discrete(2), NUMBER)


def call(*ids):
    rows = [np.zeros((len(ids), 1))]
    return Call("call", ids, [Observations(ids, SPACES.layouts[ONLY_AGENT], rows)])


def request(table, *ids):
    table.request(waiting := call(*ids))
    return waiting


class Table(EpisodeTable):
    def __init__(self, **options):
        super().__init__(SPACES, clock=lambda: self.now, **options)
        self.now = 1


@pytest.fixture
def table():
    """Episode "a" started at time 1, and times out after 10."""
    table = Table(max_concurrent=2, timeout_s=10)
    table.start("a", True)
    return table


def answered(env, observation):
    """Returns a request for episode "a" that waits, and a function that answers it."""
    waiting, collector = state_of(env).calls.observed("call", "a", observation), collector_of(env)
    collector.submit(waiting)

    def respond():
        waiting.observations[0].output = PolicyOutput([np.array([1])])
        collector.respond(waiting)

    return waiting, respond


def test_each_observation_completes_the_step_before_it():
    env, now = passive_env(), [1]
    set_clock(env, lambda: now[0])
    env.log_action(env.start_episode("a"), [0], 0)
    env.log_returns("a", 1.0, {"x": 1})
    env.log_returns("a", 2.0, {"y": 2})
    env.log_action("a", [1], 1)
    env.log_action("a", [2], 0)
    env.log_returns("a", 4.0)
    now[0] = 5
    env.end_episode("a", [3])
    (part,) = attach(env).sample(ONE_EPISODE)
    assert [
        (s.t, s.observation, s.action, s.reward, s.info, s.next_observation, s.ending)
        for s in steps_of(part)
    ] == [
        (0, 0, 0, 3, {"x": 1, "y": 2}, 1, None),
        (1, 1, 1, 0, {}, 2, None),
        (2, 2, 0, 4, {}, 3, Ending.TERMINATED),
    ]
    episode = part.episode
    assert (episode.length, episode.total_reward, episode.seconds) == (3, 7, 4)
    assert (episode.id, episode.training_enabled, episode.ending) == ("a", True, Ending.TERMINATED)


def test_an_episode_without_an_action_takes_no_reward_and_finishes_no_trajectory(table):
    assert table.reward("a", None) is None
    table.end(ending := call("a"), Ending.TERMINATED)
    assert (ending.finished, table.next_expiry()) == ((), None)


def test_a_reward_during_a_request_goes_to_the_action_that_is_latest_afterwards():
    env = passive_env()
    sampler = attach(env)
    env.log_action(env.start_episode("a"), [0], 0)
    env.log_returns("a", 1.0, {"x": 1, "y": 1})
    while collector_of(env).backlog:
        sampler.gather(ONE_EPISODE, 0.01)
    given_up, _ = answered(env, [99])
    env.log_returns("a", 2.0, {"y": 2})
    collector_of(env).time_out(given_up)
    _, respond = answered(env, [1])
    env.log_returns("a", 4.0)
    respond()
    env.end_episode("a", [2], truncated=True)
    assert [(s.observation, s.reward, s.info) for s in steps_of(*sampler.sample(ONE_EPISODE))] == [
        (0, 3, {"x": 1, "y": 2}),
        (1, 4, {}),
    ]


def test_a_request_for_a_busy_episode_leaves_the_others_free(table):
    table.start("b", True)
    request(table, "b")
    with pytest.raises(EpisodeBusy, match=r"^call\(episode 'b'\).*its own episode\.$"):
        request(table, "a", "b")
    assert [episode.id for episode in request(table, "a").episodes] == ["a"]


def test_only_so_many_may_be_open(table):
    table.start("b", True)
    with pytest.raises(TooManyEpisodes, match=r"'c'\): max_concurrent=2 .*raise max_concurrent\.$"):
        table.start("c", True)
    table.end(call("b"), Ending.TERMINATED)
    assert table.start("c", True).serial == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda table: table.log(call("a")),
        lambda table: table.reward("a", None),
        lambda table: table.settle(request(table, "a"), "respond"),
        lambda table: table.settle(request(table, "a"), "cancel"),
    ],
)
def test_every_use_restarts_the_timeout(table, use):
    table.now = 2
    table.start("b", True)
    assert table.next_expiry() == 11
    table.now = 5
    use(table)
    assert table.next_expiry() == 12
    table.now = 12
    table.expire()
    assert table.next_expiry() == 15


def test_abandoned_episodes_end_as_truncated_without_their_last_action(table):
    table.start("b", False)
    table.now = 2
    for episode_id in "aabb":
        table.log(call(episode_id))
    table.now = 11.9
    assert table.expire() == []
    table.now = 12
    calls = table.expire()
    assert [
        (e.id, e.training_enabled, e.length, e.seconds, e.ending) for c in calls for e in c.episodes
    ] == [("a", True, 1, 11, Ending.TRUNCATED), ("b", False, 1, 11, Ending.TRUNCATED)]
    assert [(t.length, t.ending, last) for c in calls for t, last in c.finished] == [
        (1, Ending.TRUNCATED, None)
    ] * 2
    with pytest.raises(EpisodeEnded, match="truncated after episode_timeout_s=10 without a call"):
        table.get("call", "a")


def test_an_episode_does_not_time_out_while_anyone_waits_in_it(table):
    episode = table.open["a"]
    table.hold(episode)
    table.hold(episode)
    table.reward("a", None)
    table.release(episode)
    assert table.next_expiry() is None
    table.now = 50
    table.release(episode)
    assert table.next_expiry() == 60


def test_a_waiter_of_an_ended_episode_does_not_touch_its_successor(table):
    table.hold(episode := table.open["a"])
    table.end(call("a"), Ending.TERMINATED)
    table.now = 3
    table.start("a", True)
    table.now = 4
    table.release(episode)
    assert table.next_expiry() == 13
    table.now = 13
    assert len(table.expire()) == 1
    assert table.next_expiry() is None


def test_only_the_latest_endings_are_remembered():
    table = Table()
    for n in range(1025):
        table.start(n, True)
        table.end(call(n), Ending.TERMINATED)
    with pytest.raises(EpisodeEnded, match=r"this episode has ended\. Begin"):
        table.get("call", 1)
    with pytest.raises(UnknownEpisode, match="no open episode") as raised:
        table.get("call", 0)
    assert raised.value.episode_id == 0


@pytest.mark.parametrize("window", [1, 2])
def test_a_late_reward_during_a_request_that_is_given_up_is_kept(window):
    env = passive_env(reward_window=window)
    env.start_episode("a")
    for t in range(2):
        env.log_action("a", [t], 0)
    given_up, _ = answered(env, [99])
    env.log_returns("a", 1.0, {"x": 1}, step=1)
    collector_of(env).time_out(given_up)
    env.log_returns("a", 2.0, step=0)
    env.end_episode("a", [2])
    (part,) = attach(env).sample(ONE_EPISODE)
    assert [(step.reward, step.info) for step in steps_of(part)] == [(2, {}), (1, {"x": 1})]
    assert (part.episode.length, part.episode.total_reward) == (2, 3)
