"""The rules that run a seeded loop again, and change one thing."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import tree

from external_env._spaces.layout import Value
from external_env._spaces.spaces import Agent, Layouts
from external_env.testing._call_log import Entry
from external_env.testing._check_run import CheckRun
from external_env.testing._control import Place, RandomChooser, RunControl
from external_env.testing._replay import (
    Difference,
    Key,
    OutOfTime,
    Replays,
    by_key,
    depends_on_timing,
    is_same,
)
from external_env.testing._report import Result, Status, failed, passed, suspect
from external_env.testing._reported import ReportedEpisode
from external_env.testing._rules import actions, endings, rewards
from external_env.testing._steps import Steps, share

_REPEATED_STEPS = 1500
_SINGLE_CHANGES = 16
_MOST_PARTS = 6
# A continuous action counts as clipped if this share of its range, at one end, changes nothing.
_END_OF_RANGE = 0.1


def check(replays: Replays, groups: Sequence[Steps]) -> Iterator[Result]:
    """Yields what it can find out in the time that the replays have."""
    with suppress(OutOfTime):
        repeats = _repeats(replays)
        if repeats is not None:
            yield repeats
        if repeats is None or repeats.status is not Status.PASSED:
            return
        yield from _seeds(replays)
        yield from _single_changes(replays, groups)
        yield from _ranges(replays)
        for steps in groups:
            yield from _inherited(replays, steps)


def _repeats(replays: Replays) -> Result | None:
    run = replays.again(_REPEATED_STEPS)
    differences = replays.differences(run)
    if not differences:
        return passed("seed-repeats")
    if depends_on_timing(run) or depends_on_timing(replays.first):
        return None
    key, found = next(iter(differences.items()))
    firsts = {
        "observation": found.observation,
        "reward": found.reward,
        "action": found.logged_action,
    }
    t, what = min((t, what) for what, t in firsts.items() if t is not None)
    one, other = replays.trajectories[key], by_key(run)[key]
    t = min(t, len(one.steps) - 1, len(other.steps) - 1)
    return failed(
        "seed-repeats",
        f"the same {what} in both runs",
        f"another {what} at step {t} of episode {key[0]}. The trace shows that step in each run",
        "Some randomness does not come from the seed: an unseeded generator, a space's sample(), "
        "the clock, or state that is shared between envs.",
        [*one.steps[t].entries[:2], *other.steps[t].entries[:2]],
    )


def _seeds(replays: Replays) -> Iterator[Result]:
    """Gives every episode the same actions, so that only the simulator's randomness is left."""

    def is_enough(control: RunControl) -> bool:
        is_open = control.num_started - control.num_ended
        return control.num_steps >= 2000 or control.num_ended >= 6 + 3 * is_open

    is_random = isinstance(replays.choose, RandomChooser)
    choose = RandomChooser(is_alike=True, mask=replays.first.mask) if is_random else replays.choose
    runs = [replays.run(choose, is_enough, seed) for seed in (0, 1)]
    ours, theirs = ([_contents(each) for each in _whole(run)] for run in runs)
    if min(len(ours), len(theirs)) < 3:
        return
    first = _whole(runs[0])[0]
    at_once = max(1, runs[0].control.num_started - runs[0].control.num_ended + 1)
    at_once *= len({each.agent for each in _whole(runs[0])})
    starts, other_starts = ({each[0] for each in run} for run in (ours, theirs))
    has_own_choices = any(step.is_logged for step in first.steps)
    kinds = len(starts if has_own_choices else set(ours))
    is_repetitive = kinds == 1 or (
        kinds <= at_once <= len(ours) / 2.5 and not starts & other_starts
    )
    is_seed_unused = all(a == b for a, b in zip(ours, theirs, strict=False))
    if is_seed_unused and len(set(ours)) > at_once:
        actual, cause = "the seeds 0 and 1 give the same run", "The seed is not passed on."
    elif is_repetitive and (not starts & other_starts or _looks_drawn(first)):
        actual = f"{len(ours)} episodes repeat {kinds} scenario{'s' * (kinds > 1)}"
        cause = "The generator is seeded again for each episode. Seed it once."
    elif is_repetitive and not has_own_choices and not set(ours) & set(theirs):
        actual, cause = "every episode has the same random events", "Seed the generator only once."
    else:
        yield passed("seeds-differ")
        return
    calls = [each.steps[0].entries[0] for each in _whole(runs[0])[:3]]
    yield suspect("seeds-differ", "new scenarios", actual, cause, calls)


def _whole(run: CheckRun) -> list[ReportedEpisode]:
    return [each for each in run.reported if each.steps and each.has_left]


def _contents(trajectory: ReportedEpisode) -> tuple[bytes, ...]:
    values = [
        trajectory.steps[0].observation,
        *((s.next_observation, s.reward) for s in trajectory.steps),
    ]
    return tuple(b"".join(np.asarray(x, float).tobytes() for x in tree.flatten(v)) for v in values)


def _looks_drawn(trajectory: ReportedEpisode) -> bool:
    """Whether a first observation has more digits than anyone would type, or divide out."""
    numbers = np.hstack([np.ravel(x) for x in tree.flatten(trajectory.steps[0].observation)])[:64]
    multiples = np.outer(numbers.astype(float), np.arange(1, 1001))
    is_ratio = (np.abs(multiples - multiples.round()) <= 2e-7 * np.abs(multiples)).any(axis=1)
    return bool((~is_ratio).mean() >= 0.5)


@dataclass(frozen=True)
class _Effect:
    """What one changed action has changed. A delay counts steps, and ``None`` means never."""

    place: Place
    calls: list[Entry]
    observation_delay: int | None
    reward_delay: int | None
    changes_other_observation: bool
    changes_other_reward: bool


def _single_changes(replays: Replays, groups: Sequence[Steps]) -> Iterator[Result]:
    asked = [
        (step.entries[0].order, Place(*key, t))
        for key, each in replays.trajectories.items()
        for t, step in enumerate(each.complete_steps)
        if not step.is_logged
    ]
    places = [place for _, place in sorted(asked, key=lambda pair: pair[0])]
    at_once = replays.first.control.num_started - replays.first.control.num_ended + 1
    picks = np.random.default_rng(0).permutation(min(len(places), 150 + 2 * at_once))
    tried = (_change_one(replays, places[i], 8 * at_once + 12) for i in picks)
    effects = list(itertools.islice(filter(None, tried), _SINGLE_CHANGES))
    yield from _stay_home(effects)
    seen = [each for each in effects if each.observation_delay is not None]
    if len(seen) >= 4 and all(each.observation_delay for each in seen):
        delay = min(each.observation_delay or 0 for each in seen)
        actual = f"each of {len(seen)} changed actions showed {delay} or more steps later"
        yield actions.delayed(actual, seen[0].calls)
    elif seen:
        yield passed("actions-on-time")
        paid = [each.reward_delay for each in effects if each.reward_delay is not None]
        if len(paid) >= 3 and all(paid):
            for steps in filter(_pays_for_the_state_before, groups):
                actual = "a changed action shows in the next observation, but only in later rewards"
                yield rewards.late_reward(steps, actual)


def _pays_for_the_state_before(steps: Steps) -> bool:
    """A reward may also be slow because the action moves a speed, and the position is paid for."""
    rows = steps.t > 0
    if rows.sum() < 50:
        return False
    before = steps.unexplained(steps.observations, steps.rewards, rows)
    return bool(before < 0.5 * steps.unexplained(steps.next_observations, steps.rewards, rows))


def _change_one(replays: Replays, place: Place, more_steps: int) -> _Effect | None:
    found = _differences_after(replays, place, more_steps)
    if found is None:
        return None
    own = found.pop(place[:2], Difference(None, None, None))
    trajectory = replays.trajectories[place[:2]]
    # Only the others' steps that were under way can have been changed directly.
    done_at = trajectory.steps[place.t].entries[-1].order
    observation = reward = False
    for key, other in found.items():
        steps = replays.trajectories[key].steps
        began = [t for t, step in enumerate(steps) if step.entries[0].order < done_at]
        if began and other.observation:
            observation |= other.observation - 1 in began
        if other.reward in began:
            reward |= other.observation is None or other.observation > (other.reward or 0) + 1
    return _Effect(
        place,
        trajectory.steps[place.t].entries,
        None if own.observation is None else max(0, own.observation - 1 - place.t),
        None if own.reward is None else max(0, own.reward - place.t),
        observation,
        reward,
    )


def _differences_after(
    replays: Replays, place: Place, more_steps: int
) -> dict[Key, Difference] | None:
    """Replaces one action by a distant one. Returns ``None`` if there is no other to take."""
    step = replays.trajectories[place[:2]].steps[place.t]
    layouts = replays.spaces.layouts[replays.spaces.key(place.agent)]
    choosers = [RandomChooser(seed, mask=replays.first.mask) for seed in range(1, 9)]
    candidates = [choose(place, layouts, step.observation) for choose in choosers]

    def distance(action: Value) -> float:
        pairs = zip(layouts.action.batch(action), layouts.action.batch(step.action), strict=True)
        return sum(float(np.abs(a.astype(float) - b).sum()) for a, b in pairs)

    other = max(candidates, key=distance)
    if step.is_logged or not distance(other):
        return None
    before = sum(
        each.entries[0].order <= step.entries[0].order
        for trajectory in replays.trajectories.values()
        for each in trajectory.steps
    )
    run = replays.again(
        before + more_steps, lambda at, _, __, action: other if at == place else action
    )
    return replays.differences(run)


def _stay_home(effects: list[_Effect]) -> Iterator[Result]:
    for what, is_own, is_foreign in (
        (
            "reward",
            [e.reward_delay == 0 for e in effects],
            [e.changes_other_reward for e in effects],
        ),
        (
            "observation",
            [e.observation_delay == 0 for e in effects],
            [e.changes_other_observation for e in effects],
        ),
    ):
        astray = np.array(is_foreign, bool) & ~np.array(is_own, bool)
        if astray.sum() >= max(3, 1.5 * sum(is_own)):
            yield suspect(
                "effects-stay-home",
                f"a changed action changes its own {what}",
                f"{astray.sum()} of {len(effects)} changed only the {what} of another episode "
                "or agent",
                "Ids are paired with the wrong actions, observations or rewards.",
                effects[astray.argmax()].calls,
                "log_returns" if what == "reward" else "",
            )
            return
    if effects:
        yield passed("effects-stay-home")


def _ranges(replays: Replays) -> Iterator[Result]:
    """Narrows one part of the action throughout a run. Something must then come out otherwise."""
    for agent, layouts in itertools.islice(replays.spaces.layouts.items(), _MOST_PARTS):
        for text, narrow in _narrowings(layouts):
            changed: list[Place] = []
            run = replays.again(
                replays.first.control.num_steps,
                functools.partial(_narrowed, replays, agent, narrow, changed),
                until_differs=True,
            )
            if run.error is None and len(changed) >= 20 and not replays.differences(run):
                whose = "" if agent is None else f"for agent {agent!r}, "
                actual = f"{whose}nothing changed when {text}, in {len(changed):,} steps"
                step = replays.trajectories[changed[0][:2]].steps[changed[0].t]
                yield actions.ignored(actual, step.entries)
                return
            if changed:
                yield passed("actions-matter")


Narrowing = tuple[int, tuple[int, ...], float, float]
"""The number of a leaf, a place in it, and the lowest and highest value that is left there."""


def _narrowings(layouts: Layouts) -> Iterator[tuple[str, Narrowing]]:
    layout = layouts.action
    parts = [(i, leaf, at) for i, leaf in enumerate(layout.leaves) for at in np.ndindex(leaf.shape)]
    for i, leaf, at in parts[: _MOST_PARTS - 1] + parts[_MOST_PARTS - 1 :][-1:]:
        label = f"{layout.label(leaf.path)}{list(at) or ''}"
        low, high = float(leaf.low[at]), float(leaf.high[at])
        if not np.isfinite(high - low):
            value = float(np.clip(0.5, low, high))
            yield f"{label} was always {value:g}", (i, at, value, value)
        elif high > low:
            margin = _END_OF_RANGE * (high - low)
            margin = margin if leaf.is_continuous else np.ceil(margin)
            yield f"{label} was kept at {high - margin:g} or less", (i, at, low, high - margin)
            if low + margin < high:
                yield f"{label} was kept at {low + margin:g} or more", (i, at, low + margin, high)


def _narrowed(
    replays: Replays,
    agent: Agent,
    narrowing: Narrowing,
    changed: list[Place],
    place: Place,
    layouts: Layouts,
    observation: Value,
    action: Value,
) -> Value:
    if replays.spaces.key(place.agent) != agent:
        return action
    leaf, at, low, high = narrowing
    rows = [each.copy() for each in layouts.action.batch(action)]
    rows[leaf][(0, *at)] = np.clip(rows[leaf][(0, *at)], low, high)
    result = layouts.action.value(rows)
    if replays.is_allowed(layouts, observation, result) and not is_same(
        layouts.action, result, action
    ):
        changed.append(place)
    return result


def _inherited(replays: Replays, steps: Steps) -> Iterator[Result]:
    """Changes an action near the end of an episode, and looks at the episode that follows."""
    pairs = np.array(endings.successors(steps), int).reshape(-1, 2)
    if len(pairs) < 4:
        return
    ends = steps.next_observations[steps.last_rows[pairs[:, 0]]][:, ~steps.is_clock]
    starts = steps.observations[steps.first_rows[pairs[:, 1]]][:, ~steps.is_clock]
    if steps.is_cut[pairs[:, 0]].all() and np.array_equal(ends, starts):
        yield passed("episodes-reset")  # It is one process, cut into episodes.
        return
    with np.errstate(all="ignore"):
        correlations = np.array(
            [np.corrcoef(a, b)[0, 1] for a, b in zip(ends.T, starts.T, strict=True)]
        )
    is_carried = np.abs(correlations) > max(0.3, np.tanh(4 / np.sqrt(len(pairs) - 3)))
    # Another action may use more random numbers, and so change all that follows. That would show
    # in a random first observation.
    has_random_start = share(np.ptp(starts, axis=0) > 0) > 0
    leaks = []
    for before, after in pairs[:6]:
        ended, following = steps.trajectories[before], steps.trajectories[after]
        place = Place(ended.serial, ended.agent, max(0, len(ended.steps) - 2))
        at_once = replays.first.control.num_started - replays.first.control.num_ended + 1
        found = _differences_after(replays, place, 10 * at_once + 10) or {}
        if next_one := found.get((following.serial, following.agent)):
            is_seen = next_one.observation == 0
            if (is_carried.any() and is_seen) or (
                has_random_start and not is_seen and at_once <= 2
            ):
                leaks.append((ended, following))
    if len(leaks) < 2:
        yield passed("episodes-reset")
        return
    labels = np.array(steps.columns.labels)[~steps.is_clock][is_carried]
    yield suspect(
        "episodes-reset",
        "an episode that does not depend on the actions of the one before",
        f"changing one of those actions changed {labels[0] if len(labels) else 'the next episode'}",
        "Part of the simulator's state, or of the loop's, is not reset between episodes.",
        [leaks[0][0].steps[-1].entries[-1], *leaks[0][1].steps[0].entries[:1]],
    )
