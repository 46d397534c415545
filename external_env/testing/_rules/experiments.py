"""Applies the rules that run a seeded loop again, in the time that the replays have."""

from collections.abc import Iterator

from external_env.testing._replay import OutOfTime, Replays
from external_env.testing._report import Result, Status, not_exercised
from external_env.testing._rules import parts, seeds, single_changes

_RULES = (
    *("seed-repeats", "seeds-differ", "effects-stay-home", "episodes-reset"),
    *("actions-matter", "actions-on-time"),
)


def check(replays: Replays) -> Iterator[Result]:
    try:
        if (repeats := seeds.check_repeats(replays)) is None:
            yield from left_out("The run depends on the timing of threads or deadlines.")
            return
        yield repeats
        if repeats.status is not Status.PASSED:
            yield from left_out("It needs a run that repeats. Mend seed-repeats first.")
            return
        yield from seeds.check_variety(replays)
        yield from single_changes.check(replays)
        yield from parts.check(replays)
        for steps in replays.groups:
            yield from single_changes.check_resets(replays, steps)
    except OutOfTime:
        yield from left_out("The experiments ran out of time. Raise timeout_s, or --timeout.")


def left_out(reason: str) -> Iterator[Result]:
    """Gives the reason for each rule that has no other result."""
    return (not_exercised(rule, reason) for rule in _RULES)
