"""Sums a report up in a few lines: where in training the sides part, and in which setups. Pure."""

import re
from collections.abc import Iterable, Iterator

from external_env._messages import counted
from external_env.gate.catalogue import PYTEST, RECIPE, STOCK, is_recipes_answer, kind_of
from external_env.gate.findings import Finding, Severity
from external_env.gate.report import GateReport
from external_env.gate.results import CheckStatus

_MOST_LINES, _MOST_NAMES = 5, 3
_ALGORITHM = re.compile(r"(pg|ppo|appo|impala|dqn|sac|bc|marwil|cql)\b-?(.*)")

_YOURS = "your own tests and policy"
# The stages of training in their order, each with a pattern for a finding's name and summary. What
# differs at one stage differs at all later ones, so a check's earliest finding names the cause.
_STAGES = {
    "a crash or a hang": r"\S+ \w+ -> (error|timed out)",
    "a changed default": r"fingerprint/\w+-defaults",
    "sampling": r"contract/|fingerprint/\w+/sample",
    "exploration": r"known/\w+/exploration",
    "the replay buffer": r"update/\w+/(replay|priorities)",
    "the train batch's columns": r"\S+:(rewards|new_obs|terminateds) ",
    "the network or its action distribution": r"\S+(:action_logp|distributions|-actions)",
    "advantages and value targets": r"\S+(:advantages|:value_targets|/gae|/vtrace) ",
    "the train batch": r"fingerprint/\w+/\w+-batch",
    "the loss": r"\S+:term \S+ \[0\]|known/\w+/\w+-loss",
    "the optimizer or the target networks": r"\S+:(targets start|(target )?weights after two)",
    "schedules, or other state of the learner": r"\S+:(term|(target )?weights after four)",
    "saving and restoring": r"checkpoint/|known/\w+/resume|.*after a restore",
    "syncing with runners": r"\S+(:runner's weights after (two|four)|-remote(?!:.*resuming))",
    "resuming": r".*after resuming",
    "what is learned": r"known/|learning/",
    "the speed of sampling": r"speed/",
    "RLlib's own classes": r"probe/",
    "an update that no longer works": r"update/",
    _YOURS: r"",
}


def stage_of(finding: Finding) -> int:
    if kind_of(finding.check) == PYTEST:  # A test's name says nothing about RLlib.
        return list(_STAGES).index(_YOURS)
    text = f"{finding.name} {finding.summary}"
    return next(i for i, pattern in enumerate(_STAGES.values()) if re.match(pattern, text))


def earliest(findings: Iterable[Finding]) -> Finding:
    """Returns the finding from which a check's others are likely to follow."""
    return min(findings, key=lambda each: (not each.blocks, stage_of(each)))


def by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    grouped: dict[str, list[Finding]] = {}
    for finding in findings:
        grouped.setdefault(finding.check, []).append(finding)
    return grouped


def likely_causes(report: GateReport) -> Iterator[tuple[str, Finding]]:
    """Yields a sentence for each stage at which checks first differ, and an example."""
    stages: dict[tuple[int, str], list[Finding]] = {}
    for own in by_check(each for each in report.findings if each.blocks).values():
        stage = stage_of(first := earliest(own))
        # Crashes have one cause only if they have the same error.
        stages.setdefault((stage, "" if stage else first.summary.split(": ", 1)[-1]), []).append(
            first
        )
    for (stage, _), own in sorted(stages.items())[:_MOST_LINES]:
        lead = "Our recipe is wrong" if own[0].severity is Severity.FAULT else "Likely cause"
        count = counted(len(own), "check")
        yield (
            f"{lead}: {list(_STAGES)[stage]}{_scope([each.check for each in own])} ({count}).",
            own[0],
        )


def stock_and_recipes(report: GateReport) -> Iterator[str]:
    """Says which of RLlib's own algorithms learn a wrong answer, and whether our recipe is safe."""
    results, wrong = report.candidate.results, dict[str, list[str]]()
    for check, result in results.items():
        if check.endswith(f"-{STOCK}") and result.status is CheckStatus.FAILED:
            ours = results.get(check.removesuffix(STOCK) + RECIPE)
            is_safe = ours is not None and ours.status is CheckStatus.PASSED
            verdict = "Our recipe learns the right one." if is_safe else ""
            wrong.setdefault(verdict, []).append(check)
    for verdict, checks in wrong.items():
        names = ", ".join(f"{_parts(check)[1]} ({_parts(check)[0]} stack)" for check in checks)
        yield f"RLlib's own class learns a wrong answer for {names}. {verdict}".strip()


def _parts(check: str) -> tuple[str, str, str]:
    """Returns a check's API stack, algorithm and variant. Each is empty if it has none."""
    if check.count("/") != 2 or kind_of(check) == PYTEST:
        return "", "", ""
    _, stack, name = check.split("/")
    found = _ALGORITHM.match(name)
    return (stack, found[1].upper(), found[2]) if found else (stack, "", "")


def _scope(checks: list[str]) -> str:
    """Returns what all these checks have in common."""
    stacks, algorithms, variants = (
        sorted(set(own)) for own in zip(*map(_parts, checks), strict=True)
    )
    text = ""
    if "" not in algorithms and len(algorithms) <= _MOST_NAMES:
        text += f", in {' and '.join(algorithms)}"
    if all(map(is_recipes_answer, checks)):
        text += ", with our recipe"
    elif len(variants) == 1 and variants[0]:
        text += f", in the variant '{variants[0]}'"
    return text + (f", on the {stacks[0]} API stack" if stacks in (["new"], ["old"]) else "")
