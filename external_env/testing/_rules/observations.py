"""The rules on observations, and on the sizes of observations and rewards."""

from collections.abc import Iterator

import numpy as np

from external_env._spaces.sampling import is_mask
from external_env.testing._report import Result, passed, suspect
from external_env.testing._steps import MOST_COLUMNS, Steps, share

# Beyond these sizes a freshly initialised network saturates, or sees no difference at all.
_LARGEST, _SMALLEST = 500.0, 5e-4


def check(steps: Steps) -> Iterator[Result]:
    for rule in _vary, _fresh, _precise, _scales:
        yield from rule(steps)


def _vary(steps: Steps) -> Iterator[Result]:
    rule, columns = "observations-vary", steps.columns
    values = np.vstack([steps.observations, steps.next_observations])
    is_constant = np.ptp(values, axis=0) == 0
    if not np.ptp(steps.checksums):
        if steps.lengths.max() == 1:  # A bandit needs no observation.
            return
        names = ["the whole observation"]
    else:
        names = []
        for leaf in dict.fromkeys(columns.leaves):
            own = np.array([each is leaf for each in columns.leaves])
            # A one-hot vector, a board or an image has cells that random play never changes.
            is_board = leaf.size > 4 and np.isin(values[:, own], (-1, 0, 1, 2)).all()
            is_judged = is_constant[own].all() or not (is_board or leaf.size > MOST_COLUMNS)
            if (
                is_judged
                and not is_mask(leaf)
                and not (leaf.size > MOST_COLUMNS and len(columns.leaves) == own.sum())
            ):
                names += [columns.labels[i] for i in np.flatnonzero(own & is_constant)]
    if not names:
        yield passed(rule)
        return
    yield suspect(
        rule,
        "values that change",
        f"{', '.join(names[:4])} kept one value in all {len(steps):,} steps",
        "It is a placeholder, is read only once, or is rounded away. A true constant tells the "
        "policy nothing, and can be left out.",
        steps.calls(np.argmax(steps.t == 1)),
    )


def _fresh(steps: Steps) -> Iterator[Result]:
    inner = ~steps.is_final
    if inner.sum() < 50 or not np.ptp(steps.checksums):
        return
    for test in _frozen, _lagging, _refreshed_seldom:
        if (found := test(steps)) is not None:
            yield suspect(
                "observations-fresh",
                "the state after the latest action",
                found[0],
                "The loop passes a value that it read before the simulator stepped, or a cached "
                "one. Read the observation anew for each action.",
                steps.calls(found[1]),
            )
            return
    yield passed("observations-fresh")


def _frozen(steps: Steps) -> tuple[str, int] | None:
    inner = ~steps.is_final
    if steps.repeats[inner].all():
        return "the observation never changes during an episode", int(inner.argmax())
    # A part may hold an episode's goal. But a goal would not change with the last step.
    finals = steps.changes[steps.is_final] != 0
    for i in np.flatnonzero(~steps.changes[inner].any(axis=0)) if len(finals) >= 5 else ():
        if finals[:, i].mean() > 0.8 and len(np.unique(steps.next_observations[:, i])) > 4:
            label = steps.columns.labels[i]
            return f"{label} changes only in end_episode", int(steps.is_final.argmax())
    return None


def _lagging(steps: Steps) -> tuple[str, int] | None:
    """An observation that is one step old shows an episode's first state twice."""
    firsts, later = (steps.t == 0) & ~steps.is_final, (steps.t > 0) & ~steps.is_final

    def is_delayed(repeats: np.ndarray) -> bool:
        chance = share(repeats[later & (steps.t == 1)])
        return bool(repeats[firsts].all() and max(chance, 0.02) ** firsts.sum() < 1e-4)

    if is_delayed(steps.repeats):
        return "every episode shows its first observation twice", int(firsts.argmax())
    for i in np.flatnonzero(steps.is_measurement):
        # A position that starts at rest, or a part that holds the previous value, also repeats.
        # But then its change can be worked out from the observation before.
        has_varied_start = np.ptp(steps.observations[firsts, i]) > 0 if firsts.any() else False
        if has_varied_start and is_delayed(steps.changes[:, i] == 0):
            inputs = np.column_stack([steps.observations, np.ones(len(steps))])[later]
            change = steps.changes[later, i]
            residual = change - inputs @ np.linalg.lstsq(inputs, change, rcond=None)[0]
            if residual.var() > 0.02 * change.var():
                label = steps.columns.labels[i]
                return f"every episode shows the first value of {label} twice", int(firsts.argmax())
    return None


def _refreshed_seldom(steps: Steps) -> tuple[str, int] | None:
    """A measurement that repeats exactly, whatever the action, has not been read anew."""
    inner = ~steps.is_final
    repeats = steps.repeats & inner
    if not share(steps.repeats[inner]) > 0.15:
        return None
    by_parity = [share(steps.repeats[inner & (steps.t % 2 == rest)]) for rest in (0, 1)]
    starts = repeats & ~steps.previous(repeats)
    is_diverse = len(np.unique(steps.checksums[starts])) > 0.7 * starts.sum()
    ids, counts = np.unique(steps.action_ids[inner], return_counts=True)
    rates = [share(steps.repeats[inner & (steps.action_ids == i)]) for i in ids[counts >= 20]]
    is_regardless = min(rates, default=1) > 0.5 * share(steps.repeats[inner])
    has_fractions = (steps.observations[:, steps.is_measurement] % 1).any()
    if 1.0 in by_parity or (has_fractions and is_diverse and is_regardless):
        text = (
            f"{share(steps.repeats[inner]):.0%} of the observations repeat the one before exactly"
        )
        return text, int(repeats.argmax())
    return None


def _precise(steps: Steps) -> Iterator[Result]:
    with np.errstate(over="ignore"):
        before, after = (
            v.astype(np.float32) for v in (steps.observations, steps.next_observations)
        )
    for i in np.flatnonzero(steps.changes.any(axis=0)):
        moved = steps.changes[:, i] != 0
        resolution = np.spacing(np.abs(after[moved, i]))
        is_coarse = np.abs(steps.changes[moved, i]) <= 2 * resolution
        # A value that settles also has tiny changes, so compare with the whole range too.
        is_narrow = np.ptp(steps.next_observations[:, i]) < 1e4 * np.median(resolution)
        if is_coarse.mean() > 0.5 and (is_narrow or np.median(resolution) >= 1):
            row = int(np.flatnonzero(moved)[is_coarse.argmax()])
            yield suspect(
                "observations-precise",
                "changes that float32 can represent",
                f"{steps.columns.labels[i]} changes by {abs(steps.changes[row, i]):.3g} near "
                f"{before[row, i]:.6g}, where float32 has steps of "
                f"{np.spacing(abs(before[row, i])):.3g}",
                "Networks compute in float32. Subtract an offset, such as the starting time.",
                steps.calls(row),
            )
            return
    yield passed("observations-precise")


def _scales(steps: Steps) -> Iterator[Result]:
    candidates = [
        (
            label,
            values,
            "",
            "Scale it to about -1 to 1, unless you train with normalize, which is the default.",
        )
        for label, leaf, values in zip(
            steps.columns.labels, steps.columns.leaves, steps.observations.T, strict=True
        )
        if not leaf.is_categorical and np.ptp(values) > 0
    ]
    candidates.append(("the reward", steps.rewards, "log_returns", "Scale it to about -10 to 10."))
    for label, values, at, remedy in candidates:
        sizes = np.abs(values[values != 0])
        if len(sizes) and (np.sqrt(np.mean(sizes**2)) > _LARGEST or sizes.max() < _SMALLEST):
            yield suspect(
                "scales-learnable",
                f"sizes from {_SMALLEST:g} to {_LARGEST:g}",
                f"{label} runs from {values.min():.4g} to {values.max():.4g}",
                f"A network learns slowly or not at all from such numbers. {remedy}",
                steps.calls(np.abs(values).argmax())[: None if at else 1],
                at,
            )
            return
    yield passed("scales-learnable")
