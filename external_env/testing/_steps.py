"""Reported steps as arrays, with the statistics and predictions that the data rules share."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from external_env._spaces.layout import Layout, Leaf
from external_env._spaces.spaces import Layouts, Spaces
from external_env.testing._call_log import Entry
from external_env.testing._reported import ReportedEpisode

# Of a larger array, such as an image, so many evenly spread numbers stand for the whole.
MOST_COLUMNS = 32
_MOST_ROWS_TO_FIT = 3000


class Columns:
    """Turns the values of a space into rows of float64, exactly as the loop passed them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._picks = [
            np.linspace(0, leaf.size - 1, min(leaf.size, MOST_COLUMNS)).astype(int)
            for leaf in layout.leaves
        ]
        self.leaves: list[Leaf] = []
        self.labels: list[str] = []
        for leaf, picks in zip(layout.leaves, self._picks, strict=True):
            self.leaves += [leaf] * len(picks)
            places = [list(map(int, np.unravel_index(i, leaf.shape))) for i in picks]
            self.labels += [f"{layout.label(leaf.path)}{place or ''}" for place in places]

    def read(self, values: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row for each value, and a checksum of each whole value."""
        rows, checksums = np.empty((len(values), len(self.labels))), np.empty(len(values), int)
        for i, value in enumerate(values):
            parts = [np.asarray(part, float).ravel() for part in self._layout.split(value)]
            rows[i] = np.concatenate([p[own] for p, own in zip(parts, self._picks, strict=True)])
            checksums[i] = zlib.crc32(b"".join(part.tobytes() for part in parts))
        return rows, checksums


class Steps:
    """The complete steps of the agents that share their spaces. Each array has a row for each.

    The rows of one trajectory, which is one agent's part in one episode, are consecutive.
    """

    def __init__(self, layouts: Layouts, trajectories: list[ReportedEpisode], window: int) -> None:
        # The last steps of an open episode may still be waiting for late rewards.
        kept = [
            each.complete_steps[: None if each.has_left or not window else -window]
            for each in trajectories
        ]
        self.trajectories = [each for each, own in zip(trajectories, kept, strict=True) if own]
        self.steps = [step for own in kept for step in own]
        self.lengths = np.array([len(own) for own in kept if own], int)
        self.last_rows = self.lengths.cumsum() - 1
        self.first_rows = self.last_rows - self.lengths + 1
        self.owner = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.t = np.arange(len(self.steps)) - self.first_rows[self.owner]
        self.columns, self.action_columns = Columns(layouts.observation), Columns(layouts.action)
        self.observations, self.checksums = self.columns.read([s.observation for s in self.steps])
        self.next_observations, self.next_checksums = self.columns.read(
            [step.next_observation for step in self.steps]
        )
        self.actions, self.action_ids = self.action_columns.read([s.action for s in self.steps])
        self.rewards = np.array([step.reward for step in self.steps])
        self.num_reward_calls = np.array([len(reward_calls(step.entries)) for step in self.steps])
        self.is_logged = np.array([step.is_logged for step in self.steps], bool)
        self.has_ended = np.array([each.has_left for each in self.trajectories], bool)
        self.is_cut = np.array([e.has_left and e.is_truncated for e in self.trajectories], bool)
        self.is_final = (self.t == self.lengths[self.owner] - 1) & self.has_ended[self.owner]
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
    def transitions(self) -> np.ndarray:
        """All that a step's reward can depend on, if the observation shows the whole state."""
        return np.hstack([self.observations, self.actions, self.next_observations, self.changes])

    def previous(self, values: np.ndarray) -> np.ndarray:
        """Returns each step's predecessor's row. That of a first step has no meaning."""
        return np.roll(values, 1, axis=0)

    def predict(self, inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Predicts every target with a forest fitted on those ``rows`` in the other half."""
        agents = np.unique([repr(each.agent) for each in self.trajectories], return_inverse=True)[1]
        inputs = np.column_stack([standardised(inputs), agents[self.owner]])
        # Whole episodes go to one half, so that each half has steps of every agent.
        episodes = np.unique([each.serial for each in self.trajectories], return_inverse=True)[1]
        groups = episodes[self.owner] if episodes.max() >= 19 else np.arange(len(self)) // 25
        half = groups % 2 == 0
        predictions = np.zeros(targets.shape)
        for own in half, ~half:
            fitted = np.flatnonzero(rows & ~own)[: _MOST_ROWS_TO_FIT // 2]
            if len(fitted) and own.any():
                forest = ExtraTreesRegressor(16, min_samples_leaf=2, random_state=0)
                known = targets[fitted] if targets[0].size > 1 else targets[fitted].ravel()
                predicted = forest.fit(inputs[fitted], known).predict(inputs[own])
                predictions[own] = predicted.reshape(predictions[own].shape)
        return predictions

    def unexplained(self, inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> Any:
        """Returns the share of each target's variance that the inputs do not predict."""
        targets = standardised(targets)
        errors = ((self.predict(inputs, targets, rows) - targets)[rows] ** 2).mean(axis=0)
        variances = targets[rows].var(axis=0)
        return np.where(variances > 0, errors / np.maximum(variances, 1e-300), 1.0)


def steps_by_spaces(
    spaces: Spaces, reported: list[ReportedEpisode], window: int
) -> Iterator[Steps]:
    groups: dict[Layouts, list[ReportedEpisode]] = {}
    for each in reported:
        if each.steps:
            groups.setdefault(spaces.layouts[spaces.key(each.agent)], []).append(each)
    for layouts, own in groups.items():
        if len(steps := Steps(layouts, own, window)):
            yield steps


def reward_calls(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.name == "log_returns"]


def share(flags: np.ndarray) -> float:
    """Returns the mean, or NaN if there are no values. Any comparison with NaN is false."""
    return float(flags.mean()) if flags.size else np.nan


def standardised(values: np.ndarray) -> np.ndarray:
    """The forest computes in float32, which would lose small changes of large numbers."""
    deviations = values.std(axis=0)
    return np.asarray((values - values.mean(axis=0)) / np.where(deviations > 0, deviations, 1))
