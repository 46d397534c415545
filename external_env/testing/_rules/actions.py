"""The rules on actions that can be checked without running the loop again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from external_env._messages import counted
from external_env.testing._call_log import Entry
from external_env.testing._report import Result, failed, note, passed, suspect
from external_env.testing._rules import endings
from external_env.testing._steps import LONGEST_DELAY, Steps, share, standardised

_AT = "log_action"
_ENOUGH_LOGGED = 100
_MOST_ACTIONS = 64
_LEAST_GAIN = 0.005


def check(steps: Steps) -> Iterator[Result]:
    yield _reset_as_step(steps) or _second_call(steps) or passed("one-call-per-step")
    yield from _logged_late(steps)
    logps = np.array([step.logp if step.is_logged else np.nan for step in steps.steps])
    if (rows := np.isfinite(logps)).sum() >= _ENOUGH_LOGGED:
        kinds = {leaf.is_continuous for leaf in steps.action_columns.leaves}
        if len(kinds) == 1:
            yield from (_density if True in kinds else _probability)(steps, logps, rows)


def _reset_as_step(steps: Steps) -> Result | None:
    """A vector env spends the step after an ending on its reset, and ignores that step's action."""
    last_rows, first_rows = steps.seams
    is_stale = steps.next_checksums[last_rows] == steps.checksums[first_rows]
    if len(first_rows) < 4 or not is_stale.all() or steps.rewards[first_rows].any():
        return None
    is_reset = np.isin(np.arange(len(steps)), first_rows)
    is_usually_paid = share(steps.rewards[steps.t > 0] != 0) > 0.9
    if not (is_usually_paid or endings.jumps(steps, is_reset)):
        return None
    return suspect(
        "one-call-per-step",
        "a first step that the simulator executes",
        f"{len(first_rows)} episodes begin with the last observation of the one before, and with "
        "a step that earns nothing",
        "The simulator uses the step after an ending to reset itself, as gymnasium's vector envs "
        "do. Do not report that step. Start the episode with the observation that it returns.",
        steps.calls(last_rows[0])[-1:] + steps.calls(first_rows[0]),
        "get_action",
    )


def _second_call(steps: Steps) -> Result | None:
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
            return (failed if is_certain else suspect)(
                rule,
                "get_action or log_action, whichever has the action that is executed",
                f"{seconds.sum():,} steps have two calls with the same observation",
                "The first call makes a step of its own, whose action was never executed. Decide "
                "first who acts, and make only that call.",
                steps.calls(seconds.argmax() - 1),
            )
    return None


def _logged_late(steps: Steps) -> Iterator[Result]:
    """An action that is logged with what followed it has the observation of the next request."""
    is_followed = ~np.isin(np.arange(len(steps)), steps.last_rows) & ~np.roll(steps.is_logged, -1)
    logged, asked = is_followed & steps.is_logged, is_followed & ~steps.is_logged
    is_empty = (steps.num_reward_calls == 0)[logged].all()  # That is a second call for one step.
    if min(logged.sum(), asked.sum()) < 10 or is_empty or not steps.repeats[logged].all():
        return
    # A rule may always choose an action that changes nothing.
    if share(steps.repeats[asked]) < 0.3 and np.ptp(steps.action_ids[logged]):
        yield suspect(
            "observations-fresh",
            "the observation from before a logged action",
            f"all {logged.sum():,} logged actions have the observation of the next get_action",
            "log_action gets the observation from after its action. Pass the one from before.",
            steps.calls(logged.argmax()),
            _AT,
            "log_action",
        )


def _context(steps: Steps) -> np.ndarray:
    """Returns what a rule may look at when it chooses."""
    earlier = np.where(steps.t[:, None] > 0, steps.previous(steps.actions), 0)
    return np.column_stack([steps.observations, earlier, steps.t])


def _probability(steps: Steps, logps: np.ndarray, rows: np.ndarray) -> Iterator[Result]:
    ids, classes = np.unique(steps.action_ids, return_inverse=True)
    if len(ids) > _MOST_ACTIONS:
        return
    chosen, claimed = np.eye(len(ids))[classes], np.exp(logps[rows])
    guesses = steps.predict(_context(steps), chosen, rows)[rows]
    # Whatever the rule is, 1/p summed over an action's uses grows by at most 1 with each step.
    # That also holds for the action that is the likeliest in each context.
    uses = np.column_stack([chosen[rows], guesses.argmax(axis=1) == classes[rows]])
    weights = uses / np.maximum(claimed, 1e-30)[:, None]
    lowest = weights.mean(axis=0) - 4.5 * weights.std(axis=0) / np.sqrt(rows.sum())
    if lowest[worst := int(lowest.argmax())] > 1.05:
        actual = (
            f"{'one' if worst < len(ids) else 'the likeliest'} action is logged "
            f"{weights[:, worst].mean():.2g} times as often as its probabilities allow"
        )
        used = np.flatnonzero(rows)[weights[:, worst].argmax()]
        yield _contradicted(steps, used, actual, is_certain=bool(rows.all()))
        return
    if _is_decimal(chosen[rows], logps[rows]):
        actual = "the actions' frequencies fit a logarithm to base 10, and not the natural one"
        yield _contradicted(steps, rows.argmax(), actual)
        return
    # Where one action has most of the probability, the others have the rest, and are logged too.
    owed = np.where(claimed > 0.51, (1 - claimed) / claimed, -1.0)
    # Beside get_action, the others may have been the policy's. But then one action is logged alone.
    has_all = rows.all() or share(guesses.argmax(axis=1) != classes[rows]) > 0.1
    if has_all and owed.mean() - 4.5 * owed.std() / np.sqrt(len(owed)) > 0.01:
        actual = (
            f"{np.mean(owed >= 0):.0%} of the actions claim to be the likeliest, which is more "
            "than their probabilities allow"
        )
        yield _contradicted(steps, rows.argmax(), actual, is_certain=bool(rows.all()))
        return
    # Guessing the likeliest action is right at least as often as the mean claimed probability.
    is_sure = guesses.max(axis=1) >= np.median(guesses.max(axis=1))
    hits = (guesses.argmax(axis=1) == classes[rows])[is_sure]
    gaps = claimed[is_sure] - hits
    if gaps.mean() - 4 * gaps.std() / np.sqrt(len(gaps)) > 0.03 + 0.1 * (claimed.mean() < 0.9):
        actual = (
            f"the mean probability is {claimed[is_sure].mean():.2f}, but only {hits.mean():.0%} of "
            "these actions can be predicted from the observation"
        )
        yield _contradicted(steps, rows.argmax(), actual)
    else:
        yield passed("logp-matches")


def _is_decimal(chosen: np.ndarray, logps: np.ndarray) -> bool:
    """If every action can always be chosen, the mean of 1/p over its uses is 1 for each step."""

    def scores(base: float) -> np.ndarray:
        weights = chosen / np.maximum(base**logps, 1e-30)[:, None]
        errors = weights.std(axis=0) / np.sqrt(len(weights))
        return np.asarray((weights.mean(axis=0) - 1) / np.maximum(errors, 1e-12))

    return bool((scores(np.e) < -4.5).all() and (np.abs(scores(10.0)) < 3.5).all())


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
        yield _contradicted(steps, rows.argmax(), actual)
    else:
        yield passed("logp-matches")


def _contradicted(steps: Steps, row: Any, actual: str, is_certain: bool = False) -> Result:
    return (failed if is_certain else suspect)(
        "logp-matches",
        "the log of the probability, or density, with which this action was chosen",
        actual,
        "action_logp is a constant, belongs to another action, or leaves out one of the ways in "
        "which the action can be chosen: an epsilon-greedy rule can also draw its best action at "
        "random. Add up all the ways, or pass None if they are not known. If action_logp is "
        "right, log_action may be getting the observation from after its action.",
        steps.calls(row)[:1],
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
    outcomes = standardised(np.column_stack([steps.changes[:, ~steps.is_echo], steps.rewards]))
    delays = (
        lag
        for lag in range(LONGEST_DELAY + steps.delay)
        if (steps.t > lag).sum() >= 250 and _has_effect(steps, outcomes, lag)
    )
    calls = steps.calls(np.argmax(steps.t == 1), before=1)
    if (delay := next(delays, None)) is None:
        yield ignored(
            f"the actions predict nothing of what follows, in {len(steps):,} steps", calls
        )
        return
    yield passed("actions-matter")
    yield timing(0 if steps.is_echo.any() else delay, steps.delay, "an action", calls)


def _has_effect(steps: Steps, outcomes: np.ndarray, lag: int) -> bool:
    """Whether the unexpected part of an action goes with that of an outcome ``lag`` steps later."""
    rows, actions = steps.t > lag, steps.previous(steps.actions, lag)
    seen = np.where(steps.is_echo, 0, steps.observations)
    state = np.hstack([seen, steps.previous(seen)])
    residuals = (outcomes - steps.predict(state, outcomes, rows))[rows]
    informed = (outcomes - steps.predict(np.hstack([state, actions]), outcomes, rows))[rows]
    # Two forests differ a little by chance, on all rows alike, which no standard error shows.
    gains = residuals**2 - informed**2 - _LEAST_GAIN
    # A rule's choice follows from the state in which it was made.
    chosen_in = np.hstack([state, steps.previous(_context(steps), lag)])
    surprises = (actions - steps.predict(chosen_in, actions, rows))[rows]
    products = (surprises[:, :, None] * residuals[:, None, :]).reshape(len(residuals), -1)
    scores = np.hstack([gains, products, -products])
    errors = scores.std(axis=0) / np.sqrt(len(scores))
    return bool((scores.mean(axis=0) > 4.5 * errors + 1e-9).any())


def ignored(actual: str, calls: list[Entry], part: str = "") -> Result:
    return suspect(
        "actions-matter",
        "other actions give other observations or rewards",
        actual,
        "The simulator does not get this action, or gets it in another unit. Execute what the "
        "call has, converted to the simulator's unit.",
        calls,
        "get_action",
        part,
    )


def timing(delay: int, declared: int, what: str, calls: list[Entry]) -> Result:
    """One step more than is declared is what a slip in a loop's order gives.

    A longer delay comes from the system itself, as from a pipe or a delivery.
    """
    if delay <= declared:
        return passed("actions-on-time")
    dead_time = (
        f"If the system really has this dead time, declare it with delay={delay}, or --delay "
        f"{delay}, and add the actions that are under way to the observation."
    )
    is_slip = delay == 1 or declared > 0
    return (suspect if is_slip else note)(
        "actions-on-time",
        f"an action's effect after {declared} steps" if declared else "an effect in the same step",
        f"{what} showed only after {counted(delay, 'more step')}",
        "The action is executed late, or the observation is old. " * is_slip + dead_time,
        calls,
        "get_action",
    )
