"""Reported steps as arrays, with the statistics and predictions that the data rules share."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from external_env._spaces.layout import Layout, Leaf
from external_env._spaces.sampling import is_mask
from external_env._spaces.spaces import Layouts, Spaces
from external_env.testing._call_log import Entry
from external_env.testing._reported import ReportedEpisode, ReportedStep

# Of a larger array, such as an image, so many evenly spread numbers stand for the whole.
MOST_COLUMNS = 32
LONGEST_DELAY = 12
_MOST_ROWS_TO_FIT = 1500
_MOST_COLUMNS_TO_SQUARE = 24


class Columns:
    """Turns the values of a space into rows of float64, exactly as the loop passed them.

    Args:
        values: Of a large array, only places at which these differ are chosen.
    """

    def __init__(self, layout: Layout, values: Sequence[Any]) -> None:
        self._layout = layout
        self.leaves: list[Leaf] = []
        self.labels: list[str] = []
        self.size = sum(leaf.size for leaf in layout.leaves)
        first, varies = self.flat(values[0]), np.zeros(self.size, bool)
        for value in values if self.size > MOST_COLUMNS else ():
            varies |= self.flat(value) != first
        start, places = 0, []
        for leaf in layout.leaves:
            picks, own = np.arange(leaf.size), varies[start : start + leaf.size]
            if leaf.size > MOST_COLUMNS:
                picks = picks[own] if own.any() else picks
                picks = picks[:: math.ceil(len(picks) / MOST_COLUMNS)]
            self.leaves += [leaf] * len(picks)
            self.labels += [label_of(layout, leaf, np.unravel_index(i, leaf.shape)) for i in picks]
            places.append(start + picks)
            start += leaf.size
        self.places = np.concatenate(places)
        """Where each column is in a ``flat`` value."""

    def flat(self, value: Any) -> np.ndarray:
        return np.concatenate([np.asarray(x, float).ravel() for x in self._layout.split(value)])

    def read(self, values: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row for each value, and a checksum of each whole value."""
        rows, checksums = np.empty((len(values), len(self.labels))), np.empty(len(values), int)
        for i, flat in enumerate(map(self.flat, values)):
            rows[i], checksums[i] = flat[self.places], zlib.crc32(flat.tobytes())
        return rows, checksums


class Steps:
    """The complete steps of the agents that share their spaces. Each array has a row for each.

    The rows of one trajectory, which is one agent's part in one episode, are consecutive.

    Args:
        window: The env's ``reward_window``.
        delay: The dead time that the user has declared, in steps.
    """

    def __init__(
        self, layouts: Layouts, trajectories: list[ReportedEpisode], window: int, delay: int
    ) -> None:
        self.layouts, self.delay = layouts, delay
        kept = [_settled(each, window) for each in trajectories]
        self.trajectories = [each for each, own in zip(trajectories, kept, strict=True) if own]
        self.steps = [step for own in kept for step in own]
        self.lengths = np.array([len(own) for own in kept if own], int)
        self.last_rows = self.lengths.cumsum() - 1
        self.first_rows = self.last_rows - self.lengths + 1
        self.owner = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.t = np.arange(len(self.steps)) - self.first_rows[self.owner]
        before, after, actions = zip(
            *((step.observation, step.next_observation, step.action) for step in self.steps),
            strict=True,
        )
        self.columns = Columns(layouts.observation, [*before, *after])
        self.action_columns = Columns(layouts.action, actions)
        self.observations, self.checksums = self.columns.read(before)
        self.next_observations, self.next_checksums = self.columns.read(after)
        self.actions, self.action_ids = self.action_columns.read(actions)
        self.is_mask = np.array([is_mask(leaf) for leaf in self.columns.leaves])
        self.rewards = np.array([step.reward for step in self.steps])
        self.num_reward_calls = np.array([len(reward_calls(step.entries)) for step in self.steps])
        self.is_logged = np.array([step.is_logged for step in self.steps], bool)
        self.has_ended = np.array([each.has_left for each in self.trajectories], bool)
        self.is_cut = np.array([e.has_left and e.is_truncated for e in self.trajectories], bool)
        self.is_final = (self.t == self.lengths[self.owner] - 1) & self.has_ended[self.owner]
        self.is_midway = (self.t > 0) & ~self.is_final
        """A last step may hold a prize or a penalty, which would outweigh all other rewards."""
        self.changes = self.next_observations - self.observations
        self.repeats = self.checksums == self.next_checksums

    def __len__(self) -> int:
        return len(self.steps)

    def calls(self, row: int | np.integer[Any], before: int = 0) -> list[Entry]:
        """Returns the calls of a step, and of some steps before it in its trajectory."""
        rows = range(int(row) - min(before, int(self.t[row])), int(row) + 1)
        return [entry for each in rows for entry in self.steps[each].entries]

    @cached_property
    def is_clock(self) -> np.ndarray:
        """For each column, whether it just counts time, the same whatever else happens."""
        rows = np.flatnonzero(~self.is_final)
        if len(rows) < 2:
            return np.zeros(len(self.columns.labels), bool)
        changes, t = self.changes[rows], self.t[rows]
        usual = np.median(changes, axis=0)
        is_steady = (usual != 0) & (np.isclose(changes, usual, rtol=1e-3).mean(axis=0) > 0.85)
        _, first, inverse = np.unique(t, return_index=True, return_inverse=True)
        values = self.next_observations[rows]
        follows_t = np.isclose(values, values[first][inverse]).all(axis=0) & (
            len(first) < len(t) / 2
        )
        return np.asarray(is_steady | (follows_t & (np.ptp(values, axis=0) > 0)))

    @cached_property
    def is_measurement(self) -> np.ndarray:
        """For each column, whether it takes so many values that an exact repeat is no accident."""
        counts = [len(np.unique(column)) for column in self.next_observations.T]
        return np.asarray(np.array(counts) > max(20, 0.05 * len(self)))

    @cached_property
    def is_echo(self) -> np.ndarray:
        """For each column, whether it only shows a recent action: copied, scaled or one-hot."""
        found = np.zeros(len(self.columns.labels), bool)
        for lag in range(LONGEST_DELAY):
            if (rows := (self.t >= lag) & ~self.is_final).sum() < 50:
                break
            values = self.next_observations[rows]
            is_varied = (values != np.median(values, axis=0)).mean(axis=0) > 0.02
            for actions in self.previous(self.actions, lag)[rows].T:
                # Sorted by that action, such a column rises and falls at most once. The rows'
                # own order must not decide between equal actions.
                order = np.lexsort([np.sin(np.arange(len(actions))), actions])
                variation = np.abs(np.diff(values[order], axis=0)).sum(axis=0)
                found |= is_varied & (variation <= 2.01 * np.ptp(values, axis=0))
        return found

    @cached_property
    def is_paid_only_at_the_end(self) -> bool:
        return not self.rewards[~self.is_final].any()

    @cached_property
    def successors(self) -> np.ndarray:
        """Has a row for each ended trajectory: its number, and that of its agent's next one."""
        starts = [
            (self.steps[row].entries[0].order, False, i) for i, row in enumerate(self.first_rows)
        ]
        ends = [
            (self.steps[self.last_rows[i]].entries[-1].order, True, int(i))
            for i in np.flatnonzero(self.has_ended)
        ]
        waiting: dict[object, list[int]] = {}
        pairs = []
        for _, is_end, i in sorted(starts + ends):
            queue = waiting.setdefault(self.trajectories[i].agent, [])
            if is_end:
                queue.append(i)
            elif queue:
                pairs.append((queue.pop(0), i))
        return np.array(pairs, int).reshape(-1, 2)

    @property
    def seams(self) -> tuple[np.ndarray, np.ndarray]:
        """The last rows of the trajectories that have a successor, and its first rows."""
        return self.last_rows[self.successors[:, 0]], self.first_rows[self.successors[:, 1]]

    @cached_property
    def transitions(self) -> np.ndarray:
        """All that a step's reward can depend on, if the observation shows the whole state."""
        return np.hstack([self.observations, self.actions, self.next_observations, self.changes])

    def previous(self, values: np.ndarray, lag: int = 1) -> np.ndarray:
        """Returns the row of ``lag`` steps earlier. It has no meaning where ``t`` is less."""
        return np.roll(values, lag, axis=0)

    def predict(
        self, inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray, *, smooth: bool = False
    ) -> np.ndarray:
        """Predicts every target with a model fitted on those ``rows`` in the other half.

        The model is a forest, or with ``smooth`` a quadratic, which also extrapolates.
        """
        agents = np.unique([repr(each.agent) for each in self.trajectories], return_inverse=True)[1]
        inputs = np.column_stack([standardised(inputs), agents[self.owner]])
        # Whole episodes go to one half, so that each half has steps of every agent.
        episodes = np.unique([each.serial for each in self.trajectories], return_inverse=True)[1]
        groups = episodes[self.owner] if episodes.max() >= 7 else np.arange(len(self)) // 25
        half = groups % 2 == 0
        predictions = np.zeros(targets.shape)
        for own in half, ~half:
            fitted = np.random.default_rng(0).permutation(np.flatnonzero(rows & ~own))
            if len(fitted := fitted[:_MOST_ROWS_TO_FIT]) and own.any():
                model = _model(inputs.shape[1], smooth=smooth)
                known = targets[fitted] if targets[0].size > 1 else targets[fitted].ravel()
                predicted = model.fit(inputs[fitted], known).predict(inputs[own])
                predictions[own] = predicted.reshape(predictions[own].shape)
        return predictions

    def unexplained(self, inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> Any:
        """Returns the share of each target's variance that the inputs do not predict."""
        targets = standardised(targets)
        errors = ((self.predict(inputs, targets, rows) - targets)[rows] ** 2).mean(axis=0)
        variances = targets[rows].var(axis=0)
        return np.where(variances > 0, errors / np.maximum(variances, 1e-300), 1.0)


def _model(columns: int, *, smooth: bool) -> Any:
    if not smooth:
        return ExtraTreesRegressor(16, min_samples_leaf=2, random_state=0)
    return make_pipeline(PolynomialFeatures(1 + (columns <= _MOST_COLUMNS_TO_SQUARE)), Ridge(1e-3))


def steps_by_spaces(
    spaces: Spaces, reported: list[ReportedEpisode], window: int, delay: int
) -> Iterator[Steps]:
    groups: dict[Layouts, list[ReportedEpisode]] = {}
    for each in reported:
        if each.steps:
            groups.setdefault(spaces.layouts[spaces.key(each.agent)], []).append(each)
    for layouts, own in groups.items():
        if any(_settled(each, window) for each in own):
            yield Steps(layouts, own, window, delay)


def _settled(trajectory: ReportedEpisode, window: int) -> list[ReportedStep]:
    """The last steps of an open episode may still be waiting for late rewards."""
    return trajectory.complete_steps[: None if trajectory.has_left or not window else -window]


def label_of(layout: Layout, leaf: Leaf, place: Sequence[Any]) -> str:
    return f"{layout.label(leaf.path)}{list(map(int, place)) or ''}"


def reward_calls(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.name == "log_returns"]


def share(flags: np.ndarray) -> float:
    """Returns the mean, or NaN if there are no values. Any comparison with NaN is false."""
    return float(flags.mean()) if flags.size else np.nan


def standardised(values: np.ndarray) -> np.ndarray:
    """The forest computes in float32, which would lose small changes of large numbers."""
    deviations = values.std(axis=0)
    return np.asarray((values - values.mean(axis=0)) / np.where(deviations > 0, deviations, 1))


def linear_residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns what is left of the targets after a least-squares fit."""
    inputs = np.column_stack([standardised(inputs), np.ones(len(inputs))])
    return np.asarray(targets - inputs @ np.linalg.lstsq(inputs, targets, rcond=None)[0])
