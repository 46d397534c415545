"""Reads what ``--baseline`` and ``--candidate`` name."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from external_env.gate import environments, report
from external_env.gate.catalogue import OLDEST_PROBED_RAY
from external_env.gate.results import GateError, Side

CURRENT = "current"


@dataclass(frozen=True)
class Saved:
    """A report stands for its candidate: the Ray that its team then moved to."""

    file: Path
    side: Side


Source = Version | Path | Saved
"""A release to install, an interpreter, or a report."""


def resolve(spec: str) -> Source:
    if spec == CURRENT:
        return Path(sys.executable)
    if spec == "latest":
        return environments.releases()[-1]
    try:
        version = Version(spec)
    except InvalidVersion:
        return _at_path(spec)
    if version < Version(OLDEST_PROBED_RAY):
        raise GateError(f"The gate runs on Ray {OLDEST_PROBED_RAY} and later, not on {spec}.")
    return version if len(version.release) > 2 else Version(f"{version.major}.{version.minor}.0")


def _at_path(spec: str) -> Source:
    # Links are not followed: a virtual environment's interpreter is a link that leads out of it.
    path = Path(spec if os.path.lexists(spec) else shutil.which(spec) or spec).absolute()
    if path.is_dir():
        inside = path / "bin" / "python", path / "report.json"
        path = next(filter(Path.exists, inside), path)
    if not path.is_file():
        raise GateError(
            f"{spec!r} is neither a Ray version, 'latest', 'current', a Python interpreter nor a "
            "saved report."
        )
    if os.access(path, os.X_OK) and path.suffix != ".json":
        return path
    return Saved(path, report.read(path).candidate)
