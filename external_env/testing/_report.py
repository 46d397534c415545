"""The rules, and what a check says about each."""

import enum
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from external_env.errors import ExternalEnvError

# Users' CI refers to these ids, so they never change.
SERVING_RULES = {
    "builds": "the factory returns a new ExternalEnv",
    "loop-runs": "run() does not raise",
    "call-order": "every call is for an open episode",
    "reward-follows-action": "no reward comes before an episode's first action",
    "observations-in-space": "observations fit the observation space",
    "actions-in-space": "logged actions fit the action space",
    "returns-valid": "rewards are finite numbers, and infos are dicts",
    "fragments-fill": "truncate_episodes gives exact batches of the reported steps",
    "episodes-fill": "complete_episodes gives batches of whole episodes",
    "logged-actions-kept": "logged actions reach the batch as they were logged",
    "clean-shutdown": "close() ends the loop",
}
ADAPTER_RULES = SERVING_RULES | {
    "steps-match": "each step of the env is reported once",
    "observations-match": "each action is asked or logged with the latest observation",
    "actions-match": "the action executed is the one given or logged",
    "rewards-match": "each step gets its own reward",
    "final-observation": "an episode ends with its last observation",
    "endings-match": "truncation and termination are told apart",
    "episodes-end": "an episode ends when the env's does",
    "episodes-separate": "one episode's values stay out of another",
}


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_EXERCISED = "not exercised"


@dataclass(frozen=True)
class Result:
    """How one rule ended. The last four fields are empty unless it failed."""

    rule: str
    status: Status
    expected: str = ""
    actual: str = ""
    cause: str = ""
    """The likely cause, and what to do about it."""
    trace: tuple[str, ...] = ()
    """The fewest calls that show the failure, in the order that they were made."""

    def __str__(self) -> str:
        headline = f"{self.status.value:<14}{self.rule}: {ADAPTER_RULES[self.rule]}"
        if self.status is not Status.FAILED:
            return headline
        parts = {
            "expected": self.expected,
            "actual": self.actual,
            "trace": "\n".join(self.trace),
            "likely cause": self.cause,
        }
        details = [
            f"    {label + ':':<14}{textwrap.indent(text, ' ' * 18).lstrip()}"
            for label, text in parts.items()
            if text
        ]
        return "\n".join([headline, *details])


class ConformanceError(ExternalEnvError, AssertionError):
    """A conformance rule failed."""

    code = "conformance"


@dataclass(frozen=True)
class Report:
    """One ``Result`` for each rule; ``report[rule_id]`` finds one. Print it to read it."""

    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status is Status.FAILED]

    @property
    def ok(self) -> bool:
        """Whether no rule failed. Some may not have been exercised."""
        return not self.failures

    def raise_for_failures(self) -> None:
        """Raises ``ConformanceError``, an ``AssertionError``, unless the report is ``ok``."""
        if self.failures:
            raise ConformanceError("\n".join(map(str, self.failures)))

    def __getitem__(self, rule: str) -> Result:
        return {result.rule: result for result in self.results}[rule]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __bool__(self) -> bool:
        return self.ok  # Or `assert check_adapter(...)` could never fail.

    def __str__(self) -> str:
        counts = Counter(result.status for result in self.results)
        totals = ", ".join(f"{counts[status]} {status.value}" for status in Status)
        return "\n".join([*map(str, self.results), "", totals])


def passed(rule: str) -> Result:
    return Result(rule, Status.PASSED)


def failed(
    rule: str, expected: str, actual: str, cause: str, trace: tuple[str, ...] = ()
) -> Result:
    return Result(rule, Status.FAILED, expected, actual, cause, trace)


def summarise(rules: dict[str, str], findings: list[Result]) -> Report:
    """A rule fails on any failure, shown by the shortest trace; it needs a finding to pass."""

    def verdict(rule: str) -> Result:
        return min(
            (finding for finding in findings if finding.rule == rule),
            key=lambda finding: (finding.status is not Status.FAILED, len(finding.trace)),
            default=Result(rule, Status.NOT_EXERCISED),
        )

    return Report(tuple(map(verdict, rules)))
