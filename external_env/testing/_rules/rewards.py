"""The rules on rewards."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from external_env.testing._report import Result, failed, passed, suspect
from external_env.testing._steps import Steps, linear_residuals, reward_calls, share

ENOUGH_STEPS = 100
_AT = "log_returns"


def check(groups: Sequence[Steps], *, knows_calls: bool) -> Iterator[Result]:
    """``knows_calls`` is false for a recording, which does not tell a reward of 0 from none."""
    if sum(map(len, groups)) < ENOUGH_STEPS:
        return
    first = groups[0]
    if knows_calls and not any(steps.num_reward_calls.any() for steps in groups):
        # A reward that comes only at the end of an episode may be yet to come.
        verdict = failed if any(steps.has_ended.any() for steps in groups) else suspect
        yield verdict(
            "rewards-present",
            "log_returns after an action",
            f"no call of log_returns in {sum(map(len, groups)):,} steps",
            "The learner has nothing to learn from. If rewards are rare, log 0 for the other "
            "steps.",
            first.calls(min(1, len(first) - 1), before=1),
        )
        return
    if not any(map(has_signal, groups)):
        yield from _without_signal(first)
        return
    yield passed("rewards-vary")
    for steps in groups:
        if len(steps) >= ENOUGH_STEPS:
            for rule in _last_reward, _per_step, _on_time, _reach_episodes:
                yield from rule(steps)


def has_signal(steps: Steps) -> bool:
    """Whether the return depends on anything. CartPole's does, through the episode's length."""
    is_same_episode = steps.t > 0
    if np.any((steps.rewards != steps.previous(steps.rewards)) & is_same_episode):
        return True
    if np.ptp(steps.rewards) > 0:  # Each episode has one value.
        return bool(share(is_same_episode) < 0.7)
    ends_by_itself = (steps.has_ended & ~steps.is_cut).any()
    return bool(steps.rewards[0] and ends_by_itself and np.ptp(steps.lengths[steps.has_ended]))


def _without_signal(steps: Steps) -> Iterator[Result]:
    value, calls = steps.rewards[0], steps.calls(min(1, len(steps) - 1), before=1)
    if not steps.rewards.any():
        yield suspect(
            "rewards-present",
            "a reward other than 0",
            f"every reward is 0, in {len(steps):,} steps",
            "The reward is dropped, rounded away or logged too late. If it is just rare, pass a "
            "policy that can earn it.",
            calls,
            _AT,
        )
        return
    yield passed("rewards-present")
    is_constant = not np.ptp(steps.rewards)
    # A cost of 1 for each step is the usual way to ask for a goal that random play never reaches.
    if not (is_constant and value == -1 and (steps.is_cut == steps.has_ended).all()):
        yield suspect(
            "rewards-vary",
            "rewards, or the lengths of terminated episodes, that depend on what happens",
            f"every reward is {value:g}" if is_constant else "each episode repeats one reward",
            "The reward is a placeholder, or is computed once and not after each step.",
            calls,
            _AT,
        )


def _last_reward(steps: Steps) -> Iterator[Result]:
    is_paid, is_cut = steps.rewards != 0, steps.is_cut[steps.owner]
    # A terminal step that pays 0 is common, so there only a missing call counts.
    is_missing = ~is_paid & (is_cut | (steps.num_reward_calls == 0))
    for finals in steps.is_final & is_cut, steps.is_final & ~is_cut:
        is_always = finals.sum() >= 5 and is_missing[finals].all()
        has_reward = is_paid if is_cut[finals].any() else steps.num_reward_calls > 0
        # A cost may also fade to 0 as the episode goes on.
        just_before = steps.previous(has_reward)[finals & (steps.t > 0)]
        usual = min(share(has_reward[~steps.is_final]), share(just_before))
        if is_always and usual > 0.6 and (1 - usual) ** finals.sum() < 1e-6:
            yield suspect(
                "rewards-present",
                "a reward for the last step, as for the others",
                f"the last step has none, in all {finals.sum()} such episodes",
                "The loop leaves before it logs the last reward. Call log_returns, then "
                "end_episode.",
                steps.calls(finals.argmax(), before=1),
            )
            return
    yield passed("rewards-present")


def _per_step(steps: Steps) -> Iterator[Result]:
    rule, wanted = "rewards-per-step", "each step's own reward, once"
    paid = np.flatnonzero(steps.rewards)[:200]
    if len(paid) >= 5 and all(_is_logged_twice(steps, row) for row in paid):
        cause = "Rewards add up, so this doubles them. Remove one of the two calls."
        yield suspect(rule, wanted, "each reward is logged twice", cause, steps.calls(paid[0]), _AT)
    elif (steps.t > 0).sum() >= ENOUGH_STEPS // 2:
        yield _running_total(steps) or passed(rule)


def _is_logged_twice(steps: Steps, row: int) -> bool:
    calls = [repr(call.arguments["reward"]) for call in reward_calls(steps.calls(row))]
    return len(calls) == 2 and calls[0] == calls[1]


def _running_total(steps: Steps) -> Result | None:
    """A total starts from nothing and forgets nothing, and the state does not explain it."""
    rewards, before, rows = steps.rewards, steps.previous(steps.rewards), steps.is_midway
    increments = np.where(rows, rewards - before, 0)
    if np.count_nonzero(increments) < 10 or not np.ptp(before[rows]):
        return None
    last_rows, first_rows = steps.seams
    # A total that is never set back to 0 starts from the episode before.
    starts = rewards[steps.first_rows], rewards[first_rows] - rewards[last_rows]
    if not any(share(each**2) <= 9 * np.mean(increments[rows] ** 2) for each in starts):
        return None
    earlier = linear_residuals(steps.transitions[rows], before[rows])
    if earlier.var() < 1e-6 * before[rows].var():
        return None
    slope, error = stats.linregress(earlier, increments[rows])[::4]
    if slope < -max(0.03, 2 * error) or slope < -0.15:
        return None
    # A total may follow the state closely, but then its increments do so exactly.
    unexplained = _unexplained(steps, rewards)
    if unexplained < 0.05 and unexplained < max(1e-3, 50 * _unexplained(steps, increments)):
        return None
    return suspect(
        "rewards-per-step",
        "each step's own reward, once",
        "each reward is the one before plus an increment, and the observations do not explain it",
        "If the loop logs a running total or a score, log its change since the last step. If this "
        "is the step's own reward, leave it as it is: it depends on something that builds up, "
        "such as wear, and the policy needs that in its observation.",
        steps.calls(np.argmax((steps.t >= 2) & (increments != 0)), before=2),
        _AT,
    )


def _unexplained(steps: Steps, rewards: np.ndarray) -> float:
    """A clock explains how a total grows on average, so this is about the deviations from that."""
    rows = steps.is_midway
    inputs = np.hstack([steps.observations, steps.actions, steps.next_observations])
    errors = min(
        np.mean((steps.predict(inputs, rewards, rows, smooth=smooth) - rewards)[rows] ** 2)
        for smooth in (False, True)
    )
    deviations = linear_residuals(steps.t[rows, None], rewards[rows])
    return float(errors / (max(deviations.var(), 0.05 * rewards[rows].var()) or 1))


def _on_time(steps: Steps) -> Iterator[Result]:
    rule, rewards, rows = "rewards-on-time", steps.rewards, steps.t > 0
    if rows.sum() < ENOUGH_STEPS // 2 or steps.is_paid_only_at_the_end:
        return
    own = min(1, steps.unexplained(steps.transitions, rewards, rows))
    earlier = steps.unexplained(steps.previous(steps.transitions), rewards, rows)
    if own > 0.02 and earlier < 0.33 * own and not steps.delay:
        evidence = (
            f"the step before explains {1 - earlier:.0%} of a reward's variance, and its own step "
            f"{1 - own:.0%}"
        )
    elif _lacks_first_reward(steps) and not steps.delay:
        evidence = f"the first step gets nothing in all {len(steps.lengths)} episodes"
    else:
        yield passed(rule)
        return
    yield late_reward(steps, evidence)


def late_reward(steps: Steps, evidence: str) -> Result:
    return suspect(
        "rewards-on-time",
        "the reward for an action, logged before the next action",
        evidence,
        "The reward is computed before the simulator steps, or is logged after the next "
        "get_action. If it really arrives late, pass step= to log_returns.",
        steps.calls(np.argmax(steps.t == 1), before=1),
        _AT,
    )


def _lacks_first_reward(steps: Steps) -> bool:
    """Whether the first rewards are 0, although like steps later on are paid."""
    firsts, rows = steps.first_rows, steps.t > 0
    paid_second = share(steps.rewards[steps.t == 1] != 0)
    if steps.rewards[firsts].any() or not (1 - paid_second) ** len(firsts) < 1e-4:
        return False
    is_paid = (steps.rewards != 0).astype(float)
    return bool(steps.predict(steps.transitions, is_paid, rows)[firsts].mean() > 0.6 * paid_second)


def _reach_episodes(steps: Steps) -> Iterator[Result]:
    """Finds rewards that all go to one of the episodes that are open."""
    calls = np.bincount(steps.owner, steps.num_reward_calls)
    is_long = steps.lengths >= 3
    unpaid, overpaid = is_long & (calls == 0), is_long & (calls >= 1.5 * steps.lengths)
    if unpaid.sum() >= 2 and overpaid.any() and steps.trajectories[0].agent is None:
        yield suspect(
            "rewards-reach-all",
            "each episode's rewards, under its own id",
            f"{unpaid.sum()} episodes got no reward, and {overpaid.sum()} got several for each "
            "step",
            "log_returns gets another episode's id, such as the one left over from an earlier "
            "loop.",
            steps.calls(np.argmax(steps.num_reward_calls)),
            _AT,
        )
    elif is_long.sum() >= 2:
        yield passed("rewards-reach-all")
