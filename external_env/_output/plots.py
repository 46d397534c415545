"""The frame that all the commands' pictures share."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def shortened(name: str) -> str:
    """Keeps the end of a long path, so that it fits under a column."""
    return name if len(name) <= 24 else f"...{name[-21:]}"
