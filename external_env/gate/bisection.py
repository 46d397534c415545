"""Finds the first release at which a finding shows."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_Release = TypeVar("_Release")


def first_showing(
    releases: Sequence[_Release], shows: Callable[[_Release], bool | None]
) -> list[_Release]:
    """The last of ``releases`` is known to show it, and the one before the first not to.

    ``shows`` gives ``None`` for a release that cannot be tried. The answer is then every release
    that may be the first, and otherwise just the one.
    """
    low, high = 0, len(releases) - 1
    untried = list(range(high))
    while between := [i for i in untried if low <= i < high]:
        middle = between[len(between) // 2]
        untried.remove(middle)
        verdict = shows(releases[middle])
        if verdict:
            high = middle
        elif verdict is not None:
            low = middle + 1
    return list(releases[low : high + 1])
