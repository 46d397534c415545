"""How a run has ended, as text and as JSON."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from external_env._diagnosis.findings import RunFinding
from external_env._evaluation.results import Comparison, Evaluation
from external_env._messages import counted, number
from external_env.training.folder import RunFolder
from external_env.training.record import Agreement, Run


@dataclass
class RunResult:
    run: Run
    folder: RunFolder
    reached: bool | None
    """``None`` if no stop return was set."""
    stopped_by: str
    untrained_steps: int
    error: BaseException | None
    """Why ``stopped_by`` is ``"error"``."""
    is_saved: bool
    evaluations: tuple[Evaluation, Evaluation] | None = None
    """Of the policy and of its baseline, on the same scenarios."""
    agreement: Agreement | None = None

    @property
    def exit_status(self) -> int:
        interrupt = 0 if self.run.settings.server else 130  # That is how a server is stopped.
        return {"interrupt": interrupt, "error": 3}.get(self.stopped_by, int(self.reached is False))

    @property
    def difference(self) -> Comparison | None:
        return self.evaluations and self.evaluations[0].minus(self.evaluations[1])

    def findings(self) -> list[RunFinding]:
        """A paired win shows a gain that the noise of the learning curve may hide."""
        has_won = self.difference is not None and self.difference.verdict == "better"
        is_refuted = has_won and not self.run.learner.is_warm_started
        return [f for f in self.run.findings() if not (is_refuted and f.id == "return-flat")]

    def as_json(self) -> dict[str, Any]:
        run, folder, against = self.run, self.folder, None
        if self.evaluations and (difference := self.difference):
            against = {
                "policy": run.settings.against,
                "mean_return": self.evaluations[1].mean_return.mean,
                "difference": dataclasses.asdict(difference),
                "verdict": difference.verdict,
            }
        return {
            "reached": self.reached,
            **dataclasses.asdict(run.history[-1]),
            "present_return": (run.present_return() or [None])[0],
            "stopped_by": self.stopped_by,
            "checkpoint": str(folder.checkpoint),
            "untrained_steps": self.untrained_steps,
            "logged_share": run.logged_share,
            "best_return": folder.best_return(),
            "best_checkpoint": str(folder.best) if folder.best.exists() else None,
            "diagnosis": list(map(dataclasses.asdict, self.findings())),
            "against": against,
            "held_out": self.agreement and dataclasses.asdict(self.agreement),
        }

    def lines(self) -> Iterator[str]:
        folder, settings = self.folder, self.run.settings
        goal = ""
        if settings.stop_return is not None:
            goal = f": {'reached' if self.reached else 'missed'} {number(settings.stop_return)}"
        yield self.run.describe() + goal
        if (best := folder.best_return()) is not None:
            yield f"The best evaluation, {number(best)}, is kept in {folder.best}"
        if self.untrained_steps:
            yield f"Received but not trained on: {counted(self.untrained_steps, 'step')}."
        if self.is_saved:
            names = "checkpoint", folder.metrics.name, folder.curve.name, folder.experiment.name
            yield f"Saved in {folder.path}: {', '.join(names)}, tensorboard"
        if self.agreement:
            yield self.agreement.describe()
        if findings := self.findings():
            yield f"\n{findings_as_text(findings)}"
        if self.evaluations and (difference := self.difference):
            ours, theirs = (number(each.mean_return.mean) for each in self.evaluations)
            yield (
                f"\nOn {len(self.evaluations[0].episodes)} scenarios, the policy's best actions "
                f"earn {ours}, and {settings.against} earns {theirs}."
            )
            if any(each.is_cut for side in self.evaluations for each in side.episodes):
                yield "Long episodes were cut off. `external-env evaluate` takes a --max-steps."
            yield difference.as_verdict(str(settings.against))


def findings_as_text(findings: Sequence[RunFinding]) -> str:
    return "\n".join(
        textwrap.fill(f"{each.id}: {each.message}", 100, subsequent_indent="    ")
        for each in findings
    )
