"""One run of the gate, from its arguments to the files that it leaves."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from external_env.gate import allow, comparison, environments, render, sides
from external_env.gate.bisection import first_showing
from external_env.gate.catalogue import PYTEST, Selection, kind_of
from external_env.gate.findings import Finding, Severity, compare
from external_env.gate.process import copy_our_packages
from external_env.gate.report import GateReport
from external_env.gate.results import CheckResult, CheckStatus, GateError

_OUTPUTS = {
    "report.json": GateReport.to_json,
    "junit.xml": render.junit,
    "report.md": render.markdown,
}


@dataclass(frozen=True)
class GateRequest:
    baseline: str
    candidate: str
    selection: Selection
    test_paths: list[str]
    requirements: list[str]
    limit_s: float | None
    allow_file: Path | None
    bisect: bool
    cache: Path
    out: Path
    candidate_changes: tuple[str, ...] = ()

    def options(self) -> list[str]:
        options = [word for each in self.requirements for word in ("--with", each)]
        options += [word for each in self.candidate_changes for word in ("--candidate-with", each)]
        for flag, path in (
            ("--config", self.selection.experiment),
            ("--checkpoint", self.selection.checkpoint),
        ):
            options += [flag, path] if path else []
        if self.selection.framework != "torch":
            options += ["--framework", self.selection.framework]
        return options + ([] if self.limit_s is None else ["--timeout", f"{self.limit_s:g}"])


def run(
    request: GateRequest, say: Callable[[str], object], on_progress: Callable[[str, str], object]
) -> GateReport:
    """``say`` gets lines to print, and ``on_progress`` each side's role and current check."""
    entries = allow.read(request.allow_file) if request.allow_file else []
    sources = [sides.resolve(request.baseline), sides.resolve(request.candidate)]
    if request.candidate_changes and request.candidate == sides.CURRENT:
        sources[1] = Version(
            metadata.version("ray")
        )  # The gate never changes an environment of yours.
    _refuse_mistakes(request, sources)
    _clear_outputs(request.out, sources)
    cached = environments.Environments(
        request.cache, tuple(request.requirements), request.selection.framework, say
    )
    with tempfile.TemporaryDirectory(prefix="external-env-gate-") as packages:
        copy_our_packages(Path(packages))
        setup = comparison.Setup(
            cached, Path(packages), request.limit_s, on_progress, request.candidate_changes
        )
        baseline, candidate = comparison.run(
            setup, sources, request.selection, request.test_paths, request.out
        )
        for side, spec in (baseline, request.baseline), (candidate, request.candidate):
            side.spec = side.ray if spec == "latest" else spec
        findings = allow.apply(entries, compare(baseline, candidate))
        if not findings and not any(map(_has_verdict, candidate.results.items())):
            raise GateError("No check could pass or fail on the candidate, so nothing is known.")
        stale = allow.stale(entries, findings, request.selection)
        report = GateReport(
            baseline, candidate, findings, request.options(), request.test_paths, stale
        )
        _write(report, request.out)
        if request.bisect:
            _bisect(report, request, setup, sources[0], say)
            _write(report, request.out)
    return report


def _refuse_mistakes(request: GateRequest, sources: list[sides.Source]) -> None:
    for path in request.test_paths:
        if not Path(path.partition("::")[0]).exists():
            raise GateError(f"There are no tests at {path}.")
    for pattern in request.selection.only:
        is_for_tests = request.test_paths and pattern.startswith((PYTEST, "*"))
        if not (is_for_tests or dataclasses.replace(request.selection, only=(pattern,)).checks()):
            raise GateError(f"--only {pattern!r} names no check of this run. Try 'contract/*'.")
    for own in request.selection.experiment, request.selection.checkpoint:
        if own and not Path(own).exists():
            raise GateError(f"There is nothing at {own}.")
    if request.candidate_changes and not isinstance(sources[1], Version):
        raise GateError(
            "--candidate-with changes an environment that the gate builds. Give --candidate as a "
            "Ray version, or leave it out."
        )
    if request.requirements and not (
        request.bisect or any(isinstance(s, Version) for s in sources)
    ):
        raise GateError(
            "--with adds to the environments that the gate builds, and neither side is a version."
        )


def _has_verdict(outcome: tuple[str, CheckResult]) -> bool:
    check, result = outcome
    return check != PYTEST and result.status in (CheckStatus.PASSED, CheckStatus.FAILED)


def _clear_outputs(folder: Path, sources: list[sides.Source]) -> None:
    """An earlier pass must not stand there if this run cannot finish."""
    inputs = [source.file.resolve() for source in sources if isinstance(source, sides.Saved)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _OUTPUTS:
            if (folder / name).resolve() not in inputs:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise GateError(f"Cannot write to {folder}: {error.strerror}.") from error


def _write(report: GateReport, folder: Path) -> None:
    for name, to_text in _OUTPUTS.items():
        (folder / name).write_text(to_text(report), encoding="utf-8", errors="replace")


def _bisect(
    report: GateReport,
    request: GateRequest,
    setup: comparison.Setup,
    baseline: sides.Source,
    say: Callable[[str], object],
) -> None:
    """Regressions only, unless checks were named: each release that is tried costs a minute."""
    start, end = Version(report.baseline.ray), Version(report.candidate.ray)
    between = [r for r in environments.releases() if min(start, end) < r < max(start, end)]
    releases = [*sorted(between, reverse=end < start), end]

    @functools.cache
    def findings_at(check: str, release: Version) -> list[Finding] | None:
        say(f"Bisecting {check}: Ray {release}")
        selection = dataclasses.replace(request.selection, only=(check,))
        paths = request.test_paths if kind_of(check) == PYTEST else []
        try:
            with tempfile.TemporaryDirectory() as folder:
                return compare(
                    *comparison.run(setup, [baseline, release], selection, paths, Path(folder))
                )
        except GateError as error:
            say(f"Leaving out Ray {release}: {error}")
            return None

    def shows(finding: Finding, release: Version) -> bool | None:
        found = findings_at(finding.check, release)
        return (
            None if found is None else any(f.name in (finding.name, finding.check) for f in found)
        )

    for i, finding in enumerate(report.findings):
        if start != end and (request.selection.only or finding.counts_as(Severity.REGRESSION)):
            suspects = first_showing(releases, functools.partial(shows, finding))
            first = " or ".join(map(str, suspects))
            report.findings[i] = dataclasses.replace(finding, first_release=first)
