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

from external_env._messages import counted
from external_env.gate.catalogue import CHECKS, is_recipes_answer, kind_of, order
from external_env.gate.causes import by_check, earliest, likely_causes, stock_and_recipes
from external_env.gate.findings import Finding, Severity
from external_env.gate.report import GateReport
from external_env.gate.results import CheckResult, CheckStatus, Side

_ALWAYS_SHOWN = ("python", "ray", "torch", "gymnasium", "numpy", "pyarrow", "pandas")
_LONGEST_SUMMARY = 400
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_Rows = list[Sequence[str]]


def terminal(report: GateReport, console: Console) -> None:
    def say(*parts: str | tuple[str, str]) -> None:
        # Left unwrapped, so that a name or a command can be searched for and copied.
        console.print(Text.assemble(*parts), soft_wrap=True)

    say((_verdict(report), "bold"))
    for line in _summary(report):
        say(f"  {line}")
    for header, *rows in _tallies(report), _packages(report):
        table = Table(*header, box=None, padding=(0, 3, 0, 0))
        for row in rows:
            table.add_row(*map(Text, row))
        console.print("", table)
    console.print()
    for finding, story in sorted(
        _one_for_each_check(report.findings), key=lambda e: not e[0].blocks
    ):
        label = f"{_label(finding):<14}", "bold red" if finding.blocks else "dim"
        say(label, _printable(finding.name), "  ", story)
    for check in _failing_throughout(report):
        say(f"{'fails on both':<14}{_printable(check)}")
    for entry in report.stale_allowances:
        say(f"{'stale':<14}{entry} is allowed, but was not found")
    for _, example in likely_causes(report):
        say((f"{'to reproduce':<14}$ {_printable(report.reproduce(example))}", "dim"))


def _summary(report: GateReport) -> Iterator[str]:
    for sentence, example in likely_causes(report):
        yield f"{sentence} {_printable(example.name)}: {_story(example)}"
    yield from stock_and_recipes(report)


def _one_for_each_check(findings: Iterable[Finding]) -> Iterator[tuple[Finding, str]]:
    """Yields each check's earliest finding, with its story. ``report.json`` has them all."""
    for own in by_check(findings).values():
        first = earliest(own)
        more = sum(_label(each) == _label(first) for each in own) - 1
        yield first, _story(first) + f" (and {more} more)" * bool(more)


def markdown(report: GateReport) -> str:
    summary = "\n".join(f"- {_escape(line)}" for line in _summary(report))
    parts = [f"## {_escape(_verdict(report))}", *filter(None, [summary]), _table(_tallies(report))]
    blocking = [finding for finding in report.findings if finding.blocks]
    others = [finding for finding in report.findings if not finding.blocks]
    parts += _findings_in_markdown(report, blocking)
    if others:
        parts += _folded(
            f"{len(by_check(others))} checks with other findings",
            _findings_in_markdown(report, others),
        )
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
    grouped = by_check(report.findings)
    for check in sorted(report.baseline.results | report.candidate.results, key=order):
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"gate.{kind_of(check)}", name=_printable(check)
        )
        findings, result = grouped.get(check, []), report.candidate.results.get(check)
        lines = [f"{_label(finding)}: {finding.name} {_story(finding)}" for finding in findings]
        text = _printable("\n".join([*lines, *map(report.reproduce, findings[:1])]))
        if worst := next((each for each in findings if each.blocks), None):
            tag = "error" if worst.severity is Severity.UNJUDGED else "failure"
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
            title += ", our recipes" * is_recipes_answer(check)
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
    regressions, unjudged, faults = (
        len(by_check(each for each in report.findings if each.counts_as(severity)))
        for severity in (Severity.REGRESSION, Severity.UNJUDGED, Severity.FAULT)
    )
    parts = [counted(regressions, "regression") if regressions else "no regression"]
    if unjudged:
        parts.append(f"{'and' if regressions else 'but'} {unjudged} could not run")
    if faults:
        parts.append(f"and {faults} of our recipes wrong")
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
    grouped = by_check(report.findings)

    def outcome(side: Side, check: str, result: CheckResult) -> str:
        """A check that ran well, but whose values differ from the baseline's, has not passed."""
        differences = [finding for finding in grouped.get(check, ()) if finding.key]
        if side is report.baseline or not differences:
            return result.status.value
        return "regressed" if any(each.blocks for each in differences) else "changed"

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
    found = by_check(report.findings)
    return [c for c in new if c in old and c not in found and kind_of(c) != "probe"]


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
        rows = [(_label(each), each.name, story) for each, story in _one_for_each_check(findings)]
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
