"""The rules on actions that can be checked without running the loop again."""

from collections.abc import Iterator

import numpy as np

from external_env.testing._call_log import Entry
from external_env.testing._report import Result, failed, passed, suspect
from external_env.testing._steps import Steps, share, standardised

_AT = "log_action"
_ENOUGH_LOGGED = 100
_MOST_ACTIONS = 64


def check(steps: Steps) -> Iterator[Result]:
    yield from _one_call(steps)
    logps = np.array([step.logp if step.is_logged else np.nan for step in steps.steps])
    if (rows := np.isfinite(logps)).sum() >= _ENOUGH_LOGGED:
        kinds = {leaf.is_continuous for leaf in steps.action_columns.leaves}
        if len(kinds) == 1:
            yield from (_density if True in kinds else _probability)(steps, logps, rows)


def _one_call(steps: Steps) -> Iterator[Result]:
    """A second call for one step makes a step in which nothing happens and nothing is paid."""
    rule, inner = "one-call-per-step", ~steps.is_final
    is_empty = steps.repeats & (steps.num_reward_calls == 0) & inner
    is_second = (steps.t > 0) & steps.previous(is_empty)
    is_override = is_second & steps.is_logged & ~steps.previous(steps.is_logged)
    others = inner & ~np.roll(is_second, -1)
    for seconds, among in (is_override, steps.is_logged), (is_second, is_second | others):
        is_only_cause = share(is_empty[inner & ~np.roll(seconds, -1)]) < 0.3
        if seconds.sum() >= 5 and seconds.sum() >= 0.9 * among.sum() and is_only_cause:
            is_certain = share(steps.repeats[others]) < 0.05 and seconds is is_override
            yield (failed if is_certain else suspect)(
                rule,
                "get_action or log_action, whichever has the action that is executed",
                f"{seconds.sum():,} steps have two calls with the same observation",
                "The first call makes a step of its own, whose action was never executed. Decide "
                "first who acts, and make only that call.",
                steps.calls(seconds.argmax() - 1),
            )
            return
    yield passed(rule)


def _context(steps: Steps) -> np.ndarray:
    """Returns what a rule may look at when it chooses."""
    earlier = np.where(steps.t[:, None] > 0, steps.previous(steps.actions), 0)
    return np.column_stack([steps.observations, earlier, steps.t])


def _probability(steps: Steps, logps: np.ndarray, rows: np.ndarray) -> Iterator[Result]:
    ids, classes = np.unique(steps.action_ids, return_inverse=True)
    if len(ids) > _MOST_ACTIONS:
        return
    chosen, claimed = np.eye(len(ids))[classes], np.exp(logps[rows])
    # Whatever the rule is, 1/p summed over an action's uses grows by at most 1 with each step.
    weights = chosen[rows] / np.maximum(claimed, 1e-30)[:, None]
    lowest = weights.mean(axis=0) - 4.5 * weights.std(axis=0) / np.sqrt(rows.sum())
    if lowest.max() > 1.05:
        action = int(lowest.argmax())
        actual = (
            f"one action is logged {weights[:, action].mean():.2g} times as often as its "
            "probabilities allow"
        )
        yield _contradicted(steps, rows & (classes == action), actual, is_certain=bool(rows.all()))
        return
    # Guessing the likeliest action is right at least as often as the mean claimed probability.
    guesses = steps.predict(_context(steps), chosen, rows)[rows]
    is_sure = guesses.max(axis=1) >= np.median(guesses.max(axis=1))
    hits = (guesses.argmax(axis=1) == classes[rows])[is_sure]
    gaps = claimed[is_sure] - hits
    if gaps.mean() - 4 * gaps.std() / np.sqrt(len(gaps)) > 0.03 + 0.1 * (claimed.mean() < 0.9):
        actual = (
            f"the mean probability is {claimed[is_sure].mean():.2f}, but only {hits.mean():.0%} of "
            "these actions can be predicted from the observation"
        )
        yield _contradicted(steps, rows, actual)
    else:
        yield passed("logp-matches")


def _density(steps: Steps, logps: np.ndarray, rows: np.ndarray) -> Iterator[Result]:
    """The mean of -logp is the actions' entropy, which their unexplained variance bounds."""
    actions = steps.actions[rows]
    varies = np.ptp(actions, axis=0) > 0
    on_bound = (actions == actions.min(axis=0)) | (actions == actions.max(axis=0))
    if not varies.all() or on_bound.mean() > 0.2:  # Clipped actions have no density.
        return
    unexplained = np.minimum(steps.unexplained(_context(steps), steps.actions, rows), 1)
    bound = 0.5 * np.log(2 * np.pi * np.e * unexplained * actions.var(axis=0) + 1e-300).sum()
    entropy, size = -logps[rows].mean(), actions.shape[1]
    is_too_sure = entropy < bound - 0.7 * size if logps[rows].any() else True
    if entropy > bound + 0.3 * size or (is_too_sure and unexplained.min() > 0.5):
        actual = f"its mean is {-entropy:.2f}, but the actions' spread suggests about {-bound:.2f}"
        yield _contradicted(steps, rows, actual)
    else:
        yield passed("logp-matches")


def _contradicted(steps: Steps, rows: np.ndarray, actual: str, is_certain: bool = False) -> Result:
    return (failed if is_certain else suspect)(
        "logp-matches",
        "the log of the probability, or density, with which this action was chosen",
        actual,
        "action_logp is a constant, belongs to another action, or leaves out one of the ways in "
        "which the action can be chosen. If it is not known, pass None.",
        steps.calls(rows.argmax())[:1],
        _AT,
    )


def check_effects(steps: Steps) -> Iterator[Result]:
    """Looks for the actions' effects in the data alone, where no replay can show them."""
    rows = steps.t > 0
    if rows.sum() < 500 or not np.ptp(steps.action_ids):
        return
    # Only the random part of a choice tells its effect from that of the state it was made in.
    if steps.unexplained(_context(steps), steps.actions, rows).max() < 0.3:
        return
    outcomes = np.column_stack([steps.changes, steps.rewards])
    state = np.hstack([steps.observations, steps.previous(steps.observations)])
    own, earlier = (
        _effect(steps, state, a, outcomes, rows)
        for a in (steps.actions, steps.previous(steps.actions))
    )
    calls = steps.calls(np.argmax(steps.t == 1), before=1)
    if own:
        yield from map(passed, ["actions-matter", "actions-on-time"])
    elif earlier:
        yield delayed("a step's outcome depends on the action before, and not on its own", calls)
    else:
        yield ignored(
            f"the actions predict nothing of what follows, in {len(steps):,} steps", calls
        )


def _effect(
    steps: Steps, state: np.ndarray, actions: np.ndarray, outcomes: np.ndarray, rows: np.ndarray
) -> bool:
    """Whether the actions' unexpected part goes with the outcomes' unexpected part."""
    outcomes = standardised(outcomes)
    residuals = (outcomes - steps.predict(state, outcomes, rows))[rows]
    informed = (outcomes - steps.predict(np.hstack([state, actions]), outcomes, rows))[rows]
    gains = residuals**2 - informed**2
    surprises = (actions - steps.predict(state, actions, rows))[rows]
    products = (surprises[:, :, None] * residuals[:, None, :]).reshape(len(residuals), -1)
    scores = np.hstack([gains, products, -products])
    errors = scores.std(axis=0) / np.sqrt(len(scores))
    return bool((scores.mean(axis=0) > 4.5 * errors + 1e-9).any())


def ignored(actual: str, calls: list[Entry]) -> Result:
    return suspect(
        "actions-matter",
        "other actions give other observations or rewards",
        actual,
        "The simulator does not get this action, or gets it clipped, rounded or on another scale. "
        "Execute what the call has, and declare only the range that is used.",
        calls,
        "get_action",
    )


def delayed(actual: str, calls: list[Entry]) -> Result:
    return suspect(
        "actions-on-time",
        "an action's effect in the next observation",
        actual,
        "The action is executed a step late, or the observation is a step old. If the system "
        "really has a delay, add the actions that are under way to the observation.",
        calls,
        "get_action",
    )
