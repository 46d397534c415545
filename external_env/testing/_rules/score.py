"""The rule that compares each episode's return with the score that the simulator keeps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from scipy import stats

from external_env._messages import brief
from external_env.errors import ConfigurationError
from external_env.testing._check_run import CheckRun
from external_env.testing._report import Result, not_exercised, note, passed, suspect
from external_env.testing._reported import ReportedEpisode

_RULE, _WANTED = "returns-match-score", "returns that rise and fall with the score"
_FEWEST_EPISODES = 5
# Two measures of one goal, such as the absolute and the squared error, agree at least this well.
_CLOSE = 0.9


def check(run: CheckRun) -> Iterator[Result]:
    pairs = list(_scored(run))
    if len(pairs) < _FEWEST_EPISODES:
        yield not_exercised(_RULE, f"It needs at least {_FEWEST_EPISODES} episodes that end.")
        return
    scores = np.array([score for score, _ in pairs])
    returns = np.array([sum(s.reward for each in own for s in each.steps) for _, own in pairs])
    is_equal = np.isclose(returns, scores, rtol=1e-4, atol=1e-5 * np.abs(scores).max())
    if is_equal.all():
        yield passed(_RULE)
        return
    if not np.ptp(scores):
        yield not_exercised(_RULE, f"Every episode has the score {scores[0]:g}.")
        return
    correlation = np.corrcoef(returns, scores)[0, 1] if np.ptp(returns) else 0.0
    if correlation > 1 - 1e-8:  # The two differ only in their unit.
        yield passed(_RULE)
        return
    ranks = stats.spearmanr(returns, scores)[0] if np.ptp(returns) else 0.0
    worst = int(np.abs(returns - scores).argmax())
    actual = (
        f"the correlation is {correlation:.2f} over {len(pairs):,} episodes. One has the return "
        f"{returns[worst]:.4g} and the score {scores[worst]:.4g}"
    )
    if correlation < -0.3:
        subject, cause = "sign", "The reward has the wrong sign. A cost must be logged as negative."
    elif frames := _skipped_frames(returns, scores):
        subject = "size"
        cause = (
            f"The returns are about 1/{frames} of the scores. If an action lasts for several "
            "frames, add up the rewards of all of them."
        )
    elif max(correlation, ranks) < _CLOSE or _is_in_the_same_unit(returns, scores):
        subject = "agreement"
        cause = (
            "Some rewards or costs are dropped, or come from an old value such as an earlier "
            "setpoint. If the rewards are shaped on purpose, accept the finding."
        )
    else:
        yield note(
            _RULE, _WANTED, actual, "That is usual for a score that measures the goal otherwise."
        )
        return
    calls = pairs[worst][1][0].steps[-1].entries
    yield suspect(_RULE, _WANTED, actual, cause, calls, "log_returns", subject)


def _is_in_the_same_unit(returns: np.ndarray, scores: np.ndarray) -> bool:
    """Then the two are meant to be equal, and one of them lacks something."""
    return bool(0.75 < returns.std() / scores.std() < 1.33)


def _skipped_frames(returns: np.ndarray, scores: np.ndarray) -> int | None:
    """Returns how many frames an action lasts, if only one of them seems to be paid."""
    ratio = scores.sum() / returns.sum() if returns.sum() else 0
    return round(ratio) if 1.5 < ratio < 9 and abs(ratio / round(ratio) - 1) < 0.08 else None


def _scored(run: CheckRun) -> Iterator[tuple[float, list[ReportedEpisode]]]:
    """Yields each score, with the trajectories that it is for."""
    episodes = defaultdict(list)
    for each in run.reported:
        if each.steps and each.end and each.serial in run.control.scores:
            episodes[each.serial].append(each)
    for serial, own in episodes.items():
        score = run.control.scores[serial]
        try:
            if isinstance(score, Mapping):
                yield from ((_finite(score[e.agent]), [e]) for e in own if e.agent in score)
            else:
                yield _finite(score), own
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"score returned {brief(score)}. Return a finite number, or one for each agent."
            ) from None


def _finite(score: object) -> float:
    return float(np.asarray_chkfinite(score, float).item())
