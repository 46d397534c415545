"""Compares two sides' results. Pure."""

import enum
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from external_env.gate.catalogue import CHECKS, order
from external_env.gate.results import Result, Side, Status

# Two builds of one library may round float32 differently.
_TOLERANCE = 1e-4


class Severity(str, enum.Enum):
    REGRESSION = "regression"
    UNJUDGED = "could not run"
    """The candidate gave no verdict, and the baseline no pass to hold it to."""
    CHANGE = "change"


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    summary: str
    key: str = ""
    """Which of the check's values it is about; empty if it is about the status."""
    allowed_because: str = ""
    first_release: str = ""
    """What bisection found."""

    @property
    def name(self) -> str:
        return f"{self.check}:{self.key}" if self.key else self.check

    def counts_as(self, severity: Severity) -> bool:
        return self.severity is severity and not self.allowed_because


def compare(baseline: Side, candidate: Side) -> list[Finding]:
    """The worst first."""
    findings: list[Finding] = []
    for check in sorted(baseline.results | candidate.results, key=order):
        old, new = baseline.results.get(check), candidate.results.get(check)
        if old and new and old.status is new.status is Status.PASSED:
            findings += _compare_values(check, old.values, new.values)
        else:
            findings += _compare_status(check, old, new)
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def _compare_status(check: str, old: Result | None, new: Result | None) -> Iterator[Finding]:
    before, after = (result.status.value if result else "not run" for result in (old, new))
    summary = f"{before} -> {after}" + (f": {new.detail}" if new and new.detail else "")
    if old and old.status is Status.PASSED:
        if new and new.status is Status.FAILED and check in CHECKS and CHECKS[check].loss:
            summary = f"{CHECKS[check].loss}: {new.detail}"
        yield Finding(check, Severity.REGRESSION, summary)
    elif new and new.status in (Status.ERROR, Status.TIMED_OUT):
        yield Finding(check, Severity.UNJUDGED, summary)
    elif before != after:
        yield Finding(check, Severity.CHANGE, summary)


def _compare_values(check: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Finding]:
    matters = check in CHECKS and CHECKS[check].alters_training
    severity = Severity.REGRESSION if matters else Severity.CHANGE
    for key in sorted(old | new):
        if key not in old:  # Something more alters nothing that was there.
            yield Finding(check, Severity.CHANGE, "is new", key)
        elif key not in new:
            yield Finding(check, severity, "is gone", key)
        elif difference := _difference(old[key], new[key]):
            yield Finding(check, severity, difference, key)


def _difference(old: Any, new: Any, path: str = "") -> str | None:
    """The first one."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        parts = (_difference(old[key], new[key], f"{path} {key}") for key in old)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = (_difference(old[i], new[i], f"{path}[{i}]") for i in range(len(old)))
    else:
        is_same = old == new
        if isinstance(old, float) and isinstance(new, float):
            is_same = math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10)
        return None if is_same else f"{path} was {_show(old)}, is {_show(new)}".strip()
    return next(filter(None, parts), None)


def _show(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
