"""The state machine's records and clock, which the calls show only in part."""

import pytest

from external_env import EpisodeBusy, EpisodeEnded, TooManyEpisodes, UnknownEpisode
from external_env.core.episodes import Episodes
from external_env.core.intake import Call
from external_env.core.play import Returns
from external_env.core.records import ONLY_AGENT, Choice, Chooser, Ending, Summary, Tally

A, B = Call("call", "a"), Call("call", "b")
LOGGED, CHOSEN = Choice(0, Chooser.CALLER), Choice(1, Chooser.POLICY)


class OneAgent(Episodes):
    """Spares these tests the dicts by agent."""

    def ask(self, observed):
        return super().ask([(call, {ONLY_AGENT: each}) for call, each in observed])[1]

    def answer(self, turn, choice, now):
        super().answer([turn], [choice], now)

    def withdraw(self, turn, now):
        super().withdraw([turn], now)

    def log(self, call, observation, choice, now):
        (turn,) = super().log(call, {ONLY_AGENT: observation}, {ONLY_AGENT: choice}, now)
        return turn

    def reward(self, call, reward, info, now, step=None):
        return not super().reward(call, Returns({ONLY_AGENT: (reward, info)}, {}, step), now)

    def end(self, call, observation, ending, now):
        return super().end(call, {ONLY_AGENT: observation}, ending, now)


@pytest.fixture
def episodes():
    """Episode "a" started at time 1, and times out after 10."""
    episodes = OneAgent(max_concurrent=2, timeout_s=10)
    episodes.start(A, True, now=1)
    return episodes


def fields(step):
    return step.index, step.observation, step.choice, step.reward, step.info, step.next_observation


def test_each_observation_completes_the_step_before_it(episodes):
    first = episodes.log(A, "o0", LOGGED, now=2)
    assert episodes.reward(A, 1.0, {"x": 1}, now=2)
    assert episodes.reward(A, 2.0, {"y": 2}, now=2)
    (second,) = episodes.ask([(A, "o1")])
    episodes.answer(second, CHOSEN, now=3)
    third = episodes.log(A, "o2", LOGGED, now=3)
    episodes.reward(A, 4.0, {}, now=3)
    exit_, end = episodes.end(A, "o3", Ending.TERMINATED, now=5)

    assert (first.observation, first.completed, first.logged) == ("o0", None, LOGGED)
    assert (second.observation, second.logged) == ("o1", None)
    steps = [second.completed, third.completed, exit_.completed]
    assert list(map(fields, steps)) == [
        (0, "o0", LOGGED, 3, {"x": 1, "y": 2}, "o1"),
        (1, "o1", CHOSEN, 0, {}, "o2"),
        (2, "o2", LOGGED, 4, {}, "o3"),
    ]
    assert [(s.terminated, s.truncated) for s in steps] == [(False, False)] * 2 + [(True, False)]
    assert end.summary == Summary(3, 7.0, 4, Ending.TERMINATED, {ONLY_AGENT: Tally(3, 7.0)})
    assert {event.episode for event in [first, second, third, end, *steps]} == {first.episode}
    assert (end.episode.id, end.episode.training_enabled, steps[0].agent) == ("a", True, ONLY_AGENT)


def test_an_episode_without_an_action_takes_no_reward_and_leaves_no_event(episodes):
    assert not episodes.reward(A, 1.0, {}, now=2)
    assert episodes.end(A, "o", Ending.TERMINATED, now=2) == []
    assert episodes.next_expiry() is None


def test_a_reward_during_a_request_goes_to_the_action_that_is_latest_afterwards(episodes):
    episodes.log(A, "o0", LOGGED, now=2)
    episodes.reward(A, 1.0, {"x": 1, "y": 1}, now=2)
    (withdrawn,) = episodes.ask([(A, "lost")])
    episodes.reward(A, 2.0, {"y": 2}, now=2)
    episodes.withdraw(withdrawn, now=3)
    (answered,) = episodes.ask([(A, "o1")])
    episodes.reward(A, 4.0, {}, now=3)
    episodes.answer(answered, CHOSEN, now=3)
    exit_, end = episodes.end(A, "o2", Ending.TRUNCATED, now=3)
    assert fields(answered.completed) == (0, "o0", LOGGED, 3, {"x": 1, "y": 2}, "o1")
    assert (exit_.completed.reward, end.summary.ending) == (4, Ending.TRUNCATED)


def test_a_request_for_a_busy_episode_leaves_the_others_free(episodes):
    episodes.start(B, True, now=1)
    episodes.ask([(B, "o")])
    with pytest.raises(EpisodeBusy, match=r"^call\(episode 'b'\).*its own episode\.$"):
        episodes.ask([(A, "o"), (B, "o")])
    assert len(episodes.ask([(A, "o")])) == 1


def test_only_so_many_may_be_open(episodes):
    episodes.start(B, True, now=1)
    with pytest.raises(TooManyEpisodes, match=r"'c'\): max_concurrent=2 .*raise max_concurrent\.$"):
        episodes.start(Call("call", "c"), True, now=1)
    episodes.end(B, "o", Ending.TERMINATED, now=1)
    episodes.start(Call("call", "c"), True, now=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda episodes: episodes.log(A, "o", LOGGED, now=5),
        lambda episodes: episodes.reward(A, 0.0, {}, now=5),
        lambda episodes: episodes.answer(*episodes.ask([(A, "o")]), CHOSEN, now=5),
        lambda episodes: episodes.withdraw(*episodes.ask([(A, "o")]), now=5),
    ],
)
def test_every_use_restarts_the_time_out(episodes, use):
    episodes.start(B, True, now=2)
    assert episodes.next_expiry() == 11
    use(episodes)
    assert episodes.next_expiry() == 12
    episodes.expire(now=12)
    assert episodes.next_expiry() == 15


def test_abandoned_episodes_end_as_truncated_without_their_last_action(episodes):
    episodes.start(B, False, now=1)
    for call in A, B:
        for _ in range(2):
            episodes.log(call, "o", LOGGED, now=2)
            episodes.reward(call, 1.0, {}, now=2)
    assert episodes.expire(now=11.9) == []
    exits, ends = zip(*episodes.expire(now=12), strict=True)
    assert [(end.episode.id, end.episode.training_enabled) for end in ends] == [
        ("a", True),
        ("b", False),
    ]
    assert [(exit_.completed, exit_.ending) for exit_ in exits] == [(None, Ending.TRUNCATED)] * 2
    summary = Summary(1, 1.0, 11, Ending.TRUNCATED, {ONLY_AGENT: Tally(1, 1.0)})
    assert [end.summary for end in ends] == [summary] * 2
    with pytest.raises(EpisodeEnded, match="truncated after episode_timeout_s=10 without a call"):
        episodes.require(A)


def test_an_episode_does_not_time_out_while_anyone_waits_in_it(episodes):
    held = [episodes.hold(A), episodes.hold(A)]
    episodes.reward(A, 0.0, {}, now=2)
    episodes.release(held.pop(), now=3)
    assert episodes.next_expiry() is None
    episodes.release(held.pop(), now=50)
    assert episodes.next_expiry() == 60


def test_a_waiter_of_an_ended_episode_does_not_touch_its_successor(episodes):
    held = episodes.hold(A)
    episodes.end(A, "o", Ending.TERMINATED, now=1)
    episodes.release(held, now=2)
    episodes.start(A, True, now=3)
    episodes.release(held, now=4)
    episodes.reward(A, 0.0, {}, now=5)
    assert episodes.next_expiry() == 15


def test_only_the_latest_endings_are_remembered():
    episodes = OneAgent(None, None)
    for n in range(1025):
        episodes.start(Call("call", n), True, now=0)
        episodes.end(Call("call", n), "o", Ending.TERMINATED, now=0)
    with pytest.raises(EpisodeEnded, match=r"this episode has ended\. Begin"):
        episodes.require(Call("call", 1))
    with pytest.raises(UnknownEpisode, match="no open episode"):
        episodes.require(Call("call", 0))


@pytest.mark.parametrize("window", [1, 2])
def test_a_late_reward_during_a_request_that_is_given_up_is_kept(window):
    episodes = OneAgent(None, None, reward_window=window)
    episodes.start(A, True, now=0)
    for _ in range(2):
        episodes.log(A, "o", LOGGED, now=0)
    (turn,) = episodes.ask([(A, "lost")])
    episodes.reward(A, 1.0, {"x": 1}, now=0, step=1)
    episodes.withdraw(turn, now=0)
    episodes.reward(A, 2.0, {}, now=0, step=0)
    exit_, end = episodes.end(A, "o", Ending.TERMINATED, now=0)
    assert [(step.reward, step.info) for step in exit_.released] == [(2, {}), (1, {"x": 1})]
    assert (end.summary.length, end.summary.total_reward) == (2, 3)
