import pytest

from external_env.core.batching import Batcher, Quota, Unit
from external_env.core.records import (
    Choice,
    Chooser,
    End,
    Ending,
    Episode,
    Exit,
    Step,
    Summary,
    Turn,
)

A, B, C = (Episode(name, True) for name in "abc")


def add(batcher, episode, index, agent=None, counts=True):
    step = Step(episode, index, 0, Choice(0, Chooser.POLICY), 1.0, {}, 0, None, agent, counts)
    batcher.add(Turn(episode, agent, 0, step, (step,)))


def feed(batcher, episode, indices, ending=None):
    for index in indices:
        add(batcher, episode, index)
    if ending:
        batcher.add(Exit(episode, None, None, (), ending))
        batcher.add(End(episode, Summary(1, 0.0, 0.0, ending)))


def take(batcher, amount, unit):
    """(episode id, step numbers, whether the episode is over) for each chunk."""
    chunks = batcher.take(Quota(amount, unit))
    return [(c.episode.id, [s.index for s in c.steps], c.summary is not None) for c in chunks]


def most(batcher, unit):
    return next(n for n in range(100) if not batcher.can_fill(Quota(n + 1, unit)))


def test_a_batch_of_steps_is_exact_and_the_rest_waits():
    batcher = Batcher()
    feed(batcher, A, [0, 1])
    feed(batcher, B, [0, 1, 2], Ending.TERMINATED)
    assert most(batcher, Unit.STEPS) == 5
    assert take(batcher, 3, Unit.STEPS) == [("a", [0, 1], False), ("b", [0], False)]
    assert most(batcher, Unit.STEPS) == most(batcher, Unit.STEPS_IN_WHOLE_EPISODES) == 2
    assert take(batcher, 3, Unit.STEPS) == [("b", [1, 2], True)]
    assert take(batcher, 3, Unit.STEPS) == []


def test_whole_episodes_are_taken_in_the_order_that_they_ended_until_there_are_enough_steps():
    batcher = Batcher()
    feed(batcher, A, [0, 1, 2])
    feed(batcher, B, [0, 1], Ending.TERMINATED)
    feed(batcher, C, [0, 1], Ending.TRUNCATED)
    assert most(batcher, Unit.STEPS_IN_WHOLE_EPISODES) == 4
    feed(batcher, A, [3], Ending.TERMINATED)
    taken = take(batcher, 3, Unit.STEPS_IN_WHOLE_EPISODES)
    assert taken == [("b", [0, 1], True), ("c", [0, 1], True)]
    assert most(batcher, Unit.STEPS_IN_WHOLE_EPISODES) == 4


def test_a_batch_of_episodes_counts_only_ended_ones():
    batcher = Batcher()
    feed(batcher, A, [0])
    feed(batcher, B, [0, 1], Ending.TERMINATED)
    feed(batcher, C, [0], Ending.TERMINATED)
    assert most(batcher, Unit.EPISODES) == 2
    assert take(batcher, 2, Unit.EPISODES) == [("b", [0, 1], True), ("c", [0], True)]


def test_the_ending_is_put_on_the_last_step_alone():
    batcher = Batcher()
    feed(batcher, A, [0, 1], Ending.TRUNCATED)
    (chunk,) = batcher.take(Quota(2, Unit.STEPS))
    assert [step.ending for step in chunk.steps] == [None, Ending.TRUNCATED]


def test_an_episode_abandoned_after_its_steps_have_gone_is_reported_once():
    batcher = Batcher()
    feed(batcher, A, [0])
    take(batcher, 1, Unit.STEPS)
    feed(batcher, A, [], Ending.TRUNCATED)
    assert most(batcher, Unit.EPISODES) == 0
    assert take(batcher, 1, Unit.STEPS) == [("a", [], True)]
    assert take(batcher, 1, Unit.STEPS) == []


@pytest.mark.parametrize(("by_agent", "sizes"), [(False, [4, 2]), (True, [2, 2, 2])])
def test_agents_that_act_together_are_one_step_unless_each_counts(by_agent, sizes):
    batcher = Batcher(counts_agent_steps=by_agent)
    for index in range(3):
        add(batcher, A, index, "x", counts=False)
        add(batcher, A, index, "y")
    batcher.add(Exit(A, "x", None, (), Ending.TRUNCATED))
    batcher.add(End(A, Summary(3, 0.0, 0.0, Ending.TRUNCATED)))
    assert most(batcher, Unit.STEPS_IN_WHOLE_EPISODES) == (6 if by_agent else 3)
    chunks = [batcher.take(Quota(2, Unit.STEPS))[0] for _ in sizes]
    assert [len(chunk.steps) for chunk in chunks] == sizes
    assert sum(chunk.length for chunk in chunks) == 3
    last = chunks[-1].by_agent()
    assert (last["x"][-1].truncated, last["y"][-1].truncated) == (True, False)
