"""Compares two sides' results. Pure."""

import enum
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from external_env.gate.catalogue import CHECKS, PYTEST, Check, is_recipes_answer, kind_of, order
from external_env.gate.results import CheckResult, CheckStatus, Side

# Lists of different lengths are shown only if one has no more entries than this.
_SHORT = 4


class Severity(str, enum.Enum):
    REGRESSION = "regression"
    UNJUDGED = "could not run"
    """The candidate gave no verdict, and the baseline no pass to hold it to."""
    FAULT = "wrong answer"
    """One of our recipes learns a wrong answer, and did so on the baseline too."""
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

    @property
    def blocks(self) -> bool:
        return self.severity is not Severity.CHANGE and not self.allowed_because

    def counts_as(self, severity: Severity) -> bool:
        return self.severity is severity and not self.allowed_because


def compare(baseline: Side, candidate: Side) -> list[Finding]:
    """Returns the findings, with the worst first."""
    findings: list[Finding] = []
    for check in sorted(baseline.results | candidate.results, key=order):
        old, new = baseline.results.get(check), candidate.results.get(check)
        if old and new and old.status is new.status is CheckStatus.PASSED:
            findings += _compare_values(check, old.values, new.values)
        else:
            findings += _compare_status(check, old, new)
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def _compare_status(
    check: str, old: CheckResult | None, new: CheckResult | None
) -> Iterator[Finding]:
    before, after = (result.status.value if result else "not run" for result in (old, new))
    summary = f"{before} -> {after}" + (f": {new.detail}" if new and new.detail else "")
    if old and old.status is CheckStatus.PASSED:
        if new and new.status is CheckStatus.FAILED and check in CHECKS and CHECKS[check].loss:
            summary = f"{CHECKS[check].loss}: {new.detail}"
        yield Finding(check, Severity.REGRESSION, summary)
    elif new and new.status in (CheckStatus.ERROR, CheckStatus.TIMED_OUT):
        yield Finding(check, Severity.UNJUDGED, summary)
    elif new and new.status is CheckStatus.FAILED and is_recipes_answer(check):
        yield Finding(check, Severity.FAULT, new.detail)
    elif old is None and new is not None:
        yield Finding(check, Severity.CHANGE, f"is new, and {summary.removeprefix('not run -> ')}")
    elif before != after:
        yield Finding(check, Severity.CHANGE, summary)


def _compare_values(check: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Finding]:
    is_test, known = kind_of(check) == PYTEST, CHECKS.get(check, Check(check, ""))
    severity = Severity.REGRESSION if known.alters_training or is_test else Severity.CHANGE
    for key in sorted(old | new):
        if key not in old:  # Something more alters nothing that was there.
            yield Finding(check, Severity.CHANGE, "is new", key)
        elif key not in new:
            # A renamed metric or setting changes no weight. If it does, the weights show that.
            is_name = key.startswith("term ") or check == "fingerprint/loss-defaults"
            yield Finding(check, Severity.CHANGE if is_name else severity, "is gone", key)
        elif difference := (
            _drift(old[key], new[key])
            if is_test
            else _difference(old[key], new[key], known.tolerance)
        ):
            yield Finding(check, severity, difference, key)


def _drift(old: dict[str, float], new: dict[str, float]) -> str | None:
    """Compares a number from ``gate_metric`` within the tolerance that came with it."""
    allowed = max(new["abs"], new["rel"] * abs(old["value"]))
    if abs(new["value"] - old["value"]) <= allowed:
        return None
    return f"was {old['value']:.6g}, is {new['value']:.6g}, more than {allowed:.3g} away"


def _difference(old: Any, new: Any, tolerance: float, path: str = "") -> str | None:
    """Describes the first difference, if there is one."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        parts = (_difference(old[key], new[key], tolerance, f"{path} {key}") for key in old)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = (_difference(old[i], new[i], tolerance, f"{path}[{i}]") for i in range(len(old)))
    elif isinstance(old, list) and isinstance(new, list) and min(len(old), len(new)) > _SHORT:
        return f"{path} had {len(old)} entries, has {len(new)}".strip()
    else:
        is_same = old == new
        if isinstance(old, float) and isinstance(new, float):
            is_same = math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance / 10)
            is_same |= math.isnan(old) and math.isnan(new)
        return None if is_same else f"{path} was {_show(old)}, is {_show(new)}".strip()
    return next(filter(None, parts), None)


def _show(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
