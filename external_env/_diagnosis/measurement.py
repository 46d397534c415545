"""The figures that a run keeps of each stretch of its training."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def _figure(pooled_by: str = "steps") -> Any:
    """A field that is unknown by default. It is averaged by that count, or pooled by ``max``."""
    return dataclasses.field(default=None, metadata={"pooled_by": pooled_by})


@dataclass(frozen=True)
class Measurement:
    """Of several policies, or several parts of an action, a figure is that of the worst."""

    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    waiting_s: float = 0.0
    """The time in which the trainer waited for steps."""

    return_mean: float | None = _figure("episodes")
    return_square: float | None = _figure("episodes")
    episode_length: float | None = _figure("episodes")

    reward_mean: float | None = _figure()
    reward_square: float | None = _figure()
    largest_reward: float | None = _figure("max")
    paid_share: float | None = _figure()
    """The share of the steps whose reward is not 0."""
    paid_at_end_share: float | None = _figure()
    """The share of the steps that are paid, and that end their episode."""

    observation_size: float | None = _figure("max")
    """The largest root mean square of any number in the observations, leaving images out."""
    observation_spread: float | None = _figure("max")
    """The largest standard deviation of any number in them."""

    own_share: float | None = _figure()
    """The share of the actions that the policy chose. The next four are about those."""
    entropy: float | None = _figure()
    exploration: float | None = _figure()
    """The entropy on a scale from 0, for a fixed action, to 1, for a toss of a coin or more."""
    bound_share: float | None = _figure()
    """The share of the continuous actions that are at one and the same bound."""
    commonest_share: float | None = _figure()
    """The share of the discrete actions that are the commonest one."""

    explained_variance: float | None = _figure()
    value: float | None = _figure()
    """The critic's mean value, in the rewards' unit."""
    divergence: float | None = _figure()
    """The KL divergence by which an update has moved the policy."""
    loss: float | None = _figure()

    @property
    def return_error(self) -> float:
        """The standard error of ``return_mean``."""
        if self.episodes < 2 or self.return_mean is None or self.return_square is None:
            return math.inf
        return math.sqrt(max(0.0, self.return_square - self.return_mean**2) / (self.episodes - 1))


def pool(stretches: Sequence[Measurement]) -> Measurement:
    """Returns the figures of several stretches together."""
    figures: dict[str, Any] = {}
    for field in dataclasses.fields(Measurement):
        by, name = field.metadata.get("pooled_by"), field.name
        known = [each for each in stretches if getattr(each, name) is not None]
        values = [getattr(each, name) for each in known]
        if by is None:
            figures[name] = sum(values)
        elif by == "max":
            figures[name] = max(values, default=None)
        elif total := sum(weights := [max(1, getattr(each, by)) for each in known]):
            figures[name] = sum(w * v for w, v in zip(weights, values, strict=True)) / total
    return Measurement(**figures)


def coarsened(stretches: Sequence[Measurement], most: int) -> list[Measurement]:
    """Pools neighbours into at most so many stretches, of about equal length."""
    if len(stretches) <= most:
        return list(stretches)
    ends = np.cumsum([each.steps for each in stretches])
    places = np.maximum(ends - 1, 0) * most // max(1, ends[-1])
    groups = itertools.groupby(zip(places, stretches, strict=True), lambda pair: pair[0])
    return [pool([each for _, each in group]) for _, group in groups]
