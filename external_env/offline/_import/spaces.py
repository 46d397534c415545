"""Infers a log's spaces, or matches its columns with those that were given."""

import re
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from external_env._spaces.layout import Layout, Leaf
from external_env._spaces.spaces import Spaces
from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline._import.options import Options
from external_env.offline._import.store import MOST_ACTIONS, Store

# Without probabilities, whole numbers that span more than so many values are amounts.
_MOST_CATEGORIES = 32


def infer(store: Store, options: Options, counts: list[int]) -> Spaces:
    """``counts`` has the number of words for each number of the observation and the action."""
    width, has_prob, actions = store.record["obs"].shape[0], options.columns["prob"], []
    is_table, counts = bool(counts), counts or [0] * (width + len(store.actions))
    for seen, is_whole, count in zip(store.actions, store.is_whole, counts[width:], strict=False):
        span, is_few = seen[-1] - seen[0] + 1, len(seen) <= _MOST_CATEGORIES
        if is_table and is_whole and not count and len(seen) < span / 1.5 and (is_few or has_prob):
            codes = ",".join(f"{each:.0f}" for each in seen) if is_few else "with every code"
            raise ConfigurationError(
                f"The actions are whole numbers with gaps between them. Pass --labels {codes} if "
                "they are codes, or --spaces if they are amounts or your env has the missing ones."
            )
        is_counted = span <= (MOST_ACTIONS if has_prob or not is_table else _MOST_CATEGORIES)
        actions += [(0, count - 1, True) if count else (*seen[[0, -1]], is_whole and is_counted)]
    observations = [(0, n - 1, True) if n else (-np.inf, np.inf, False) for n in counts[:width]]
    return Spaces.single(_space(actions), _space(observations))


def _space(parts: list[Any]) -> Any:
    """Takes each number's lowest and highest value, and whether it is discrete."""
    low, high, is_discrete = map(np.array, zip(*parts, strict=True))
    if not is_discrete.any():
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if not is_discrete.all():
        return spaces.Tuple([_space([part]) for part in parts])
    counts, starts = (high - low + 1).astype(int), low.astype(int)
    if len(parts) == 1:
        return spaces.Discrete(counts[0], start=starts[0])
    return spaces.MultiDiscrete(counts, start=starts)


def order_by_keys(names: dict[str, list[str]], layouts: Any) -> None:
    """Puts the columns in the order of a Dict space's keys, which gymnasium sorts."""
    of_obs = _order_for(layouts.observation, names["obs"], "--obs")
    of_action = _order_for(layouts.action, names["action"], "--action")
    for role, order in ("obs", of_obs), ("next_obs", of_obs), ("action", of_action):
        if len(names[role]) == len(order):
            names[role] = [names[role][i] for i in order]


def _order_for(layout: Layout, names: list[str], option: str) -> list[int]:
    """Returns the places of the named columns, in the order in which the space takes them."""
    given = list(range(len(names)))
    if not isinstance(layout.space, spaces.Dict) or len(layout.leaves) < 2 or not names:
        return given
    owners = [_owner(layout, name) for name in names]
    if set(owners) == set(range(len(layout.leaves))):
        return sorted(given, key=owners.__getitem__)
    parts = ", ".join(layout.label(leaf.path) for leaf in layout.leaves)
    warnings.warn(
        f"The columns are not named after the space's keys, so {', '.join(names)} fill {parts}, in "
        f"this order. If that is wrong, reorder {option} and import the log again.",
        ExternalEnvWarning,
        stacklevel=5,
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
