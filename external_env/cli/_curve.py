"""Draws a run's learning curve, and lends its frame to the other pictures."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from external_env._environ import variables
from external_env.cli._run import Run
from external_env.errors import ConfigurationError


@contextmanager
def picture(file: Path, **layout: Any) -> Iterator[Any]:
    """Yields matplotlib axes, and saves them."""
    # Left alone, matplotlib would put its font cache in the user's home.
    with (
        tempfile.TemporaryDirectory() as cache,
        variables(MPLCONFIGDIR=os.environ.get("MPLCONFIGDIR", cache)),
    ):
        from matplotlib.figure import Figure

        figure = Figure(figsize=layout.pop("size", (7, 4)), dpi=130, layout="constrained")
        yield figure.subplots(**layout)
        for axes in figure.axes:
            axes.set_axisbelow(True)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(file)
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"Cannot draw into {file}: {error}") from error


def draw(run: Run, stop_return: float | None, file: Path) -> None:
    with picture(file) as axes:
        _draw(run, stop_return, axes)


def _draw(run: Run, stop_return: float | None, axes: Any) -> None:
    points = [(row.steps, row.mean_return) for row in run.history if row.mean_return is not None]
    axes.plot([steps for steps, _ in points], [mean for _, mean in points], marker=".")
    if stop_return is not None:
        axes.axhline(stop_return, color="grey", linestyle="--", label="stop return")
        axes.legend(loc="lower right", frameon=False)
    axes.set_title(run.settings.describe(), parse_math=False)
    axes.set(xlabel="steps", ylabel="mean return, last 100 episodes", xlim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
