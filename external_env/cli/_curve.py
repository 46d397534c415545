"""Draws a run's learning curve."""

import os
import tempfile
from pathlib import Path
from unittest import mock

from external_env.cli._run import Run


def draw(run: Run, stop_return: float | None, file: Path) -> None:
    # Left alone, matplotlib would put its font cache in the user's home.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, MPLCONFIGDIR=os.environ.get("MPLCONFIGDIR", cache)),
    ):
        _draw(run, stop_return, file)


def _draw(run: Run, stop_return: float | None, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    points = [(row.steps, row.mean_return) for row in run.history if row.mean_return is not None]
    axes.plot([steps for steps, _ in points], [mean for _, mean in points], marker=".")
    if stop_return is not None:
        axes.axhline(stop_return, color="grey", linestyle="--", label="stop return")
        axes.legend(loc="lower right", frameon=False)
    axes.set_title(run.settings.describe(), parse_math=False)
    axes.set(xlabel="steps", ylabel="mean return, last 100 episodes", xlim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)
