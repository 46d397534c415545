"""The rules on observations, and on the sizes of observations and rewards."""

from collections.abc import Iterator

import numpy as np

from external_env.testing._report import Result, note, passed, suspect
from external_env.testing._steps import MOST_COLUMNS, Steps, share

# Beyond these sizes a freshly initialised network saturates, or sees no difference at all.
_LARGEST, _SMALLEST = 500.0, 5e-4
_LONG_VECTOR = 8


def check(steps: Steps, *, has_other_roles: bool) -> Iterator[Result]:
    is_only_told = has_other_roles and steps.repeats.all() and np.ptp(steps.checksums)
    for rule in _vary, _told_once if is_only_told else _fresh, _precise, _scales:
        yield from rule(steps)


def _told_once(steps: Steps) -> Iterator[Result]:
    actual = "the observation never changes during an episode, nor at its end"
    advice = "That is right only if this agent sees nothing but the episode's goal."
    yield note("observations-fresh", "the state after the latest action", actual, advice)


def _vary(steps: Steps) -> Iterator[Result]:
    rule, columns = "observations-vary", steps.columns
    values = np.vstack([steps.observations, steps.next_observations])
    is_constant = (np.ptp(values, axis=0) == 0) & ~steps.is_mask
    calls, kept = steps.calls(np.argmax(steps.t == 1)), f"in all {len(steps):,} steps"

    def constant(label: str) -> Result:
        cause = (
            "It is a placeholder, is read only once, or is rounded away. A true constant tells "
            "the policy nothing, and can be left out."
        )
        actual = f"{label} kept one value {kept}"
        return suspect(rule, "values that change", actual, cause, calls, subject=label)

    if not np.ptp(steps.checksums):
        if steps.lengths.max() > 1:  # A bandit needs no observation.
            yield constant("observation")
        return
    for leaf in dict.fromkeys(columns.leaves):
        own = np.array([each is leaf for each in columns.leaves])
        labels = [columns.labels[i] for i in np.flatnonzero(own & is_constant)]
        # A one-hot vector, a board or an image has cells that random play never changes.
        is_board = leaf.size > 4 and np.isin(values[:, own], (-1, 0, 1, 2)).all()
        is_padded = leaf.size > _LONG_VECTOR and not values[:, own & is_constant].any()
        if is_constant[own].all():
            yield constant(steps.layouts.observation.label(leaf.path))
        elif is_board or leaf.size > MOST_COLUMNS:
            continue
        elif is_padded and len(labels) > 1:
            advice = "That is usual for padding, or for places that random actions never fill."
            yield note(rule, "values that change", f"{', '.join(labels)} were 0 {kept}", advice)
        else:
            yield from map(constant, labels)
    yield from _copies(steps, values)
    yield passed(rule)


def _copies(steps: Steps, values: np.ndarray) -> Iterator[Result]:
    """Finds measurements that are always equal. In an image, neighbours well may be."""
    twins: dict[bytes, list[str]] = {}
    for i in np.flatnonzero(steps.is_measurement):
        if steps.columns.leaves[i].size <= MOST_COLUMNS:
            twins.setdefault(values[:, i].tobytes(), []).append(steps.columns.labels[i])
    for first, *others in [*twins.values(), *_equal_frames(steps)]:
        if others:
            yield suspect(
                "observations-vary",
                "parts that differ from each other",
                f"{first} equals {' and '.join(others)} in all {len(steps):,} steps",
                "One value is read twice, or a history holds one buffer several times. Copy each "
                "reading before you keep it.",
                steps.calls(np.argmax(steps.t == 1)),
                subject=others[0],
            )


def _equal_frames(steps: Steps) -> Iterator[list[str]]:
    """Finds a stack of frames that are all alike. Three channels may be a grey picture."""
    layout, seen = steps.layouts.observation, steps.steps[:: len(steps) // 200 + 1]
    for i, leaf in enumerate(layout.leaves):
        for axis in (0, -1) if leaf.size > MOST_COLUMNS and len(leaf.shape) > 1 else ():
            if leaf.shape[axis] in (2, 4):
                values = np.array([layout.split(step.observation)[i] for step in seen], float)
                if np.ptp(values, axis=0).any() and not np.ptp(values, axis=axis or 1).any():
                    yield [f"the first frame of {layout.label(leaf.path)}", "its other frames"]


def _fresh(steps: Steps) -> Iterator[Result]:
    inner = ~steps.is_final
    if inner.sum() < 50 or not np.ptp(steps.checksums):
        return
    rule, wanted = "observations-fresh", "the state after the latest action"
    masks = steps.observations[:, steps.is_mask]
    if masks.size and (is_empty := ~masks.any(axis=1) & ~steps.is_logged).sum() >= 5:
        actual = f"the action mask allows nothing in {is_empty.sum():,} steps"
        cause = (
            "The mask is another agent's, or from another time. Pass the agent's own, and ask for "
            "no action where there is none to take."
        )
        yield suspect(rule, wanted, actual, cause, steps.calls(is_empty.argmax()), subject="mask")
    found = _frozen(steps) or _lagging(steps)
    if not found and (found := _refreshed_seldom(steps)) and steps.changes.any(axis=0).sum() == 1:
        yield note(rule, wanted, found[0], "That is right only if the sensor is that slow.")
    elif found:
        cause = (
            "The loop passes a value that it read before the simulator stepped, or a cached one. "
            "Read the observation anew for each action."
        )
        yield suspect(rule, wanted, found[0], cause, steps.calls(found[1]))
    yield passed(rule)


def _frozen(steps: Steps) -> tuple[str, int] | None:
    inner = ~steps.is_final
    if steps.repeats[inner].all():
        return "the observation never changes during an episode", int(inner.argmax())
    is_uploaded = (np.bincount(steps.owner, ~steps.is_logged) == 0)[steps.owner] & inner
    if is_uploaded.sum() >= 50 and steps.repeats[is_uploaded].all():
        text = "the observation never changes during a logged episode, as when a buffer is reused"
        return text, int(is_uploaded.argmax())
    if np.ptp(steps.observations[:, steps.is_mask], axis=0).any() and not (
        steps.changes[inner][:, steps.is_mask].any()
    ):
        return "the action mask changes only between episodes", int(inner.argmax())
    # A part may hold an episode's goal. But a goal would not change with the last step.
    finals = steps.changes[steps.is_final] != 0
    for i in np.flatnonzero(~steps.changes[inner].any(axis=0)) if len(finals) >= 5 else ():
        if finals[:, i].mean() > 0.8 and len(np.unique(steps.next_observations[:, i])) > 4:
            label = steps.columns.labels[i]
            return f"{label} changes only in end_episode", int(steps.is_final.argmax())
    return None


def _lagging(steps: Steps) -> tuple[str, int] | None:
    """An observation that is one step old shows an episode's first state twice."""
    if steps.delay:
        return None
    firsts, later = (steps.t == 0) & ~steps.is_final, (steps.t > 0) & ~steps.is_final

    def is_delayed(repeats: np.ndarray) -> bool:
        chance = max(share(repeats[later & (steps.t == 1)]), share(repeats[later]))
        return bool(repeats[firsts].all() and max(chance, 0.02) ** firsts.sum() < 1e-4)

    if is_delayed(steps.repeats):
        return "every episode shows its first observation twice", int(firsts.argmax())
    if not steps.is_mask.all() and _is_mask_late(steps):
        return "the action mask belongs to the observation before", int(firsts.argmax())
    for i in np.flatnonzero(steps.is_measurement):
        has_varied_start = firsts.any() and np.ptp(steps.observations[firsts, i]) > 0
        if has_varied_start and is_delayed(steps.changes[:, i] == 0) and _trails_rewards(steps, i):
            label = steps.columns.labels[i]
            return f"every episode shows the first value of {label} twice", int(firsts.argmax())
    return None


def _is_mask_late(steps: Steps) -> bool:
    rows, masks = steps.t > 0, steps.next_observations[:, steps.is_mask]
    if not (masks := masks[:, np.ptp(masks, axis=0) > 0]).size:
        return False
    before, own = (
        steps.unexplained(each[:, ~steps.is_mask], masks, rows).mean()
        for each in (steps.observations, steps.next_observations)
    )
    return bool(before < 0.5 * own)


def _trails_rewards(steps: Steps, column: np.intp) -> bool:
    """A position that starts at rest repeats too. But only a stale one is paid for in advance."""
    rows, fresh = ~np.isin(np.arange(len(steps)), steps.last_rows), steps.next_observations.copy()
    fresh[:, column] = steps.previous(fresh[:, column], -1)
    as_shown, as_shifted = (
        steps.unexplained(np.hstack([each, steps.actions]), steps.rewards, rows)
        for each in (steps.next_observations, fresh)
    )
    return bool(as_shifted < 0.7 * as_shown)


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
                subject=steps.columns.labels[i],
            )
    yield passed("observations-precise")


def _scales(steps: Steps) -> Iterator[Result]:
    columns = zip(steps.columns.labels, steps.columns.leaves, steps.observations.T, strict=True)
    candidates = {
        label: (values, "normalize")
        for label, leaf, values in columns
        if not leaf.is_categorical and np.ptp(values) > 0
    } | {"the reward": (steps.rewards, "scale_rewards")}
    for label, (values, setting) in candidates.items():
        sizes = np.abs(values[values != 0])
        if len(sizes) and (np.sqrt(np.mean(sizes**2)) > _LARGEST or sizes.max() < _SMALLEST):
            yield note(
                "scales-learnable",
                f"sizes from {_SMALLEST:g} to {_LARGEST:g}",
                f"{label} runs from {values.min():.4g} to {values.max():.4g}",
                f"Training scales it by default. Without {setting}, scale it to about -1 to 1.",
                subject=label,
            )
    yield passed("scales-learnable")
