"""What the estimators ask of the policy whose value is wanted."""

import dataclasses
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tree
from scipy.stats import qmc

from external_env._inference.actor import POLICY_LOGP
from external_env._recording.reader import RecordedEpisode
from external_env._spaces.layout import Batch, Layout, join
from external_env._spaces.sampling import action_mask
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import ConfigurationError
from external_env.multi_agent import env_without_loop
from external_env.policy._policy import Policy, as_policy, portable, reseed, source_of, step
from external_env.policy._sources import Chance, Networks, Rule

_MOST_ACTIONS = 64
# So many draws stand for a continuous distribution, or guesses if it cannot be drawn from.
_DRAWS, _GUESSES = 4, 32


def readable(policy: Any) -> Any:
    """Returns the policy in a form that can be sent to a worker."""
    return policy if _gives_logps(policy) else portable(policy)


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

    def __init__(self, given: Any, spaces: Spaces) -> None:
        self._given, self._spaces, self._layouts = given, spaces, spaces.layouts[ONLY_AGENT]
        self._score: Callable[[Sequence[RecordedEpisode]], Sequence[np.ndarray]] = self._by_policy
        if _gives_logps(given):
            self._score = self._by_function
        elif hasattr(given, "runner"):
            from external_env.rllib._player import Player

            own = given.stored_spaces()
            if own is None or own.as_declared()[0] == spaces.as_declared()[0]:
                make_runner = functools.partial(given.runner, env_without_loop(spaces))
                self._score = Player.for_scoring(make_runner).logps

    @functools.cached_property
    def _policy(self) -> Policy:
        return as_policy(self._given, self._spaces)

    def logps(self, episodes: Sequence[RecordedEpisode]) -> Sequence[np.ndarray]:
        """Returns the log-probability, or log-density, of each episode's actions."""
        logps = self._score(episodes)
        if not all((each < np.inf).all() for each in logps):
            raise ConfigurationError("The policy gave NaN or infinity as a log-probability.")
        return logps

    def choices(self, episodes: Sequence[RecordedEpisode]) -> list[tuple[Batch, np.ndarray]]:
        """Returns actions that the policy may take in each step, each with its probability."""
        layout, count = self._layouts.action, sum(len(each.rewards) for each in episodes)
        listed = every_action(layout)
        if listed is None and _gives_logps(self._given):
            return self._weighted_guesses(episodes, count)
        if listed is None or (self._score == self._by_policy and self._is_rule):
            reseed(self._policy, 0)
            is_fixed = isinstance(source_of(self._policy), Rule)
            draws = 1 if is_fixed else _DRAWS
            return [(self._drawn(episodes), np.full(count, 1 / draws)) for _ in range(draws)]
        options = [[leaf[[i] * count] for leaf in listed] for i in range(len(listed[0]))]
        return [(each, self._probabilities(episodes, each)) for each in options]

    def _probabilities(self, episodes: Sequence[RecordedEpisode], actions: Batch) -> np.ndarray:
        return np.exp(np.concatenate(self.logps(_with(episodes, self._layouts.action, actions))))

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

    @property
    def _is_rule(self) -> bool:
        return not isinstance(source_of(self._policy), Networks | Chance)

    def _drawn(self, episodes: Sequence[RecordedEpisode]) -> Batch:
        actions, policy = [], self._policy
        source = source_of(policy)
        explores = not (isinstance(source, Networks) and source.actors[0].head == "q_values")
        for episode in episodes:
            seen = self._layouts.observation.split(episode.observations)
            for t in range(len(episode.rewards)):
                row = [leaf[t : t + 1] for leaf in seen]
                actions.append(step(policy, None, ONLY_AGENT, self._layouts, row, explores).actions)
            policy.reset()
        return join(actions)

    def _by_function(self, episodes: Sequence[RecordedEpisode]) -> list[np.ndarray]:
        pairs = [(episode.observations, episode.drawn_actions) for episode in episodes]
        count = sum(len(episode.rewards) for episode in episodes)
        if all(isinstance(part, np.ndarray) for part in pairs[0]):
            joined = [np.concatenate(parts) for parts in zip(*pairs, strict=True)]
        else:
            joined = tree.map_structure(lambda *parts: np.concatenate(parts), *pairs)
        logps = np.asarray(self._given(*joined), float)
        if logps.shape != (count,):
            raise ConfigurationError(
                f"The policy gave shape {logps.shape} for {count} steps. It must return one "
                "log-probability for each."
            )
        return _by_episode(logps, episodes)

    def _by_policy(self, episodes: Sequence[RecordedEpisode]) -> list[np.ndarray]:
        source, layouts = source_of(self._policy), self._layouts
        taken = join([layouts.action.split(each.drawn_actions) for each in episodes])
        if isinstance(source, Chance):
            seen = join([layouts.observation.split(each.observations) for each in episodes])
            return _by_episode(self._uniform_logps(seen, taken), episodes)
        if isinstance(source, Networks) and source.actors[0].head != "q_values":
            outputs = np.concatenate(
                [source.follow(layouts.observation.split(e.observations)) for e in episodes]
            )
            head = source.head(0, None)
            return _by_episode(
                head.score(outputs, [], taken)[0][POLICY_LOGP] - head.scale.log_unsquash, episodes
            )
        pairs = zip(self._drawn(episodes), taken, strict=True)
        is_same = np.all(
            [np.isclose(a, b).reshape(len(a), -1).all(axis=1) for a, b in pairs], axis=0
        )
        return _by_episode(np.where(is_same, 0.0, -np.inf), episodes)

    def _uniform_logps(self, seen: Batch, taken: Batch) -> np.ndarray:
        layouts, leaves = self._layouts, self._layouts.action.leaves
        if not all(leaf.is_bounded for leaf in leaves):
            raise ConfigurationError("A random policy needs an action space with bounds.")
        widths = np.hstack(
            [np.ravel(f.high.astype(float) - f.low + (not f.is_continuous)) for f in leaves]
        )
        is_inside = np.all(
            [leaf.contains(rows) for leaf, rows in zip(leaves, taken, strict=True)], axis=0
        )
        logps = np.where(is_inside, -np.log(widths[widths > 0]).sum(), -np.inf)
        for i in range(len(logps) if action_mask(layouts, layouts.observation.value(seen)) else 0):
            mask = action_mask(layouts, layouts.observation.value(seen, i)) or []
            picks = np.ravel(taken[0][i] - leaves[0].low)
            with np.errstate(divide="ignore"):
                logps[i] = np.log(
                    [own[at] / own.sum() for own, at in zip(mask, picks, strict=True)]
                ).sum()
        return logps


def _by_episode(values: np.ndarray, episodes: Sequence[RecordedEpisode]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(each.rewards) for each in episodes])[:-1])


def _with(
    episodes: Sequence[RecordedEpisode], layout: Layout, actions: Batch
) -> list[RecordedEpisode]:
    parts = zip(*(_by_episode(leaf, episodes) for leaf in actions), strict=True)
    return [
        dataclasses.replace(e, drawn_actions=layout.nest(own))
        for e, own in zip(episodes, parts, strict=True)
    ]
