"""The rules, and what a check says about each."""

import enum
import functools
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from external_env.errors import ExternalEnvError
from external_env.testing._call_log import Entry, in_order

_LONGEST_TRACE = 8

# Users' CI refers to these ids, so they never change.
PROTOCOL_RULES = {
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
DATA_RULES = {
    "rewards-present": "steps get rewards",
    "rewards-vary": "some behaviour earns more than other behaviour",
    "rewards-per-step": "a reward is for one step, and is logged once",
    "rewards-on-time": "a reward goes to the action that earned it",
    "rewards-reach-all": "every agent and every episode gets its rewards",
    "observations-vary": "no part of the observation is constant, or a copy of another",
    "observations-fresh": "an observation shows the state after the latest action",
    "observations-precise": "observations survive the conversion to float32",
    "last-observation": "an episode ends with the observation after its last action",
    "time-limit-truncates": "a time limit is reported as truncation, and only a time limit",
    "episodes-closed": "an episode that is started is ended too",
    "one-call-per-step": "a step has one get_action or one log_action",
    "logp-matches": "action_logp agrees with how often each action is logged",
    "scales-learnable": "observations and rewards have sizes that a network can learn from",
    "actions-matter": "every part of the action has an effect, over its whole range",
    "actions-on-time": "an action takes effect in its own step",
}
REPLAY_RULES = {
    "seed-repeats": "the same seed and the same actions repeat a run",
    "seeds-differ": "another seed, or a later episode, gives other data",
    "effects-stay-home": "an action changes its own episode and agent, not only others",
    "episodes-reset": "an episode does not inherit state from the one before",
}
SCORE_RULES = {"returns-match-score": "an episode's return agrees with the simulator's own score"}
SERVING_RULES = PROTOCOL_RULES | DATA_RULES | REPLAY_RULES | SCORE_RULES
ADAPTER_RULES = PROTOCOL_RULES | {
    "steps-match": "each step of the env is reported once",
    "observations-match": "each action is asked or logged with the latest observation",
    "actions-match": "the action executed is the one given or logged",
    "rewards-match": "each step gets its own reward",
    "final-observation": "an episode ends with its last observation",
    "endings-match": "truncation and termination are told apart",
    "episodes-end": "an episode ends when the env's does",
    "episodes-separate": "one episode's values stay out of another",
    "seeds-once": "no two episodes are reset with the same seed",
}
_DESCRIPTIONS = SERVING_RULES | ADAPTER_RULES


class Status(enum.Enum):
    """How a rule ended.

    ``SUSPECT`` means that the data looks wrong, and fails the check until it is mended or accepted.
    A ``NOTE`` is worth knowing, and fails nothing.
    """

    PASSED = "passed"
    NOTE = "note"
    FAILED = "failed"
    SUSPECT = "suspect"
    NOT_EXERCISED = "not exercised"


@dataclass(frozen=True)
class Result:
    """How one rule ended.

    Attributes:
        rule: The rule's id.
        status: For ``PASSED`` and ``NOT_EXERCISED``, the next five fields are usually empty.
        expected: What the rule looked for.
        actual: What it saw instead.
        cause: The likely cause, and what to do about it.
        trace: A few calls that show it, in the order that they were made.
        location: The file and line of the call, as ``path:line``.
        accepted: The reason from ``expect`` for which a suspicion counts as passed.
        subjects: What the rule's findings are about, such as ``observation[2]``. The key
            ``rule:subject`` of ``expect`` accepts one of them.
        reason: Why the rule was not exercised.
    """

    rule: str
    status: Status
    expected: str = ""
    actual: str = ""
    cause: str = ""
    trace: tuple[str, ...] = ()
    location: str = ""
    accepted: str = ""
    subjects: tuple[str, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        headline = f"{self.status.value:<14}{self.rule}: {_DESCRIPTIONS[self.rule]}"
        parts = {
            "expected": self.expected,
            "actual": self.actual,
            "where": self.location,
            "trace": "\n".join(self.trace),
            "likely cause": self.cause,
            "reason": self.reason,
        }
        if self.status is Status.SUSPECT:
            keys = [f"{self.rule}:{subject}" for subject in self.subjects] or [self.rule]
            parts["to accept"] = "\n".join(keys)
        if self.status is Status.NOTE:
            parts = {"actual": self.actual, "advice": self.cause}
        if self.accepted:
            parts = {"actual": self.actual, "accepted": self.accepted}
        details = [
            f"    {label + ':':<14}{textwrap.indent(text, ' ' * 18).lstrip()}"
            for label, text in parts.items()
            if text
        ]
        return "\n".join([headline, *details])


class ConformanceError(ExternalEnvError, AssertionError):
    """A conformance rule failed."""

    code = "conformance"


class SuspectWarning(UserWarning):
    """A rule found data that looks wrong, in a check with ``strict=False``."""


@dataclass(frozen=True)
class Report:
    """One ``Result`` for each rule. Print it to read it, or look one up with ``report[rule_id]``.

    Attributes:
        steps: How many steps the rules on the data have seen.
        episodes: How many episodes ended within those steps.
        strict: Whether suspect rules count as failures.
    """

    results: tuple[Result, ...]
    steps: int = 0
    episodes: int = 0
    strict: bool = True

    @property
    def suspects(self) -> list[Result]:
        """The rules that found something that looks wrong, but may be intended."""
        return [result for result in self.results if result.status is Status.SUSPECT]

    @property
    def failures(self) -> list[Result]:
        """The rules that failed. With ``strict``, the suspect ones are among them."""
        failing = (Status.FAILED, Status.SUSPECT) if self.strict else (Status.FAILED,)
        return [result for result in self.results if result.status in failing]

    @property
    def ok(self) -> bool:
        """Whether there are no failures. Some rules may not have been exercised."""
        return not self.failures

    def raise_for_failures(self) -> None:
        """Raises ``ConformanceError`` unless it is ``ok``. Other suspect rules give warnings."""
        if self.failures:
            raise ConformanceError("\n".join(map(str, self.failures)))
        for result in self.suspects:
            warnings.warn(str(result), SuspectWarning, stacklevel=2)

    def __getitem__(self, rule: str) -> Result:
        return {result.rule: result for result in self.results}[rule]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __bool__(self) -> bool:
        return self.ok  # Or `assert check_adapter(...)` could never fail.

    def __str__(self) -> str:
        counts = Counter(result.status for result in self.results)
        lines = [*map(str, self.results), ""]
        if self.steps:
            lines.append(f"Saw {self.steps:,} steps, and the ends of {self.episodes:,} episodes.")
        if self.suspects:
            lines.append(
                "A suspect rule fails the check. "
                * self.strict
                + "If what it found is intended, accept that with expect={KEY: REASON}, or "
                "--expect KEY=REASON."
            )
        return "\n".join(
            [
                *lines,
                ", ".join(
                    f"{counts[s]} {s.value}" for s in Status if counts[s] or s is not Status.NOTE
                ),
            ]
        )


def passed(rule: str) -> Result:
    return Result(rule, Status.PASSED)


def not_exercised(rule: str, reason: str) -> Result:
    return Result(rule, Status.NOT_EXERCISED, reason=reason)


def finding(
    status: Status,
    rule: str,
    expected: str,
    actual: str,
    cause: str,
    calls: Iterable[Entry] = (),
    at: str = "",
    subject: str = "",
) -> Result:
    """Its location is that of the last call named ``at``, or of the last call."""
    entries = in_order(calls)[-_LONGEST_TRACE:]
    located = sorted((e for e in entries if e.location), key=lambda entry: entry.name == at)
    location, trace = located[-1].location if located else "", tuple(map(str, entries))
    subjects = (subject,) if subject else ()
    return Result(rule, status, expected, actual, cause, trace, location, subjects=subjects)


failed = functools.partial(finding, Status.FAILED)
suspect = functools.partial(finding, Status.SUSPECT)
note = functools.partial(finding, Status.NOTE)
