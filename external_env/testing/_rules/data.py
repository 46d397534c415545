"""Applies every rule on the data, to a run or to a recording."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from external_env.testing._report import Result
from external_env.testing._rules import actions, agents, endings, observations, rewards
from external_env.testing._steps import Steps


def check(groups: Sequence[Steps], *, knows_calls: bool, infers_effects: bool) -> Iterator[Result]:
    """``infers_effects`` is for data whose actions' effects no replay is going to show."""
    yield from rewards.check(groups, knows_calls=knows_calls)
    yield from agents.check(groups)
    for steps in groups:
        if len(steps) >= rewards.ENOUGH_STEPS:
            found = [
                *observations.check(steps, has_other_roles=len(groups) > 1),
                *endings.check(steps),
                *actions.check(steps),
                *(actions.check_effects(steps) if infers_effects else ()),
            ]
            yield from (_of_role(each, steps) if len(groups) > 1 else each for each in found)


def _of_role(result: Result, steps: Steps) -> Result:
    """Where agents have different spaces, a finding says whose it is, and is accepted for them."""
    if not result.actual:
        return result
    agent = min(str(each.agent) for each in steps.trajectories)
    subjects = tuple(f"{agent} {each}" for each in result.subjects) or (agent,)
    return replace(result, actual=f"for {agent}, {result.actual}", subjects=subjects)
