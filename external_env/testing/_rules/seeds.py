"""The rules on seeds: the same one repeats a run, and there is more than one scenario."""

from collections.abc import Iterator

import numpy as np
import tree

from external_env._messages import counted
from external_env.testing._check_run import CheckRun
from external_env.testing._control import RandomChooser, RunControl
from external_env.testing._replay import Replays, by_key, depends_on_timing
from external_env.testing._report import Result, failed, note, passed, suspect
from external_env.testing._reported import ReportedEpisode
from external_env.testing._steps import Steps, linear_residuals

_REPEATED_STEPS = 1500
_SEED_ONCE = "The generator is seeded again for each episode. Seed it once."
_PASS_ON = (
    "The seed is not passed on, or a fixed one replaces it at each reset. Seed the simulator's "
    "generator with it, once."
)


def check_repeats(replays: Replays) -> Result | None:
    """Returns ``None`` if a difference may come from timing."""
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


def check_variety(replays: Replays) -> Iterator[Result]:
    """Gives every episode the same actions, so that only the simulator's randomness is left."""

    def is_enough(control: RunControl) -> bool:
        return control.num_steps >= 2000 or control.num_ended >= 3 + 3 * control.at_once

    is_random = isinstance(replays.choose, RandomChooser)
    choose = RandomChooser(is_alike=True, mask=replays.first.mask) if is_random else replays.choose
    runs = [replays.run(choose, is_enough, seed) for seed in (0, 1)]
    whole = [[each for each in by_key(run).values() if each.has_left] for run in runs]
    ours, theirs = ([*map(_contents, own)] for own in whole)
    at_once = runs[0].control.at_once * len({each.agent for each in runs[0].reported if each.steps})
    calls = [each.steps[0].entries[0] for each in list(by_key(runs[0]).values())[:3]]
    if _are_the_same(*runs):
        actual = "the seeds 0 and 1 give the same run"
        is_drawn = any(map(_looks_drawn, whole[0][:1])) or any(map(_has_noise, replays.groups))
        if is_drawn or len(set(ours)) > at_once:
            yield suspect("seeds-differ", "new scenarios", actual, _PASS_ON, calls)
        else:
            advice = "That is right only if the simulator has no randomness."
            yield note("seeds-differ", "new scenarios", actual, advice, calls)
        return
    if min(len(ours), len(theirs)) >= 3:
        starts, other_starts = ({each[0] for each in run} for run in (ours, theirs))
        has_own_choices = any(step.is_logged for step in whole[0][0].steps)
        kinds = len(starts if has_own_choices else set(ours))
        is_repetitive = kinds == 1 or (
            kinds <= at_once <= len(ours) / 2.5 and not starts & other_starts
        )
        are_events_seeded = not has_own_choices and not set(ours) & set(theirs)
        if is_repetitive and (
            not starts & other_starts or _looks_drawn(whole[0][0]) or are_events_seeded
        ):
            actual = f"{len(ours)} episodes repeat {counted(kinds, 'scenario')}"
            yield suspect("seeds-differ", "new scenarios", actual, _SEED_ONCE, calls)
            return
    yield passed("seeds-differ")


def _are_the_same(one: CheckRun, other: CheckRun) -> bool:
    pairs = zip(by_key(one).values(), by_key(other).values(), strict=False)
    return all(a == b for pair in pairs for a, b in zip(*map(_contents, pair), strict=False))


def _contents(trajectory: ReportedEpisode) -> tuple[bytes, ...]:
    values = [
        trajectory.steps[0].observation,
        *((step.next_observation, step.reward) for step in trajectory.complete_steps),
    ]
    return tuple(b"".join(np.asarray(x, float).tobytes() for x in tree.flatten(v)) for v in values)


def _looks_drawn(trajectory: ReportedEpisode) -> bool:
    """Whether a first observation has more digits than anyone would type, or divide out."""
    numbers = np.hstack([np.ravel(x) for x in tree.flatten(trajectory.steps[0].observation)])[:64]
    multiples = np.outer(numbers.astype(float), np.arange(1, 1001))
    is_ratio = (np.abs(multiples - multiples.round()) <= 2e-7 * np.abs(multiples)).any(axis=1)
    return bool((~is_ratio).mean() >= 0.5)


def _has_noise(steps: Steps) -> bool:
    """Whether every episode gets the same disturbances, which are as irregular as random ones."""
    length = min(int(np.quantile(steps.lengths, 0.5)), 200)
    firsts = steps.first_rows[steps.lengths >= length]
    if length < 12 or len(firsts) < 3:
        return False
    outcomes = np.column_stack([steps.changes[:, ~steps.is_clock], steps.rewards])
    residuals = linear_residuals(np.hstack([steps.observations, steps.actions]), outcomes)
    for own, spread in zip(residuals.T, outcomes.std(axis=0), strict=True):
        by_episode = own[firsts[:, None] + np.arange(length)]
        shared = by_episode.mean(axis=0) - by_episode.mean()
        if shared.std() > max(0.7 * by_episode.std(), 1e-3 * spread, 1e-12):
            # A daily profile is smooth or periodic, and a tariff has a few jumps.
            echoes = np.correlate(shared, shared, "full")[length : length + length // 2]
            is_spread_out = np.median(np.abs(shared)) > 0.3 * shared.std()
            if is_spread_out and np.abs(echoes).max() < 0.6 * shared @ shared:
                return True
    return False
