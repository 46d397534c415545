"""Importance-sampling estimators, as sums that any number of episodes and shards add up to. Pure.

Weights are products of many ratios, so each sum is held as ``exp(scale) * rest``. Intervals come
from a Poisson bootstrap: every sum is kept for a number of resamples too, in which an episode
counts as often as a draw from its own id says. That needs one pass, however the data is sharded.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_RESAMPLES = 200
# Student's t for 95%, with the degrees of freedom of that many resamples.
_SPREAD = 1.972
_SMALL_SAMPLE = 15
# The first steps each have their own weight. Later ones are grouped, which bounds the memory: a
# group's rewards get the weight of its last step, and that leaves every estimator consistent.
_GROUP_STARTS = np.unique(np.append(np.arange(256), 256 * 1.03 ** np.arange(700)).astype(np.int64))
_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(12)])


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval. Fields can be read as keys too."""

    value: float
    low: float
    high: float
    ess: float
    """The effective sample size: so many episodes of the policy itself would tell as much."""

    def __getitem__(self, name: str) -> float:
        return float(vars(self)[name])


@dataclass(frozen=True)
class Estimates(Mapping[str, Estimate]):
    """Each estimator's result by name, and whether they can be trusted.

    The names are ``is``, ``wis``, ``pdis``, ``wpdis``, ``fqe`` and ``dr``. A recording without
    behaviour probabilities has only ``fqe``.
    """

    by_name: dict[str, Estimate]
    loss: float
    """The mean negative log-likelihood of the logged actions under the policy."""
    behavior_value: float
    """The mean return of the episodes as they were played."""
    mean_weight: float
    """About 1, if the recording covers all that the policy would do."""
    episodes: int
    steps: int
    coverage: float = 1.0
    """The share of the policy's actions, in the recorded states, that the recording has tried."""
    doubts: dict[str, list[str]] = field(default_factory=dict)
    """For each estimator that cannot be trusted, the reasons."""
    verdict: str = "cannot tell"
    """Whether the policy is ``"better"`` or ``"worse"`` than what was recorded, or ``"cannot
    tell"``.
    """
    reason: str = ""
    """Why that is the verdict."""
    episodes_left_out: int = 0
    """The number of episodes without a return: those abandoned, unfinished or lacking steps."""

    @property
    def warnings(self) -> list[str]:
        """Each of the doubts once, with the estimators that it is about."""
        names: dict[str, list[str]] = {}
        for name, reasons in self.doubts.items():
            for reason in reasons:
                names.setdefault(reason, []).append(name)
        return [f"{reason} Do not trust {', '.join(own)}." for reason, own in names.items()]

    def __getitem__(self, name: str) -> Estimate:
        return self.by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)


def around(value: float, margin: float, ess: float) -> Estimate:
    """Widens the margin a little for a small sample, whose spread is usually underestimated."""
    margin = margin * (1 + _SMALL_SAMPLE / max(ess, _SMALL_SAMPLE)) if margin < np.inf else np.inf
    return Estimate(float(value), float(value - margin), float(value + margin), float(ess))


class _Sum:
    """For each resample and time step, ``sum(count * exp(log_weight) * value)``."""

    def __init__(self) -> None:
        self.scale, self.rest = np.full(0, -np.inf), np.zeros((1 + _RESAMPLES, 0))

    def add(self, counts: np.ndarray, log_weights: np.ndarray, values: Any = 1.0) -> None:
        """``log_weights`` has a row for each episode."""
        other = _Sum()
        other.scale = log_weights.max(axis=0)
        other.rest = counts @ (_ratio(log_weights, other.scale) * values)
        self.merge(other)

    def merge(self, other: "_Sum") -> None:
        length = len(other.scale)
        self.pad(length)
        mine = self.scale[:length]
        scale = np.maximum(mine, other.scale)
        self.rest[:, :length] *= _ratio(mine, scale)
        self.rest[:, :length] += other.rest * _ratio(other.scale, scale)
        self.scale[:length] = scale

    def pad(self, length: int) -> None:
        if (more := length - len(self.scale)) > 0:
            self.scale = np.pad(self.scale, (0, more), constant_values=-np.inf)
            self.rest = np.pad(self.rest, ((0, 0), (0, more)))

    def log(self) -> np.ndarray:
        return np.asarray(self.scale + np.log(self.rest))

    def over(self, log_divisor: np.ndarray) -> np.ndarray:
        """Divides, and sums over time steps. It treats 0/0 as 0."""
        size = _ratio(self.scale + np.log(np.abs(self.rest)), log_divisor)
        return np.asarray((np.sign(self.rest) * size).sum(axis=1))


def _ratio(log_part: np.ndarray, log_whole: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(log_part == -np.inf, 0.0, np.exp(log_part - log_whole))


class Totals:
    """The sums of some episodes. Its size is bounded, however many and however long they are."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        names = "count", "weight", "squares", "returns", "rewards", "going", "ended"
        self.sums = {name: _Sum() for name in names}
        self.unweighted = np.zeros(4)
        """Episodes, steps, log-likelihood, and return."""
        self.moments = np.zeros(4)
        """The sums of each step's ratio and its square, of squared returns, and of squared lengths.
        """
        self.left_out = 0

    def add(
        self,
        ids: Sequence[str],
        rewards: Sequence[np.ndarray],
        behavior_logps: Sequence[np.ndarray],
        target_logps: Sequence[np.ndarray],
    ) -> None:
        lengths = np.array([len(each) for each in rewards])
        is_step = np.arange(lengths.max()) < lengths[:, None]
        discounted, log_ratios = np.zeros(is_step.shape), np.zeros(is_step.shape)
        target = np.concatenate(target_logps, dtype=float)
        discounted[is_step] = np.concatenate(rewards)
        discounted *= self._gamma ** np.arange(lengths.max())
        log_ratios[is_step] = target - np.concatenate(behavior_logps)
        # Past its end, an episode keeps its last weight.
        so_far = log_ratios.cumsum(axis=1)
        whole, returns = so_far[:, -1:], discounted.sum(axis=1, keepdims=True)
        with np.errstate(over="ignore"):
            ratios = np.exp(log_ratios[is_step])
            self.moments += (
                ratios.sum(),
                (ratios**2).sum(),
                (returns**2).sum(),
                (lengths**2.0).sum(),
            )
        starts = _GROUP_STARTS[lengths.max() > _GROUP_STARTS]
        discounted, num_groups = (
            np.add.reduceat(discounted, starts, axis=1),
            starts.searchsorted(lengths),
        )
        at_ends = so_far[:, np.append(starts[1:], lengths.max()) - 1]
        going = np.where(is_step[:, starts], at_ends, -np.inf)
        counts, sums = _counts(ids), self.sums
        sums["count"].add(counts, np.zeros_like(whole))
        sums["weight"].add(counts, whole)
        sums["squares"].add(counts, 2 * whole)
        sums["returns"].add(counts, whole, returns)
        sums["rewards"].add(counts, going, discounted)
        sums["going"].add(counts, going)
        sums["ended"].add(
            counts, np.where(np.arange(len(starts) + 1) == num_groups[:, None], whole, -np.inf)
        )
        self.unweighted += len(ids), lengths.sum(), target.sum(), returns.sum()

    def merge(self, other: "Totals") -> None:
        for name, each in self.sums.items():
            each.merge(other.sums[name])
        self.unweighted += other.unweighted
        self.moments += other.moments
        self.left_out += other.left_out

    @property
    def episodes(self) -> int:
        return int(self.unweighted[0])

    @np.errstate(all="ignore")
    def estimates(self) -> Estimates:
        sums = self.sums
        count, weight = sums["count"].log(), sums["weight"].log()
        ended = np.logaddexp.accumulate(sums["ended"].log(), axis=1)[:, :-1]
        values = {
            "is": sums["returns"].over(count),
            "wis": sums["returns"].over(weight),
            "pdis": sums["rewards"].over(count),
            "wpdis": sums["rewards"].over(np.logaddexp(sums["going"].log(), ended)),
        }
        ess = _ratio(2 * weight[0], sums["squares"].log()[0]).item()
        episodes, steps, likelihood, total_return = self.unweighted.tolist()
        is_drawn = count[1:, 0] > -np.inf
        by_name = {}
        for name, (value, *resampled) in values.items():
            margin = (
                _SPREAD * np.std(np.array(resampled)[is_drawn], ddof=1) if episodes > 1 else np.inf
            )
            by_name[name] = around(value, margin, ess)
        mean_weight = _ratio(weight[0], count[0]).item()
        return Estimates(
            by_name,
            -likelihood / steps,
            total_return / episodes,
            mean_weight,
            int(episodes),
            int(steps),
        )


def _counts(ids: Sequence[str]) -> np.ndarray:
    """How often each episode counts: once in the sample itself, and then in each resample."""
    noise = b"".join(hashlib.shake_128(each.encode()).digest(4 * _RESAMPLES) for each in ids)
    uniform = np.frombuffer(noise, "<u4").reshape(len(ids), _RESAMPLES) / 2**32
    return np.vstack([np.ones(len(ids)), _POISSON_CDF.searchsorted(uniform.T)])
