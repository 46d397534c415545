"""Draws a run's learning curve."""

from pathlib import Path

from external_env._output.plots import picture
from external_env.training.folder import Run


def draw(run: Run, stop_return: float | None, file: Path) -> None:
    with picture(file) as axes:
        points = [
            (row.steps, row.mean_return) for row in run.history if row.mean_return is not None
        ]
        if points:
            axes.plot(
                *zip(*points, strict=True),
                marker=".",
                label=f"last 100 episodes, {run.who_acted()}",
            )
        if run.evaluations:
            axes.plot(
                *zip(*run.evaluations, strict=True), marker="o", label="the policy's best actions"
            )
        if stop_return is not None:
            axes.axhline(stop_return, color="grey", linestyle="--", label="stop return")
        if axes.lines:
            axes.legend(frameon=False)
        axes.set_title(run.settings.describe(), parse_math=False)
        axes.set(xlabel="steps", ylabel="mean return", xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
