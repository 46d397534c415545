"""Matches a table's columns with the keys of a Dict space, which gymnasium sorts."""

import re
import warnings

from gymnasium import spaces

from external_env._core.layout import Layout, Leaf
from external_env.errors import ExternalEnvWarning


def order_for(layout: Layout, names: list[str], option: str) -> list[int]:
    """Returns the places of the named columns, in the order in which the space takes them."""
    given = list(range(len(names)))
    if not isinstance(layout.space, spaces.Dict) or len(layout.leaves) < 2:
        return given
    owners = [_owner(layout, name) for name in names]
    if set(owners) == set(range(len(layout.leaves))):
        return sorted(given, key=owners.__getitem__)
    parts = ", ".join(layout.label(leaf.path) for leaf in layout.leaves)
    warnings.warn(
        f"The columns are not named after the space's keys, so {', '.join(names)} fill {parts}, in "
        f"this order. If that is wrong, reorder {option} and import the log again.",
        ExternalEnvWarning,
        stacklevel=4,
    )
    return given


def _owner(layout: Layout, name: str) -> int:
    """Returns the number of the leaf whose keys fit the name best, or -1."""
    fits = [_fit(leaf, _words(name)) for leaf in layout.leaves]
    return fits.index(max(fits)) if fits.count(max(fits)) == 1 and max(fits) else -1


def _fit(leaf: Leaf, words: set[str]) -> int:
    """A column such as ``Temp (°C)`` or ``temp_2`` must hold the words of the leaf's own key."""
    keys = [_words(key) for key in leaf.path if isinstance(key, str)]
    return len(words & set().union(*keys)) if keys and keys[-1] <= words else 0


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.casefold()))
