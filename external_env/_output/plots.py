"""The frame that all the commands' pictures share."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from external_env._messages import number
from external_env._process.environ import variables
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
        from matplotlib.ticker import ScalarFormatter

        figure = Figure(figsize=layout.pop("size", (7, 4)), dpi=130, layout="constrained")
        yield figure.subplots(**layout)
        for axes in figure.axes:
            for axis in axes.xaxis, axes.yaxis:
                if isinstance(axis.get_major_formatter(), ScalarFormatter):
                    axis.set_major_formatter(functools.partial(_tick, axis))
            axes.set_axisbelow(True)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(file)
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"Cannot draw into {file}: {error}") from error


def _tick(axis: Any, value: float, _: object) -> str:
    """Writes a plain number, where matplotlib would use an exponent or an offset."""
    low, high = axis.get_view_interval()
    return number(value if abs(value) > 1e-9 * abs(high - low) else 0, abs(high - low) / 10)


def legend_below(axes: Any) -> None:
    """Puts it where it covers nothing."""
    if axes.get_legend_handles_labels()[0]:
        legend = axes.legend(
            frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


def shortened(name: str) -> str:
    """Keeps the end of a long path, so that it fits under a column."""
    return name if len(name) <= 24 else f"...{name[-21:]}"
