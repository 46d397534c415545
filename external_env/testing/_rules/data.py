"""Applies every rule on the data, to a run or to a recording."""

from collections.abc import Iterator, Sequence

from external_env.testing._report import Result
from external_env.testing._rules import actions, agents, endings, observations, rewards
from external_env.testing._steps import Steps


def check(groups: Sequence[Steps], *, knows_calls: bool, infers_effects: bool) -> Iterator[Result]:
    """``infers_effects`` is for data whose actions' effects no replay is going to show."""
    yield from rewards.check(groups, knows_calls=knows_calls)
    yield from agents.check(groups)
    for steps in groups:
        if len(steps) >= rewards.ENOUGH_STEPS:
            for rules in observations, endings, actions:
                yield from rules.check(steps)
            if infers_effects:
                yield from actions.check_effects(steps)
