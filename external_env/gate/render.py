"""A report as people and CI systems read it. Text from a check stays text in every format."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from packaging.utils import canonicalize_name
from packaging.version import Version
from rich.console import Console
from rich.table import Table
from rich.text import Text

from external_env.gate.catalogue import CHECKS, kind_of, order
from external_env.gate.findings import Finding, Severity
from external_env.gate.report import GateReport
from external_env.gate.results import CheckResult, CheckStatus, Side

_ALWAYS_SHOWN = ("python", "ray", "torch", "gymnasium", "numpy", "pyarrow", "pandas")
_LONGEST_SUMMARY = 400
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_Rows = list[Sequence[str]]


def terminal(report: GateReport, console: Console) -> None:
    for header, *rows in _tallies(report), _packages(report):
        table = Table(*header, box=None, padding=(0, 3, 0, 0))
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table, "")
    # Left unwrapped, so that a name or a command can be searched for and copied.
    for findings in _by_check(report.findings).values():
        for finding in findings:
            label = f"{_label(finding):<14}", "bold red" if _blocks(finding) else "dim"
            line = Text.assemble(label, _printable(finding.name), "  ", _story(finding))
            console.print(line, soft_wrap=True)
        if any(map(_blocks, findings)):
            console.print(Text(f"{'':<14}$ {report.reproduce(findings[0])}", "dim"), soft_wrap=True)
    for check in _failing_throughout(report):
        console.print(Text(f"{'fails on both':<14}{_printable(check)}"), soft_wrap=True)
    for entry in report.stale_allowances:
        console.print(Text(f"{'stale':<14}{entry} is allowed, but was not found"), soft_wrap=True)
    console.print(Text(f"\n{_verdict(report)}", "bold"), soft_wrap=True)


def markdown(report: GateReport) -> str:
    parts = [f"## {_escape(_verdict(report))}", _table(_tallies(report))]
    blocking = [finding for finding in report.findings if _blocks(finding)]
    others = [finding for finding in report.findings if not _blocks(finding)]
    parts += _findings_in_markdown(report, blocking)
    if others:
        parts += _folded(f"{len(others)} other findings", _findings_in_markdown(report, others))
    if failing := _failing_throughout(report):
        parts.append(f"Failing on both sides: {', '.join(map(_escape, failing))}")
    if report.stale_allowances:
        stale = ", ".join(map(_escape, report.stale_allowances))
        parts.append(f"Stale entries in the allow file: {stale}")
    return "\n\n".join([*parts, _table(_packages(report))]) + "\n"


def junit(report: GateReport) -> str:
    """One case for each check, which fails if the check has a regression."""
    suite = ElementTree.Element("testsuite", name="external-env gate")
    properties = ElementTree.SubElement(suite, "properties")
    for name, *versions in _packages(report)[1:]:
        for role, version in zip(("baseline", "candidate"), versions, strict=True):
            ElementTree.SubElement(properties, "property", name=f"{role}.{name}", value=version)
    by_check = _by_check(report.findings)
    for check in sorted(report.baseline.results | report.candidate.results, key=order):
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"gate.{kind_of(check)}", name=_printable(check)
        )
        findings, result = by_check.get(check, []), report.candidate.results.get(check)
        lines = [f"{_label(finding)}: {finding.name} {_story(finding)}" for finding in findings]
        text = _printable("\n".join([*lines, *map(report.reproduce, findings[:1])]))
        if worst := next(filter(_blocks, findings), None):
            tag = "failure" if worst.severity is Severity.REGRESSION else "error"
            ElementTree.SubElement(case, tag, message=_story(worst)).text = text
            continue
        if result is None or result.status is not CheckStatus.PASSED:
            why = f"{result.status.value}: {result.detail}" if result else "not run"
            ElementTree.SubElement(case, "skipped", message=_printable(why))
        if text:
            ElementTree.SubElement(case, "system-out").text = text
    counted = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for name, child in counted.items():
        suite.set(name, str(len(suite.findall(f"testcase{child}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


# Stored reports hold the short forms.
_IN_WORDS = {
    "a window": "recent episodes",
    "a window, unevenly": "recent episodes, with unequal weights",
}


def compatibility_table(reports: Iterable[GateReport]) -> str:
    """A row for each Ray release on any side of the reports."""
    releases: dict[str, dict[str, CheckResult]] = {}
    for report in reports:
        for side in report.baseline, report.candidate:
            releases.setdefault(side.ray, {}).update(side.results)
    ran = {check for results in releases.values() for check in results}
    columns: dict[str, list[str]] = {}
    for check in CHECKS:
        kind, second, *_ = check.split("/")
        if check in ran and kind in ("contract", "known", "learning", "probe"):
            title = second if kind == "probe" else f"{kind}, {second}"
            columns.setdefault(title, []).append(check)
    rows: _Rows = [["Ray", *columns]]
    for ray in sorted(releases, key=Version):
        known = releases[ray]
        cells = ([known[c] for c in checks if c in known] for checks in columns.values())
        rows.append([ray, *map(_cell, cells)])
    return _table(rows)


def _cell(results: list[CheckResult]) -> str:
    passes = sum(result.status is CheckStatus.PASSED for result in results)
    if len(results) > 1 and passes:
        return f"{passes} of {len(results)}"
    if passes:
        values = map(str, results[0].values.values())
        return ", ".join(_IN_WORDS.get(each, each) for each in values) or "yes"
    words = {"no" if r.status is CheckStatus.FAILED else r.status.value for r in results}
    return ", ".join(sorted(words))


def _verdict(report: GateReport) -> str:
    regressions, unjudged = map(report.count, (Severity.REGRESSION, Severity.UNJUDGED))
    parts = [
        f"{regressions} regression{'s' * (regressions > 1)}" if regressions else "no regression"
    ]
    if unjudged:
        parts.append(f"{'and' if regressions else 'but'} {unjudged} could not run")
    if failing := _failing_throughout(report):
        parts.append(f"and {len(failing)} failing on both sides")
    others = [
        f"{name} {old} to {new}"
        for name, old, new in _packages(report)[1:]
        if old != new and name != "ray"
    ]
    also = f" ({', '.join(others)})" if others else ""
    return f"Ray {report.baseline.ray} to {report.candidate.ray}{also}: {', '.join(parts)}"


def _tallies(report: GateReport) -> _Rows:
    by_check = _by_check(report.findings)

    def outcome(side: Side, check: str, result: CheckResult) -> str:
        """A check that ran well, but whose values differ from the baseline's, has not passed."""
        differences = [finding for finding in by_check.get(check, ()) if finding.key]
        if side is report.baseline or not differences:
            return result.status.value
        return "regressed" if any(map(_blocks, differences)) else "changed"

    def tally(side: Side, kind: str) -> str:
        own = {check: result for check, result in side.results.items() if kind_of(check) == kind}
        results = list(own.values())
        counts = Counter(outcome(side, check, result) for check, result in own.items())
        words = [*(status.value for status in CheckStatus), "regressed", "changed"]
        text = ", ".join(f"{counts[word]} {word}" for word in words if counts[word])
        speeds = [r.detail for r in results if kind == "speed" and "steps/s" in r.detail]
        return f"{text} ({'; '.join(speeds)})" if speeds else text or "none"

    old, new = report.baseline, report.candidate
    kinds = dict.fromkeys(map(kind_of, sorted(old.results | new.results, key=order)))
    header = "Checks", f"Baseline: Ray {old.ray}", f"Candidate: Ray {new.ray}"
    return [header, *((kind, tally(old, kind), tally(new, kind)) for kind in kinds)]


def _packages(report: GateReport) -> _Rows:
    """The rest are in ``report.json``."""
    old, new = report.baseline.packages, report.candidate.packages
    names = [*_ALWAYS_SHOWN, *(name for name in old | new if name.startswith("tensorflow"))]
    for option, value in itertools.pairwise(report.options):
        if option == "--candidate-with" and not Path(value).exists():
            names.append(canonicalize_name(re.split(r"[^\w.-]", value)[0]))
    old, new = (
        {str(canonicalize_name(name)): v for name, v in side.items()} for side in (old, new)
    )
    rows = [(name, old.get(name, "none"), new.get(name, "none")) for name in dict.fromkeys(names)]
    return [("Package", "Baseline", "Candidate"), *rows]


def _failing_throughout(report: GateReport) -> list[str]:
    """Returns the checks that fail on both sides. Probes only describe RLlib, and are left out."""
    old, new = (
        [check for check, result in side.results.items() if result.status is CheckStatus.FAILED]
        for side in (report.baseline, report.candidate)
    )
    return [check for check in new if check in old and kind_of(check) != "probe"]


def _by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    grouped: dict[str, list[Finding]] = {}
    for finding in findings:
        grouped.setdefault(finding.check, []).append(finding)
    return grouped


def _blocks(finding: Finding) -> bool:
    return finding.severity is not Severity.CHANGE and not finding.allowed_because


def _label(finding: Finding) -> str:
    return "allowed" if finding.allowed_because else finding.severity.value


def _story(finding: Finding) -> str:
    story = " ".join(finding.summary.split())
    if len(story) > _LONGEST_SUMMARY:
        story = f"{story[:_LONGEST_SUMMARY]}..."
    if finding.first_release:
        story += f" (first in Ray {finding.first_release})"
    if finding.allowed_because:
        story += f" (allowed: {' '.join(finding.allowed_because.split())})"
    return _printable(story)


def _findings_in_markdown(report: GateReport, findings: list[Finding]) -> Iterator[str]:
    if findings:
        rows = [(_label(finding), finding.name, _story(finding)) for finding in findings]
        yield _table([("", "Check", "Finding"), *rows])
        commands = _printable("\n".join(dict.fromkeys(map(report.reproduce, findings))))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", commands))])
        yield f"To reproduce:\n\n{fence}sh\n{commands}\n{fence}"


def _folded(title: str, parts: Iterable[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", *parts, "</details>"]


def _table(rows: _Rows) -> str:
    header, *body = (f"| {' | '.join(map(_escape, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _escape(text: str) -> str:
    harmless = "-/.,:;'\"()=+?%"
    one_line = " ".join(_printable(text).split())
    return "".join(
        f"\\{c}" if c in string.punctuation and c not in harmless else c for c in one_line
    )


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
