"""Makes one result for each rule of all that the runs have found, and applies ``expect``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from external_env._messages import nearest
from external_env.errors import ConfigurationError
from external_env.testing._report import Result, Status, not_exercised

_WORST_FIRST = (Status.FAILED, Status.SUSPECT, Status.NOTE, Status.PASSED, Status.NOT_EXERCISED)
_FINDINGS = (Status.FAILED, Status.SUSPECT)

# The mistake that a rule finds also sets off these others, whose advice would then mislead.
_CONSEQUENCES = {
    "one-call-per-step": (
        *("rewards-present", "rewards-on-time", "observations-fresh", "last-observation"),
        *("actions-on-time", "episodes-reset"),
    ),
    "rewards-per-step": ("rewards-on-time", "returns-match-score"),
    "observations-fresh": ("actions-on-time", "rewards-on-time", "rewards-per-step"),
    "episodes-closed": ("rewards-present", "last-observation", "time-limit-truncates"),
    "last-observation": ("actions-matter", "logp-matches"),
    "time-limit-truncates": ("rewards-vary",),
    "actions-matter": ("rewards-vary", "observations-vary"),
}

_ENDINGS = "It needs at least four episodes that end."
_NEEDS = {
    "actions-in-space": "The loop logs no action.",
    "logged-actions-kept": "The loop logs no action.",
    "episodes-fill": "No runner sampled whole episodes.",
    "logp-matches": "It needs 100 logged actions with an action_logp, that are all discrete or all "
    "continuous and unclipped.",
    "rewards-per-step": "It needs rewards that vary, in episodes of more than one step.",
    "rewards-on-time": "It needs rewards that vary, before an episode's last step.",
    "rewards-reach-all": "It needs rewards that vary, for several agents or episodes.",
    "observations-fresh": "It needs observations that vary, in episodes of more than one step.",
    "last-observation": _ENDINGS,
    "time-limit-truncates": _ENDINGS,
    "episodes-closed": "No episode ended, or the env has an episode_timeout_s.",
    "episodes-reset": _ENDINGS,
    "seeds-differ": "The loop made no step.",
    "actions-matter": "It needs actions that the check chooses, or 500 logged ones that are "
    "partly random.",
    "actions-on-time": "No action was seen to change an observation.",
    "effects-stay-home": "The loop asks for no action that could be changed.",
    "returns-match-score": "Pass score, a function that reads the simulator's own score.",
}


def require_reasons(expect: Mapping[str, str] | None, rules: Mapping[str, str]) -> None:
    if expect is not None and not isinstance(expect, Mapping):
        raise ConfigurationError("expect must be a dict from a rule's id to the reason.")
    for key, reason in (expect or {}).items():
        if (rule := str(key).partition(":")[0]) not in rules:
            raise ConfigurationError(f"There is no rule {rule!r}.{nearest(rule, rules)}")
        if not (isinstance(reason, str) and reason.strip()):
            raise ConfigurationError(f"Give the reason why {key!r} is expected, as a sentence.")


def summarise(
    rules: Mapping[str, str],
    findings: Sequence[Result],
    expect: Mapping[str, str] | None = None,
    default_location: str = "",
    obstacle: str = "",
) -> tuple[Result, ...]:
    """``obstacle`` is what kept the check from exercising any further rule, if anything did."""
    results = {}
    for rule in rules:
        reason = obstacle or _NEEDS.get(rule, "The loop made no call that this rule is about.")
        own = [each for each in findings if each.rule == rule] or [not_exercised(rule, reason)]
        result = _merged(own, expect or {})
        is_placed = result.location or not result.actual
        results[rule] = result if is_placed else replace(result, location=default_location)
    for cause, consequences in _CONSEQUENCES.items():
        if cause in results and results[cause].status in _FINDINGS:
            for rule in consequences:
                # Only logp-matches is certain of a failure that another mistake can cause.
                demoted = _FINDINGS if rule == "logp-matches" else (Status.SUSPECT,)
                if rule in results and results[rule].status in demoted:
                    advice = f"This may follow from what {cause} found. Mend that first."
                    results[rule] = replace(results[rule], status=Status.NOTE, cause=advice)
    return tuple(results.values())


def _merged(findings: list[Result], expect: Mapping[str, str]) -> Result:
    """Joins one rule's worst findings. Of those on one subject, the shortest trace is kept."""
    findings.sort(key=lambda each: (_WORST_FIRST.index(each.status), len(each.trace)))
    by_subject: dict[tuple[str, ...], Result] = {}
    for each in findings:
        if each.status is findings[0].status:
            by_subject.setdefault(each.subjects, each)
    worst = list(by_subject.values())
    if worst[0].status is not Status.SUSPECT:
        return _joined(worst)
    reasons = [expect.get(":".join([each.rule, *each.subjects])) for each in worst]
    # A bare id stands for the rule's only finding, so that it cannot hide a later one.
    if len(worst) == 1:
        reasons = [reasons[0] or expect.get(worst[0].rule)]
    if left := [each for each, reason in zip(worst, reasons, strict=True) if not reason]:
        return _joined(left)
    accepted = "\n".join(dict.fromkeys(filter(None, reasons)))
    return replace(_joined(worst), status=Status.PASSED, accepted=accepted)


def _joined(findings: list[Result]) -> Result:
    return replace(
        findings[0],
        actual="\n".join(each.actual for each in findings if each.actual),
        cause="\n".join(dict.fromkeys(each.cause for each in findings if each.cause)),
        subjects=tuple(subject for each in findings for subject in each.subjects),
    )
