"""Measures the steps that a runner hands to the learner."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from external_env._core.buffer import ACTION, LOGP, OBSERVATION, REWARD, VERSION
from external_env._core.records import NO_VERSION, EpisodePart, Fragment
from external_env._diagnosis.measurement import Measurement, pool
from external_env._spaces.layout import Layout
from external_env._spaces.sampling import random_logp, random_value
from external_env._spaces.spaces import Layouts

# Batches of a few steps are measured together, since NumPy costs the same for one row as for many.
_STEPS_AT_ONCE = 1000
_OBSERVED_FRAGMENTS = 16
# An action within this share of its range from a bound is at that bound.
_NEAR = 0.01


class StepMeter:
    def __init__(self) -> None:
        self._parts: list[EpisodePart] = []
        self._measured: list[Measurement] = []
        self._held_steps, self._waiting_s = 0, 0.0

    def add(self, parts: list[EpisodePart], waiting_s: float) -> None:
        self._parts += parts
        self._waiting_s += waiting_s
        self._held_steps += sum([part.length for part in parts])
        if self._held_steps >= _STEPS_AT_ONCE:
            self._measure_held()

    def take(self) -> Measurement:
        """Returns the figures of all that was added since the last call."""
        self._measure_held()
        measurement = replace(pool(self._measured), waiting_s=self._waiting_s)
        self._measured, self._waiting_s = [], 0.0
        return measurement

    def _measure_held(self) -> None:
        groups: dict[Layouts, list[Fragment]] = {}
        for part in self._parts:
            for fragment in part.fragments:
                if fragment.stop > fragment.start:
                    groups.setdefault(fragment.trajectory.layouts, []).append(fragment)
        with np.errstate(all="ignore"):
            each = [_of_fragments(layouts, own) for layouts, own in groups.items()]
        worst = {
            name: choose((v for m in each if (v := getattr(m, name)) is not None), default=None)
            for name, choose in (
                ("bound_share", max),
                ("commonest_share", max),
                ("exploration", min),
            )
        }
        ended = [part.episode for part in self._parts if part.is_last]
        measurement = replace(pool(each), steps=self._held_steps, episodes=len(ended), **worst)  # type: ignore[arg-type]
        if ended:
            returns = np.array([episode.total_reward for episode in ended])
            measurement = replace(
                measurement,
                return_mean=float(returns.mean()),
                return_square=float((returns**2).mean()),
                episode_length=sum(episode.length for episode in ended) / len(ended),
            )
        self._measured.append(measurement)
        self._parts, self._held_steps = [], 0


def _of_fragments(layouts: Layouts, fragments: Sequence[Fragment]) -> Measurement:
    rewards, is_own = _column(fragments, REWARD), _column(fragments, VERSION) != NO_VERSION
    lasts = np.cumsum([each.stop - each.start for each in fragments]) - 1
    ends = lasts[[each.ending is not None for each in fragments]]
    figures = {
        "reward_mean": rewards.mean(),
        "reward_square": (rewards**2).mean(),
        "largest_reward": np.abs(rewards).max(),
        "paid_share": np.count_nonzero(rewards) / len(rewards),
        "paid_at_end_share": np.count_nonzero(rewards[ends]) / len(rewards),
        "own_share": is_own.mean(),
        **_of_observations(
            layouts.observation, fragments[:: 1 + len(fragments) // _OBSERVED_FRAGMENTS]
        ),
    }
    if is_own.any():
        actions = [
            _column(fragments, (ACTION, i))[is_own] for i in range(len(layouts.action.leaves))
        ]
        figures |= _of_actions(layouts.action, actions, _column(fragments, LOGP)[is_own])
    known = {name: float(value) for name, value in figures.items() if math.isfinite(value)}
    return Measurement(len(rewards), **known)  # type: ignore[arg-type]


def _column(fragments: Sequence[Fragment], key: Hashable) -> np.ndarray:
    return np.concatenate(
        [
            each.columns[key][each.offset + each.lookback : each.offset + each.size]
            for each in fragments
        ]
    )


def _of_observations(layout: Layout, fragments: Sequence[Fragment]) -> dict[str, float]:
    size = spread = 0.0
    for i, leaf in enumerate(layout.leaves):
        rows = _column(fragments, (OBSERVATION, i))
        rows = rows[:: 1 + rows.size // 2**16].astype(float)
        spread = max(spread, rows.std(axis=0).max())
        if len(leaf.shape) < 2 or leaf.dtype != np.uint8:  # Pixels are scaled for any network.
            size = max(size, 1.0 if leaf.is_categorical else np.sqrt((rows**2).mean(axis=0)).max())
    return {"observation_size": size or 1.0, "observation_spread": spread}


def _of_actions(layout: Layout, actions: list[np.ndarray], logps: np.ndarray) -> dict[str, float]:
    at_bound, commonest = [], []
    for leaf, rows in zip(layout.leaves, actions, strict=True):
        if not leaf.is_continuous:
            rows = rows.reshape(len(rows), -1)
            commonest.append((rows == np.median(rows, axis=0)).all(axis=1).mean())
            continue
        width = leaf.high.astype(float) - leaf.low
        near = _NEAR * np.where(np.isfinite(width), width, 0)
        for is_at in rows <= leaf.low + near, rows >= leaf.high - near:
            at_bound.append((is_at & (width > 0)).mean(axis=0).max())
    entropy, count = -logps.mean(), sum(leaf.size for leaf in layout.leaves)
    if layout.has_continuous:
        sample = [random_value(leaf, np.random.default_rng(0))[None] for leaf in layout.leaves]
        exploration = np.exp((entropy + random_logp(layout, None, sample)) / count)
    else:
        exploration = np.expm1(entropy / count)
    return {
        "entropy": entropy,
        "exploration": np.minimum(exploration, 1),
        "bound_share": max(at_bound, default=math.nan),
        "commonest_share": min(commonest, default=math.nan),
    }
