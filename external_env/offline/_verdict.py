"""Decides which estimates can be trusted, and what they say about the policy."""

import dataclasses
import math

import numpy as np

from external_env._messages import number
from external_env.offline._estimators import Estimate, Estimates, Totals
from external_env.offline._fitted import Fitted

WEIGHTED = ("is", "wis", "pdis", "wpdis", "dr")
# The verdict comes from the first of these that can be trusted.
_PREFERRED = ("dr", "wpdis", "fqe")
# With fewer effective episodes, the intervals were too narrow in the calibration study.
_FEWEST_WEIGHTED, _FEWEST_FITTED = 100, 30
_LEAST_COVERAGE = 0.995
_MOST_HIDDEN = 0.02
_NO_DENSITY = (
    "The policy would never take exactly a recorded action, so importance sampling has nothing to "
    "weight. That is so for any continuous action that is chosen without exploring."
)


def conclude(
    totals: Totals, fitted: Fitted | None, *, has_probabilities: bool, is_discrete: bool
) -> Estimates:
    estimates = totals.estimates()
    by_name = dict(estimates.by_name) if has_probabilities else {}
    if fitted is not None:
        by_name |= {"fqe": fitted.fqe} | ({"dr": fitted.dr} if fitted.dr else {})
    doubts: dict[str, list[str]] = {}

    def doubt(names: tuple[str, ...], reason: str) -> None:
        for name in (each for each in names if each in by_name):
            doubts.setdefault(name, []).append(reason)

    coverage = fitted.coverage if fitted else 1.0
    if has_probabilities and not is_discrete and not totals.moments[0]:
        doubt(WEIGHTED, _NO_DENSITY)
    elif has_probabilities:
        ess = _effective_episodes(totals, estimates)
        by_name |= {n: dataclasses.replace(by_name[n], ess=ess) for n in WEIGHTED if n in by_name}
        if thin := _thin_overlap(totals, estimates, ess):
            doubt(WEIGHTED, thin)
        if fitted and fitted.is_log_deterministic:  # Its actions have no density to divide by.
            doubt(WEIGHTED if coverage < _LEAST_COVERAGE else (), _uncovered(coverage))
        elif (by_ratios := _coverage_by_ratios(totals)) < 1:
            clipping = "" if is_discrete else " Actions that it would clip count as not covered."
            doubt((*WEIGHTED, "fqe") if is_discrete else WEIGHTED, _uncovered(by_ratios) + clipping)
            coverage = by_ratios
    if fitted is not None:
        for reason in _doubts_about_the_fit(fitted, by_name, doubts):
            doubt(("fqe",) if fitted.is_stable else ("fqe", "dr"), reason)
    lengths_vary = totals.moments[3] * totals.episodes > 1.001 * estimates.steps**2
    if lengths_vary and totals.left_out > 0.1 * totals.episodes:
        doubt(
            tuple(by_name),
            f"{totals.left_out:,} episodes are not whole and are left out, which favours "
            "short ones.",
        )
    estimates = dataclasses.replace(
        estimates,
        by_name=by_name,
        coverage=coverage,
        doubts=doubts,
        episodes_left_out=totals.left_out,
    )
    if not has_probabilities:
        estimates = dataclasses.replace(estimates, mean_weight=math.nan)
    verdict, reason = _verdict(estimates, totals)
    return dataclasses.replace(estimates, verdict=verdict, reason=reason)


def _uncovered(coverage: float) -> str:
    return (
        f"The log does not cover the policy: {1 - coverage:.1%} of what it would do was never "
        f"tried in such states, so the coverage is {coverage:.1%}. Record with more exploration."
    )


def _coverage_by_ratios(totals: Totals) -> float:
    """A step's ratio averages the share of the policy's actions that the behaviour could take."""
    steps = totals.unweighted[1]
    mean, square = totals.moments[:2] / steps
    error = math.sqrt(max(0.0, square - mean**2) / steps) if np.isfinite(square) else math.inf
    return float(mean) if mean + 3.5 * error < 1 - 1e-3 else 1.0


def _effective_episodes(totals: Totals, estimates: Estimates) -> float:
    """Large weights are rare, so the episodes' own weights often look better than they are."""
    steps, episodes = estimates.steps, estimates.episodes
    typical_length = totals.moments[3] / steps
    growth = typical_length * math.log(max(1.0, totals.moments[1] / steps))
    return min(estimates["is"].ess, episodes * math.exp(-growth))


def _thin_overlap(totals: Totals, estimates: Estimates, ess: float) -> str | None:
    episodes = estimates.episodes
    is_plausible = 0.5 <= estimates.mean_weight <= 2 or _coverage_by_ratios(totals) < 1
    if ess >= min(_FEWEST_WEIGHTED, max(_FEWEST_FITTED, 0.8 * episodes)) and is_plausible:
        return None
    return (
        f"The overlap is too thin for importance sampling: the effective sample size is {ess:,.1f} "
        f"of {episodes:,} episodes, and the mean weight, which should be near 1, is "
        f"{estimates.mean_weight:,.2f}. Record more, or closer to the policy."
    )


def _doubts_about_the_fit(
    fitted: Fitted, by_name: dict[str, Estimate], doubts: dict[str, list[str]]
) -> list[str]:
    reasons, fqe = [], fitted.fqe
    if fitted.coverage < _LEAST_COVERAGE and "fqe" not in doubts:
        reasons.append(_uncovered(fitted.coverage))
    if fitted.hidden_share > _MOST_HIDDEN:
        reasons.append(
            f"The observation lacks part of the state: earlier actions explain a further "
            f"{fitted.hidden_share:.0%} of what follows a step. Add to it what they change."
        )
    if not fitted.is_stable:
        reasons.append("The fitted model gives a value that the recorded rewards cannot add up to.")
    elif fqe.ess < _FEWEST_FITTED:
        reasons.append(
            f"The overlap is too thin for a fitted model: the states that the policy would reach "
            f"are worth {fqe.ess:.1f} recorded episodes. Record more, or closer to the policy."
        )
    if (
        "dr" in by_name
        and "dr" not in doubts
        and (by_name["dr"].high < fqe.low or fqe.high < by_name["dr"].low)
    ):
        reasons.append(
            "The fitted model contradicts the unbiased estimate. The observation may lack part "
            "of the state."
        )
    return reasons


def _verdict(estimates: Estimates, totals: Totals) -> tuple[str, str]:
    name = next((n for n in _PREFERRED if n in estimates and n not in estimates.doubts), None)
    if name is None:
        last = [n for n in _PREFERRED if n in estimates][-1]
        return "cannot tell", f"No estimate can be trusted. {estimates.doubts[last][-1]}"
    best, recorded, count = estimates[name], estimates.behavior_value, estimates.episodes
    recorded_margin = 1.96 * math.sqrt(max(0.0, totals.moments[2] / count - recorded**2) / count)
    gain, margin = best.value - recorded, math.hypot(best.high - best.value, recorded_margin)
    figures = (
        f"By {name}, its return differs from the recorded {number(recorded)} by "
        f"{'+' * (gain > 0)}{number(gain)}, give or take {number(margin)}."
    )
    if abs(gain) <= margin + 1e-9 * abs(recorded):
        return "cannot tell", f"{figures} That may be chance."
    return "better" if gain > 0 else "worse", figures
