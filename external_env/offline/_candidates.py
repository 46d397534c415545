"""What the estimators ask of the policy whose value is wanted."""

import inspect
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from external_env._recording.reader import RecordedEpisode
from external_env._spaces.layout import Batch, Layout, join
from external_env._spaces.sampling import MASK
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError
from external_env.policy.loaded import LoadedPolicy
from external_env.policy.loading import load_policy, read_policy
from external_env.policy.player import Ask, Played, follow

_MOST_ACTIONS = 64
# So many draws stand for a continuous distribution, or guesses if it cannot be drawn from.
_DRAWS, _GUESSES = 4, 32


def readable(policy: Any, mask: str = MASK) -> Any:
    """Returns the policy in a form that can be sent to a worker."""
    return policy if _gives_logps(policy) else read_policy(policy, mask=mask)


def _gives_logps(policy: Any) -> bool:
    """Tells ``policy(observations, actions)`` from a rule, which needs only an observation."""
    if isinstance(policy, str | os.PathLike) or not callable(policy):
        return False
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return True
    return any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(policy).parameters.values())


def every_action(layout: Layout) -> Batch | None:
    """Returns all members of a small discrete space, or ``None`` for any other."""
    if layout.has_continuous:
        return None
    ranges = [
        range(int(a), int(b) + 1)
        for f in layout.leaves
        for a, b in zip(f.low.flat, f.high.flat, strict=True)
    ]
    if math.prod(each.stop - each.start for each in ranges) > _MOST_ACTIONS:
        return None
    return _leaves(layout, np.array(list(itertools.product(*ranges))))


def _leaves(layout: Layout, rows: np.ndarray) -> Batch:
    parts = np.split(rows, np.cumsum([leaf.size for leaf in layout.leaves])[:-1], axis=1)
    return [
        (p if f.is_continuous else np.floor(p)).reshape(-1, *f.shape).astype(f.dtype)
        for p, f in zip(parts, layout.leaves, strict=True)
    ]


class Candidate:
    """Takes what ``readable`` returns."""

    def __init__(self, given: Any, spaces: Spaces, *, explore: bool = False) -> None:
        self._given, self._layouts = given, spaces.layouts[ONLY_AGENT]
        self._policy: LoadedPolicy | None = None
        if not _gives_logps(given):
            self._policy = load_policy(given, spaces)
            self._policy.explore = explore

    def logps(self, episodes: Sequence[RecordedEpisode]) -> Sequence[np.ndarray]:
        """Returns the log-probability, or log-density, of each episode's actions."""
        taken = join([self._layouts.action.split(each.drawn_actions) for each in episodes])
        return _by_episode(self._logps_of(episodes, taken), episodes)

    def choices(self, episodes: Sequence[RecordedEpisode]) -> list[tuple[Batch, np.ndarray]]:
        """Returns actions that the policy may take in each step, each with its probability."""
        policy, count = self._policy, sum(len(each.rewards) for each in episodes)
        listed = every_action(self._layouts.action)
        if policy is not None and (policy.is_deterministic or listed is None):
            policy.reseed(0)
            draws = [
                self._follow(episodes, lambda step: policy.compute_actions([step])[0].actions)
                for _ in range(1 if policy.is_deterministic else _DRAWS)
            ]
            return [(each, np.full(count, 1 / len(draws))) for each in draws]
        if listed is None:
            return self._weighted_guesses(episodes, count)
        options = [[leaf[[i] * count] for leaf in listed] for i in range(len(listed[0]))]
        return [(each, self._probabilities(episodes, each)) for each in options]

    def _probabilities(self, episodes: Sequence[RecordedEpisode], actions: Batch) -> np.ndarray:
        return np.exp(self._logps_of(episodes, actions))

    def _weighted_guesses(
        self, episodes: Sequence[RecordedEpisode], count: int
    ) -> list[tuple[Batch, np.ndarray]]:
        """Spreads actions evenly around the recorded ones. Mass beyond them stays missing."""
        layout = self._layouts.action
        taken = join([layout.split(each.actions) for each in episodes])
        lows, widths = [], []
        for leaf, rows in zip(layout.leaves, taken, strict=True):
            reach = 5 * rows.std(axis=0) + 1e-6
            lows.append(np.ravel(rows.mean(axis=0) - reach if leaf.is_continuous else leaf.low))
            widths.append(np.ravel(2 * reach if leaf.is_continuous else leaf.high + 1.0 - leaf.low))
        low, width = np.concatenate(lows), np.concatenate(widths)
        shifts, choices = np.random.default_rng(0).random((count, len(low))), []
        for point in qmc.Halton(len(low), scramble=False).random(_GUESSES):
            actions = _leaves(layout, low + width * ((point + shifts) % 1))
            clipped = [
                np.clip(a, f.low, f.high) for a, f in zip(actions, layout.leaves, strict=True)
            ]
            choices.append((clipped, self._probabilities(episodes, actions)))
        totals = np.sum([weights for _, weights in choices], axis=0)
        mass = totals.mean() * width.prod() / _GUESSES
        scale = (1 if mass > 0.98 else mass) / np.maximum(totals, 1e-300)
        return [(actions, weights * scale) for actions, weights in choices]

    def _logps_of(self, episodes: Sequence[RecordedEpisode], actions: Batch) -> np.ndarray:
        """The policy's memory follows the recorded actions, whichever are asked about."""
        layouts, policy, count = self._layouts, self._policy, len(actions[0])
        if policy is None:
            seen = join([layouts.observation.split(each.observations) for each in episodes])
            nests = layouts.observation.nest(seen), layouts.action.nest(actions)
            logps = np.asarray(self._given(*nests), float)
        else:
            (logps,) = self._follow(episodes, lambda step: [policy.score(step)], actions)
        if logps.shape != (count,):
            raise ConfigurationError(
                f"The policy gave shape {logps.shape} for {count} steps. It must return one "
                "log-probability for each."
            )
        if not (logps < np.inf).all():
            raise ConfigurationError(
                "The policy gave NaN or infinity as a log-probability. A random policy needs "
                "bounds on whole-numbered actions."
            )
        return logps

    def _follow(
        self, episodes: Sequence[RecordedEpisode], ask: Ask, asked: Batch | None = None
    ) -> Batch:
        assert self._policy is not None
        observation, action = self._layouts.observation, self._layouts.action
        played = [
            Played(observation.split(e.observations), action.split(e.drawn_actions), e.rewards)
            for e in episodes
        ]
        return follow(self._policy, self._layouts, played, ask, asked)


def _by_episode(values: np.ndarray, episodes: Sequence[RecordedEpisode]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(each.rewards) for each in episodes])[:-1])
