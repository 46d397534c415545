"""What an evaluation is asked to play, and what it finds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._messages import number
from external_env.errors import ConfigurationError

HOW_TO_SEED = (
    "Give the env a parameter called seed, and draw all its randomness from that, with no clock "
    "or thread deciding what happens."
)


@dataclass(frozen=True)
class Scenario:
    """The seed of an env to play."""

    seed: int
    options: dict[str, Any] | None = None
    """The options for a gymnasium env's ``reset``."""


@dataclass(frozen=True)
class EpisodeResult:
    """What came of one scenario: of its first episode, and of those that were open beside it."""

    seed: int
    total_reward: float
    """The return, or the mean of several episodes' returns."""
    length: int
    """The number of steps, in all its episodes."""
    hash: str
    """A hash of every observation, action and reward."""
    episodes: int = 1
    logged_share: float = 0.0
    """The share of the actions that came from ``log_action``, and not from the policy."""
    start: str = field(default="", repr=False)
    """A hash of the first observation."""
    is_cut: bool = False
    """Whether an episode was still going at ``max_steps``."""
    is_abandoned: bool = False
    """Whether an episode never got its ``end_episode``."""


@dataclass(frozen=True)
class Comparison:
    """A mean return, or a mean of differences, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Comparison":
        from scipy.special import stdtrit

        mean, n = float(np.mean(numbers)), len(numbers)
        margin = math.inf
        if n > 1:
            margin = float(stdtrit(n - 1, 0.975) * np.std(numbers, ddof=1) / math.sqrt(n))
        return cls(mean, mean - margin, mean + margin)

    @property
    def verdict(self) -> str:
        """Whether a difference is ``"better"`` than 0 or ``"worse"``, or ``"cannot tell"``."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot tell"

    def interval(self) -> str:
        margin = self.high - self.mean
        if math.isinf(margin):
            return "unknown"
        return f"{number(self.low, margin)} to {number(self.high, margin)}"

    def as_verdict(self, other: str) -> str:
        """Says what a difference from another policy means."""
        figures = f"{number(abs(self.mean))} an episode (95% interval {self.interval()})"
        if self.verdict == "cannot tell":
            sign = "-" * (self.mean < 0)
            return f"Verdict: cannot tell. The difference from {other} is {sign}{figures}."
        more = "more" if self.verdict == "better" else "less"
        return f"Verdict: {self.verdict}. The policy earns {more} than {other}, by {figures}."


@dataclass(frozen=True)
class Evaluation:
    """What ``evaluate`` returns."""

    episodes: list[EpisodeResult]
    """One result for each scenario, in their order."""
    is_repeatable: bool = True
    """Whether the scenarios that were played a second time came out the same."""

    @property
    def mean_return(self) -> Comparison:
        return Comparison.of([episode.total_reward for episode in self.episodes])

    @property
    def logged_share(self) -> float:
        """The share of the actions that came from ``log_action``, and not from the policy."""
        shares, lengths = zip(*((e.logged_share, e.length) for e in self.episodes), strict=True)
        return float(np.average(shares, weights=np.maximum(lengths, 1)))

    def require_repeatable(self) -> None:
        if not self.is_repeatable:
            raise ConfigurationError(
                "A scenario came out differently when it was played again, so two policies would "
                f"not meet the same scenarios. {HOW_TO_SEED}"
            )

    def minus(self, other: "Evaluation") -> Comparison:
        """Returns the mean of the differences in return, scenario by scenario.

        Raises:
            ConfigurationError: The two policies did not meet the same scenarios.
        """
        if [e.seed for e in self.episodes] != [e.seed for e in other.episodes]:
            raise ConfigurationError("Only evaluations of the same scenarios can be paired.")
        self.require_repeatable()
        other.require_repeatable()
        pairs = list(zip(self.episodes, other.episodes, strict=True))
        for seed in (mine.seed for mine, theirs in pairs if mine.start != theirs.start):
            raise ConfigurationError(
                f"Scenario {seed} began differently for the two policies. Play both on the same "
                f"env, with the same config. {HOW_TO_SEED}"
            )
        for mine, theirs in (pair for pair in pairs if pair[0].episodes != pair[1].episodes):
            raise ConfigurationError(
                f"In scenario {mine.seed}, {mine.episodes} episodes count for one policy and "
                f"{theirs.episodes} for the other, since how many start before one ends depends "
                "on the actions. Evaluate on a loop that opens them all at its start, or that "
                "makes one episode of the whole period."
            )
        for mine, theirs in pairs:
            if (mine.is_abandoned or theirs.is_abandoned) and mine.length != theirs.length:
                raise ConfigurationError(
                    f"In scenario {mine.seed}, the loop left an episode without end_episode, so "
                    f"one policy played {mine.length} steps and the other {theirs.length}. End "
                    "every episode, and pay for a failure with a reward."
                )
        return Comparison.of([mine.total_reward - theirs.total_reward for mine, theirs in pairs])
