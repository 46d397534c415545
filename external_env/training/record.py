"""What a run remembers of itself, in each of its checkpoints. Its size is bounded."""

import math
from dataclasses import dataclass, field
from typing import Any

from external_env._diagnosis.findings import FEWEST_STRETCHES, Learner, RunFinding, diagnose
from external_env._diagnosis.measurement import Measurement, coarsened, pool
from external_env._messages import number
from external_env.training.settings import Settings

_MOST_ROWS, _MOST_MEASUREMENTS = 2000, 400


@dataclass(frozen=True)
class Row:
    """The totals after one iteration."""

    steps: int = 0
    episodes: int = 0
    mean_return: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Agreement:
    """How well a policy that has learned from a recording predicts the recorded actions."""

    episodes: int
    is_held_out: bool
    """If not, the recording was too small to spare any episode from training."""
    loss: float | None
    """The mean negative log-likelihood of the actions."""
    agreement: float
    """The share of the steps in which the policy's best action is the recorded one, or near it."""

    def describe(self) -> str:
        which = "held-out episodes" if self.is_held_out else "episodes that it was trained on"
        loss = "" if self.loss is None else f", and its loss is {number(self.loss)}"
        return (
            f"On {self.episodes:,} {which}, the policy agrees with {self.agreement:.1%} of the "
            f"actions{loss}."
        )


@dataclass
class Run:
    settings: Settings
    history: list[Row] = field(default_factory=lambda: [Row()])
    """A long run keeps only some of its rows here. Its metrics file has them all."""
    recent_returns: list[float] = field(default_factory=list)
    spaces: dict[str, Any] | None = None
    """The env's own spaces."""
    logged_share: float = 0.0
    """The share of the actions that came from ``log_action``."""
    evaluations: list[tuple[int, float]] = field(default_factory=list)
    """The steps so far, and the mean return of the policy's best actions then."""
    baseline: tuple[str, float] | None = None
    """The policy that it is compared with, and that one's mean return."""
    measurements: list[Measurement] = field(default_factory=list)
    learner: Learner = field(default_factory=Learner)

    @property
    def steps(self) -> int:
        return self.history[-1].steps

    def add(self, row: Row, measurement: Measurement) -> None:
        self.history.append(row)
        if len(self.history) > _MOST_ROWS:
            self.history = [self.history[0], *_thinned(self.history[1:], lambda r: r.steps)]
        self.measurements.append(measurement)
        if len(self.measurements) > _MOST_MEASUREMENTS:
            self.measurements = coarsened(self.measurements, _MOST_MEASUREMENTS // 2)
        known = [each for each in self.measurements if each.own_share is not None]
        if known:
            own_steps = sum(each.steps * (each.own_share or 0) for each in known)
            self.logged_share = round(1 - own_steps / max(1, sum(m.steps for m in known)), 9)

    def add_evaluation(self, mean: float) -> None:
        self.evaluations.append((self.steps, mean))
        if len(self.evaluations) > _MOST_ROWS:
            best = max(self.evaluations, key=lambda each: each[1])
            self.evaluations = sorted({best, *_thinned(self.evaluations, lambda e: e[0])})

    def present_return(self) -> tuple[float, int] | None:
        """Returns the mean return of the episodes in the run's last tenth, and their number."""
        if self.settings.recording or not self.recent_returns:
            return None
        before = next(row for row in reversed(self.history) if row.steps <= 0.9 * self.steps)
        latest = self.recent_returns[-max(3, self.history[-1].episodes - before.episodes) :]
        return sum(latest) / len(latest), len(latest)

    def findings(self, *, is_over: bool = True) -> list[RunFinding]:
        if self.settings.recording:  # Its returns and actions are not the policy's.
            return []
        left = 0 if is_over else (self.settings.max_steps or math.inf) - self.steps
        return diagnose(self.measurements, self.learner, left)

    def why_no_findings(self) -> str:
        if self.settings.recording:
            return (
                "A run that learns from a recording has no returns or actions of its own to judge."
            )
        if len(self.measurements) < FEWEST_STRETCHES:
            return "The run has too few measured iterations to be judged. Resume it for some more."
        return "Nothing is wrong with this run, as far as its training shows."

    def who_acted(self) -> str:
        if not self.logged_share:
            return "played by the policy as it explores"
        if self.logged_share == 1:
            return "played by the loop's own rule, not by the policy"
        return f"with {self.logged_share:.0%} of the actions logged, not the policy's"

    def describe(self, steps: int | None = None) -> str:
        """Says how far it has come. ``steps`` may count those of an unfinished batch too."""
        last = self.history[-1]
        text = f"{steps or last.steps:,} steps"
        if self.settings.recording is not None:
            text += f", from {last.episodes:,} recorded episodes"
            if (loss := pool(self.measurements[-3:]).loss) is not None:
                text += f", loss {number(loss)}"
        elif present := self.present_return():
            text += f", {last.episodes:,} episodes, mean return {number(present[0])}"
            text += f" over the last {present[1]}"
            text += f" ({self.who_acted()})" if self.logged_share else ""
        else:
            text += ", no episode has ended"
        return text + (
            f", evaluation {number(self.evaluations[-1][1])}" if self.evaluations else ""
        )


def _thinned(rows: list[Any], steps_of: Any) -> list[Any]:
    """Keeps the last row of each of so many equal stretches."""
    width = steps_of(rows[-1]) // (_MOST_ROWS // 2) + 1
    return list({steps_of(row) // width: row for row in rows}.values())
