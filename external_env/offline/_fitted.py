"""Fitted Q evaluation, the doubly robust estimator, and how much of a policy a recording covers.

The action values are linear in fixed features, so each fit is a least-squares problem. Q_k, the
value with k steps to go, is fitted to the reward plus the policy's Q_(k-1) in the next state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import NearestNeighbors

from external_env._inference.preprocessing import Convert, Flatten
from external_env._recording.reader import RecordedEpisode
from external_env._spaces.layout import Batch, Layout, join
from external_env._spaces.spaces import Layouts
from external_env.offline._candidates import Candidate
from external_env.offline._estimators import Estimate, around

LONGEST_EPISODE = 5000
# Leaving out one group of episodes at a time gives the standard error, and DR's held-out models.
_GROUPS = 20
_MOST_CELLS = 400
_MOST_INPUTS = 64
# Two models with so many random features each. Their disagreement shows the approximation's error.
_SIZES = (160, 80)
# Repeated least squares can diverge through a few rare states. A stronger ridge then steadies it.
_RIDGES = (1e-7, 1e-6, 1e-5, 1e-4)
# Two actions are the same if they differ by less than this share of the actions' deviation.
_SAME_ACTION = 0.01
_LAGS, _MOST_ACTION_COLUMNS = 3, 8


@dataclass(frozen=True)
class Fitted:
    fqe: Estimate
    dr: Estimate | None
    coverage: float
    is_stable: bool
    is_log_deterministic: bool
    """Whether the recorded actions are continuous, and a function of the observations."""
    hidden_share: float
    """How much of a reward's or a next observation's variance only earlier actions explain."""


class _Data:
    """The episodes' steps as rows, with the policy's choices in each step and the one after."""

    def __init__(
        self, episodes: Sequence[RecordedEpisode], layouts: Layouts, candidate: Candidate
    ) -> None:
        self.lengths = np.array([len(each.rewards) for each in episodes])
        self.last = self.lengths.cumsum() - 1
        self.first = self.last + 1 - self.lengths
        self.rewards = np.concatenate([each.rewards for each in episodes])
        self.group = np.repeat(np.arange(len(episodes)) % _GROUPS, self.lengths)
        self.states = _vectors(
            layouts.observation, join([layouts.observation.split(e.observations) for e in episodes])
        )
        following = [layouts.observation.split(each.next_observations) for each in episodes]
        self.next_states = _vectors(layouts.observation, join(following))
        self.actions = _vectors(
            layouts.action, join([layouts.action.split(e.actions) for e in episodes])
        )
        self.choices = [(_vectors(layouts.action, a), p) for a, p in candidate.choices(episodes)]
        self.is_discrete = all(leaf.is_categorical for leaf in layouts.action.leaves)
        # An episode's time runs out at the longest length, or where it was truncated.
        is_timed = np.array([each.truncated[-1] for each in episodes]) | (
            self.lengths == self.lengths.max()
        )
        self.horizons = np.where(is_timed, self.lengths, self.lengths.max())
        self.is_terminal = np.zeros(len(self.rewards), bool)
        self.is_terminal[self.last[~is_timed]] = True
        # What would have followed the last step before a time limit is not known.
        self.is_followed = np.ones(len(self.rewards), bool)
        self.is_followed[self.last[is_timed]] = False


def _vectors(layout: Layout, batch: Batch) -> np.ndarray:
    from_zero = Convert.of(layout.leaves, [["from_zero"] * f.is_categorical for f in layout.leaves])
    rows = Flatten.of(layout.leaves, range(len(layout.leaves)))(from_zero(batch))[0].astype(float)
    if rows.shape[1] > _MOST_INPUTS:  # A random projection keeps distances, and bounds the work.
        rows = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], _MOST_INPUTS))
    return rows


def fit(
    episodes: Sequence[RecordedEpisode],
    layouts: Layouts,
    candidate: Candidate,
    gamma: float,
    has_probabilities: bool,
) -> Fitted:
    data = _Data(episodes, layouts, candidate)
    with np.errstate(all="ignore"):
        model, other = (_Model(data, gamma, size, seed) for seed, size in enumerate(_SIZES))
        groups = range(min(_GROUPS, len(episodes)))
        held_out = [model.weights(without=group) for group in groups]
        value, other_value = (each.value(each.weights()) for each in (model, other))
        left_out = np.array([model.value(w, g) for g, w in zip(groups, held_out, strict=True)])
        error = np.sqrt((len(groups) - 1) * left_out.var())
        margin = stats.t.ppf(0.975, len(groups) - 1) * error + abs(value - other_value)
        dr = None
        if has_probabilities:
            ratios = [
                ours - each.logps
                for ours, each in zip(candidate.logps(episodes), episodes, strict=True)
            ]
            dr = _doubly_robust(data, model, held_out, ratios, gamma)
        steps = np.sum(gamma ** np.arange(data.horizons.max()))
        low, high = steps * min(data.rewards.min(), 0), steps * max(data.rewards.max(), 0)
        slack = min(margin, 0.1 * (high - low)) + 1e-6 * steps
        is_stable = bool(low - slack <= value <= high + slack and margin < np.inf)
        fqe = around(value, margin + 1e-4 * (high - low), model.effective_share() * len(episodes))
        hidden = _hidden_share(data, model.taken)
    is_fixed = layouts.action.has_continuous and (
        _is_logged_as_certain(episodes, data) or _is_function_of_states(data)
    )
    return Fitted(
        fqe, dr, _agreement(data) if is_fixed else _coverage(data), is_stable, is_fixed, hidden
    )


class _Model:
    def __init__(self, data: _Data, gamma: float, size: int, seed: int) -> None:
        self._data, self._gamma = data, gamma
        features = _features(data, size, np.random.default_rng(seed))
        self.taken = features(data.actions)
        self.expected: Any = sum(p[:, None] * features(actions) for actions, p in data.choices)
        following = np.roll(self.expected, -1, axis=0) * ~data.is_terminal[:, None]
        self._sums = []
        for group in range(_GROUPS):
            own, followed = data.group == group, (data.group == group) & data.is_followed
            rows, inner = self.taken[own], self.taken[followed]
            self._sums.append(
                (
                    rows.T @ rows,
                    rows.T @ data.rewards[own],
                    inner.T @ inner,
                    inner.T @ following[followed],
                )
            )

    def _solve(self, without: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the reward's weights, the map from one Q's weights to the next, and X'X.

        It takes the weakest ridge under which the last step's expected rewards stay plausible.
        """
        kept = [each for group, each in enumerate(self._sums) if group != without]
        gram, rewarded, inner, onward = (np.sum(each, axis=0) for each in zip(*kept, strict=True))
        rows, largest = len(self.taken), np.abs(self._data.rewards).max()
        for strength in _RIDGES:
            ridge = strength * rows * np.eye(len(gram))
            step = self._gamma * np.linalg.solve(inner + ridge, onward)
            reward = np.linalg.solve(gram + ridge, rewarded)
            last = np.linalg.matrix_power(step, self._data.horizons.max() - 1) @ reward
            if np.abs(self.taken @ last).max() <= 2 * largest:
                break
        return reward, step, gram + ridge

    def weights(self, without: int | None = None) -> np.ndarray:
        """Returns a row of weights for each number of steps to go, from 0."""
        reward, step, _ = self._solve(without)
        weights = np.zeros((self._data.horizons.max() + 1, len(reward)))
        for k in range(1, len(weights)):
            weights[k] = reward + step @ weights[k - 1]
        return weights

    def value(self, weights: np.ndarray, without: int | None = None) -> float:
        data = self._data
        values = (self.expected[data.first] * weights[data.horizons]).sum(axis=1)
        return float(values[data.group[data.first] != without].mean())

    def effective_share(self) -> float:
        """The estimate is a weighted sum of the rewards.

        Returns those weights' relative sample size.
        """
        _, step, gram = self._solve(None)
        visited = np.zeros(len(gram))
        reached = self.expected[self._data.first].mean(axis=0)
        for _ in range(int(self._data.horizons.mean())):
            visited, reached = visited + reached, step.T @ reached
        weights = self.taken @ np.linalg.solve(gram, visited)
        return float(np.nan_to_num(weights.sum() ** 2 / (weights**2).sum() / len(weights)))


def _features(
    data: _Data, size: int, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from an action for each step to the features of that state and action."""

    def standard(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return np.asarray(
            (values - like.mean(axis=0)) / np.where(like.std(axis=0) > 0, like.std(axis=0), 1)
        )

    def smooth(width: int, count: int) -> Callable[[np.ndarray], np.ndarray]:
        """A constant, the inputs, and random Fourier features of several wavelengths."""
        frequencies = (
            rng.standard_normal((width, count)) * rng.uniform(0.3, 2, count) / np.sqrt(width)
        )
        phases = rng.uniform(0, 2 * np.pi, count)
        return lambda x: np.column_stack([np.ones(len(x)), x, np.cos(x @ frequencies + phases)])

    states, width = standard(data.states, data.states), data.actions.shape[1]
    distinct, which = np.unique(data.states, axis=0, return_inverse=True)
    if not data.is_discrete:
        joint = smooth(states.shape[1] + width, size)
        return lambda actions: joint(np.hstack([states, standard(actions, data.actions)]))
    if len(distinct) * width <= _MOST_CELLS and len(distinct) < len(states) / 10:
        basis = np.eye(len(distinct))[which.ravel()]
    else:
        basis = smooth(states.shape[1], max(8, size // width))(states)
    return lambda actions: (actions[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)


def _doubly_robust(
    data: _Data,
    model: _Model,
    held_out: list[np.ndarray],
    log_ratios: list[np.ndarray],
    gamma: float,
) -> Estimate:
    """Corrects the fitted values by their importance-weighted errors, so it is unbiased."""
    values, final = np.empty(len(log_ratios)), np.empty(len(log_ratios))
    for i, (start, own) in enumerate(zip(data.first, log_ratios, strict=True)):
        t, rows = np.arange(len(own)), slice(start, start + len(own))
        weights = held_out[i % _GROUPS][data.horizons.max() - t]
        q, v = ((each[rows] * weights).sum(axis=1) for each in (model.taken, model.expected))
        after = np.exp(own.cumsum())
        values[i] = gamma**t @ (after * (data.rewards[rows] - q) + np.append(1, after[:-1]) * v)
        final[i] = after[-1]
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return around(values.mean(), margin, np.nan_to_num(final.sum() ** 2 / (final**2).sum()))


def _coverage(data: _Data) -> float:
    """Estimates from the recorded actions alone how often the policy does what was tried."""
    forest = ExtraTreesRegressor(24, min_samples_leaf=15, random_state=0)
    targets = data.actions if data.actions.shape[1] > 1 else data.actions.ravel()
    usual = forest.fit(data.states, targets).predict(data.states).reshape(data.actions.shape)
    if data.is_discrete:
        is_rare = usual < min(0.005, 0.05 / usual.shape[1])
        misses = [(actions * is_rare).any(axis=1) for actions, _ in data.choices]
    else:
        low, high = np.quantile(data.actions - usual, [0.002, 0.998], axis=0)
        slack = 0.1 * (high - low) + 1e-6
        misses = [
            ((a - usual < low - slack) | (a - usual > high + slack)).any(axis=1)
            for a, _ in data.choices
        ]
    pairs = zip(data.choices, misses, strict=True)
    return min(
        1.0, float(np.mean([np.mean(p * ~missed) for (_, p), missed in pairs]) * len(misses))
    )


def _agreement(data: _Data) -> float:
    """A rule without noise has tried one action in each state, and covers only that one."""
    slack = _SAME_ACTION * data.actions.std(axis=0) + 1e-6 * np.abs(data.actions).max(axis=0)
    hits = [p * (np.abs(a - data.actions) <= slack).all(axis=1) for a, p in data.choices]
    return min(1.0, float(np.sum(hits, axis=0).mean()))


def _is_logged_as_certain(episodes: Sequence[RecordedEpisode], data: _Data) -> bool:
    """A rule gives its actions the probability 1. So does a uniform draw from a unit range."""
    volume = np.prod(np.sqrt(12) * data.actions.std(axis=0))
    is_uniform = abs(volume - 1) < 0.1 and abs(np.prod(np.ptp(data.actions, axis=0)) - 1) < 0.1
    return all((each.logps == 0).all() for each in episodes) and not is_uniform


def _is_function_of_states(data: _Data) -> bool:
    """Whether a plane through a state's neighbours gives its action, in most states."""
    states = data.states / np.where(data.states.std(axis=0) > 0, data.states.std(axis=0), 1)
    count, some = (
        min(len(states), 10 + 2 * states.shape[1]),
        slice(None, None, 1 + len(states) // 200),
    )
    errors = []
    for near in NearestNeighbors(n_neighbors=count).fit(states).kneighbors(states[some])[1]:
        inputs = np.column_stack([np.ones(count), states[near] - states[near[0]]])
        fitted = inputs @ np.linalg.lstsq(inputs, data.actions[near], rcond=None)[0]
        errors.append((data.actions[near] - fitted).std(axis=0))
    return bool((np.median(errors, axis=0) <= _SAME_ACTION * data.actions.std(axis=0) + 1e-9).all())


def _hidden_share(data: _Data, features: np.ndarray) -> float:
    """If the observation holds the whole state, earlier actions say no more about what follows."""
    t = np.arange(len(data.rewards)) - np.repeat(data.first, data.lengths)
    if (rows := np.flatnonzero(t > 0)).size < 100:
        return 0.0
    actions = (data.actions - data.actions.mean(axis=0))[:, :_MOST_ACTION_COLUMNS]
    earlier = [actions[rows - lag] * (t[rows] >= lag)[:, None] for lag in range(1, _LAGS + 1)]
    pairs = [(each[:, :, None] * actions[rows, None, :]).reshape(len(rows), -1) for each in earlier]
    history = np.hstack([*earlier, *pairs])
    outcomes = np.column_stack([data.rewards[rows], data.next_states[rows]])

    def unexplained(inputs: np.ndarray) -> np.ndarray:
        gram = inputs.T @ inputs + 1e-7 * len(inputs) * np.eye(inputs.shape[1])
        return np.asarray(
            (outcomes - inputs @ np.linalg.solve(gram, inputs.T @ outcomes)).var(axis=0)
        )

    known = np.column_stack([features[rows], t[rows] == 1])
    without, with_history = unexplained(known), unexplained(np.hstack([known, history]))
    added, left = history.shape[1], len(rows) - known.shape[1] - history.shape[1]
    if left < added:
        return 0.0
    chance = stats.f.sf(
        (without - with_history) / added / (with_history / left + 1e-300), added, left
    )
    shares = (without - with_history) / np.maximum(outcomes.var(axis=0), 1e-300)
    is_real = (chance < 1e-4 / outcomes.shape[1]) & (np.ptp(outcomes, axis=0) > 0)
    return float(np.where(is_real, shares, 0).max())
