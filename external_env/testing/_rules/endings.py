"""The rules on how episodes end."""

from collections.abc import Iterator, Sequence

import numpy as np

from external_env.testing._report import Result, failed, note, passed, suspect
from external_env.testing._reported import ReportedEpisode
from external_env.testing._steps import Steps, linear_residuals, share

_NOT_READ = "end_episode gets the observation that was last passed to get_action. Read it anew."
_LOGGED_LATE = (
    "Either log_action gets the observation from after its action, and must get the one from "
    "before. Or end_episode gets an old one, and must read it anew."
)
_AT = "end_episode"
_FEWEST_ENDINGS = 4
_LONG_STANDSTILL = 12


def check(steps: Steps) -> Iterator[Result]:
    if steps.has_ended.sum() >= _FEWEST_ENDINGS and (~steps.is_final).sum() >= 20:
        yield _repeated(steps) or _foreign(steps) or passed("last-observation")
        found = _clock_runs_on(steps) or _limit_terminates(steps) or _end_truncates(steps)
        yield found or passed("time-limit-truncates")
        yield from _played_on(steps)


def _repeated(steps: Steps) -> Result | None:
    chance = max(share(steps.repeats[~steps.is_final]), 0.01)
    is_cut = steps.is_cut[steps.owner]
    # An agent that is terminated needs no last observation, and then has the one before again.
    is_given = np.array([step.next_observation is not step.observation for step in steps.steps])
    for finals in steps.is_final & is_cut, steps.is_final & ~is_cut & is_given:
        count, row = int(finals.sum()), int(finals.argmax())
        is_stop_action = not is_cut[row] and not np.ptp(steps.action_ids[finals] if count else [0])
        if chance**count < 1e-5 and steps.repeats[finals].all() and not is_stop_action:
            # The learner bootstraps only from a truncated episode's last observation.
            is_certain = is_cut[row] and is_given[row] and chance < 0.05
            return (failed if is_certain else suspect)(
                "last-observation",
                "the observation after the last action",
                f"the one before it again, in all {count} such episodes",
                _LOGGED_LATE if steps.is_logged[finals].all() else _NOT_READ,
                steps.calls(row),
                _AT,
            )
    return None


def _foreign(steps: Steps) -> Result | None:
    """Finds a last observation that was read after the simulator had been reset."""
    last_rows, first_rows = steps.seams
    is_next_start = len(first_rows) >= 3 and (
        share(steps.next_checksums[last_rows] == steps.checksums[first_rows]) > 0.9
    )
    # A plant that just goes on starts each episode where the last one ended, but without a jump.
    is_cut = steps.is_cut[steps.owner]
    if is_next_start and (jumps(steps, steps.is_final) or _ends_at_any_time(steps)):
        actual = "the first observation of the next episode"
    elif jumps(steps, steps.is_final & is_cut):
        actual = "a jump at the time limit that no other step makes"
    else:
        return None
    return suspect(
        "last-observation",
        "the observation after the last action",
        actual,
        "The simulator is reset before the last observation is read, or a placeholder is passed. "
        "Call end_episode first.",
        steps.calls(steps.is_final.argmax()),
        _AT,
    )


def jumps(steps: Steps, finals: np.ndarray) -> bool:
    """Whether these steps' outcomes are unlike those of other steps from like states."""
    inner, count = ~steps.is_final & ~finals, finals.sum()
    columns = np.flatnonzero(steps.changes.any(axis=0) & ~steps.is_clock & ~steps.is_mask)
    if count < 3 or not len(columns):
        return False
    changes = steps.changes[:, columns] / np.abs(steps.changes[:, columns]).max(axis=0)
    inputs = np.hstack([steps.observations[:, ~steps.is_clock], steps.actions])
    errors = np.abs(steps.predict(inputs, changes, inner) - changes)
    is_outlier = errors[finals] > 1.5 * np.quantile(errors[inner], 0.98, axis=0) + 1e-6
    # A part that is otherwise constant may be a flag for the end.
    is_outlier &= changes[inner].any(axis=0)
    # A counter that goes back to its start has been reset, unless it also does so in mid-episode.
    clocks = steps.changes[:, steps.is_clock]
    is_rewound = (clocks[finals] * np.median(clocks[inner], axis=0) < 0).all(axis=0).any()
    is_all_reset = is_rewound and is_outlier.mean(axis=0).max() >= 0.15
    return bool(is_all_reset or is_outlier.sum(axis=0).max() >= max(3, 0.35 * count))


def _ends_at_any_time(steps: Steps) -> bool:
    lengths = steps.lengths[steps.has_ended & ~steps.is_cut]
    return len(np.unique(lengths)) > 2


def _clock_runs_on(steps: Steps) -> Result | None:
    """Finds a limit that the first episodes use up, so that every later one is cut at once."""
    is_cut_at_once = (steps.is_cut & (steps.lengths == 1))[steps.has_ended]
    first = int(is_cut_at_once.argmax())
    if not first or is_cut_at_once.sum() < 20 or not is_cut_at_once[first:].mean() > 0.95:
        return None
    return suspect(
        "time-limit-truncates",
        "a time limit for each episode",
        f"after the first {first}, {is_cut_at_once.sum():,} episodes are cut after one step",
        "The counter of steps is not set back to 0 when an episode starts.",
        steps.calls(steps.last_rows[steps.has_ended][first]),
        _AT,
    )


def _limit_terminates(steps: Steps) -> Result | None:
    lengths, longest = steps.lengths, int(steps.lengths.max())
    at_limit = steps.has_ended & (lengths == longest)
    if longest < 3 or steps.is_cut[at_limit].any() or _shows_time(steps):
        return None
    # How likely was an episode to end at each of the steps just before?
    near = range(max(1, longest - 1 - longest // 4), longest)
    ended = sum((steps.has_ended & (lengths == n)).sum() for n in near)
    hazard = (ended + 0.5) / (sum((lengths >= n).sum() for n in near) + 1)
    if at_limit.sum() < 3 or min(1.0, 2 * hazard) ** at_limit.sum() > 1e-4:
        return None
    wanted = "truncated=True when time is up"
    actual = f"{at_limit.sum()} episodes are terminated after {longest} steps, and none is longer"
    if steps.is_paid_only_at_the_end and steps.rewards[steps.last_rows[at_limit]].any():
        advice = "The score comes then, so the game is over. Show the policy the time that is left."
        return note("time-limit-truncates", wanted, actual, advice)
    return suspect(
        "time-limit-truncates",
        wanted,
        actual,
        "The learner is told that nothing can follow, for a reason that it cannot see. Pass "
        "truncated=True when time is up, and only then. Or put the time that is left into the "
        "observation.",
        steps.calls(steps.last_rows[at_limit.argmax()]),
        _AT,
    )


def _shows_time(steps: Steps) -> bool:
    """Whether the observation tells the step's number, as a clock does, or a board's free cells."""
    values = steps.observations
    if steps.is_clock.any():
        return True
    if np.abs(linear_residuals(np.hstack([values, values == 0]), steps.t)).max() < 0.51:
        return True
    # A picture may show it in places that are no columns, as a bar that grows.
    whole = np.array([steps.columns.flat(step.observation) for step in steps.steps[:500]])
    t = steps.t[:500]
    follows_t = (whole == whole[np.unique(t, return_index=True)[1][t]]).all(axis=0)
    return len(t) > 3 * t.max() and len(np.unique(whole[:, follows_t], axis=0)) > 0.5 * t.max() > 1


def _end_truncates(steps: Steps) -> Result | None:
    """Finds episodes that end because of their state, but are reported as cut off."""
    is_short = steps.lengths < steps.lengths.max()
    early = steps.is_cut & is_short
    if early.sum() < 8 or (steps.has_ended & ~steps.is_cut & is_short).any():
        return None
    rows, columns = steps.last_rows[early], ~steps.is_clock
    seen, last = steps.observations[:, columns], steps.next_observations[rows][:, columns]
    is_new = ((last < seen.min(axis=0)) | (last > seen.max(axis=0))).any(axis=1)
    if len(np.unique(steps.checksums)) < 0.1 * len(steps):  # There are few states.
        is_new |= ~np.isin(steps.next_checksums[rows], steps.checksums)
    is_new |= ~np.isin(np.sign(steps.rewards[rows]), np.sign(steps.rewards[~steps.is_final]))
    if is_new.mean() < 0.6:
        return None
    return suspect(
        "time-limit-truncates",
        "truncated=False when the episode has come to its own end",
        f"{is_new.sum()} of {len(rows)} short episodes are truncated in a state from which none "
        "goes on",
        "The learner then expects more reward after a win or a crash. Pass truncated=True only "
        "for a time limit.",
        steps.calls(rows[is_new.argmax()]),
        _AT,
    )


def _played_on(steps: Steps) -> Iterator[Result]:
    """Finds episodes that stay in a state which nothing leaves, until their time is up."""
    columns = ~steps.is_clock & ~steps.is_echo
    moves = steps.changes[:, columns].any(axis=1) if steps.is_clock.any() else ~steps.repeats
    marks = np.unique([*np.flatnonzero(moves), *(steps.first_rows - 1), len(steps) - 1])
    ends = marks[1:][np.diff(marks) > _LONG_STANDSTILL]
    has_moved = np.bincount(steps.owner, moves) > 0
    stuck = ends[~moves[ends] & steps.is_final[ends] & has_moved[steps.owner[ends]]]
    is_common = len(stuck) >= max(_FEWEST_ENDINGS, 0.3 * steps.has_ended.sum())
    if is_common and not moves[ends].any() and not np.ptp(steps.rewards[[*stuck, *(stuck - 1)]]):
        yield suspect(
            "episodes-closed",
            "end_episode as soon as the episode is over",
            f"{len(stuck):,} episodes stand still from some step on, whatever the actions",
            "The simulator has ended the episode, and the loop plays on. End it when the "
            "simulator says terminated.",
            steps.calls(stuck[0], before=1),
            _AT,
            "standstill",
        )


def check_closed(reported: Sequence[ReportedEpisode]) -> Iterator[Result]:
    if left := left_open(reported):
        yield suspect(
            "episodes-closed",
            "end_episode for every episode",
            f"{len(left):,} episodes were left open, and got no more calls",
            "One way out of the loop skips end_episode, so the last step is lost and memory grows. "
            "If callers just leave, set episode_timeout_s.",
            [left[0].start, *(left[0].steps[-1].entries if left[0].steps else ())],
        )
    elif any(each.has_left for each in reported):
        yield passed("episodes-closed")


def left_open(reported: Sequence[ReportedEpisode]) -> list[ReportedEpisode]:
    """Returns the open episodes that have been silent for far longer than any other ever was."""
    episodes: dict[int, list[ReportedEpisode]] = {}
    for each in reported:
        episodes.setdefault(each.serial, []).append(each)
    times = {
        serial: sorted(
            [parts[0].start.order]
            + [entry.order for part in parts for step in part.steps for entry in step.entries]
        )
        for serial, parts in episodes.items()
    }
    if not times:
        return []
    first, now = min(own[0] for own in times.values()), max(own[-1] for own in times.values())
    longest_pause = max(np.diff(own).max(initial=1) for own in times.values())
    limit = max(4 * longest_pause, 0.2 * (now - first))
    left = [
        max(parts, key=lambda part: len(part.steps))
        for serial, parts in episodes.items()
        if parts[0].end is None and now - times[serial][-1] > limit
    ]
    return left if len(left) >= 2 else []
