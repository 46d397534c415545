"""The rules on rewards."""

from collections.abc import Iterator, Sequence

import numpy as np

from external_env.testing._report import Result, failed, passed, suspect
from external_env.testing._steps import Steps, reward_calls, share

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
    yield from _reach_agents(groups)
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
    elif (is_later := steps.t > 0).sum() >= ENOUGH_STEPS // 2:
        increments = steps.rewards - np.where(is_later, steps.previous(steps.rewards), 0)
        if evidence := _only_grows(steps, increments) or _is_a_sum(steps, increments):
            cause = "The loop logs a running total or a score. Log the change since the last step."
            row = np.argmax((steps.t >= 2) & (increments != 0))
            yield suspect(rule, wanted, evidence, cause, steps.calls(row, before=2), _AT)
        else:
            yield passed(rule)


def _is_logged_twice(steps: Steps, row: int) -> bool:
    calls = [repr(call.arguments["reward"]) for call in reward_calls(steps.calls(row))]
    return len(calls) == 2 and calls[0] == calls[1]


def _only_grows(steps: Steps, increments: np.ndarray) -> str | None:
    is_inner = (steps.t > 0) & (increments != 0)
    changes_each = np.bincount(steps.owner[is_inner])
    if is_inner.sum() < 20 or changes_each[changes_each > 0].mean() < 1.5:
        return None
    grows = np.sign(increments[is_inner]) == np.sign(steps.rewards[is_inner])
    if grows.mean() < 0.995:
        return None
    return f"the reward moves away from 0 in {grows.sum():,} of its {len(grows):,} changes"


def _is_a_sum(steps: Steps, increments: np.ndarray) -> str | None:
    """A step explains its own reward. Of a running total, it explains only the increment."""
    rewards, rows = steps.rewards, steps.t > 0
    variance, step_variance = rewards[rows].var(), increments[rows].var()
    if not 0 < step_variance < 0.8 * variance:
        return None
    of_total = steps.unexplained(steps.transitions, rewards, rows)
    of_increment = steps.unexplained(steps.transitions, increments, rows)
    is_from_zero = np.mean(rewards[steps.first_rows] ** 2) < 4 * np.mean(increments[rows] ** 2)
    is_clear = of_increment < 0.3 * of_total
    # With noisy increments, only a sum that starts from 0 and never returns to a level is left.
    before = steps.previous(rewards)[rows]
    keeps_all = is_from_zero and before.var() > 0 and np.polyfit(before, rewards[rows], 1)[0] > 0.97
    if of_total > 0.1 and (is_clear or (keeps_all and of_total > 0.3)):
        return (
            "each reward is the one before plus an increment. The step itself explains "
            f"{max(0, 1 - of_total):.0%} of the reward's variance"
        )
    return None


def _on_time(steps: Steps) -> Iterator[Result]:
    rule, rewards, rows = "rewards-on-time", steps.rewards, steps.t > 0
    if rows.sum() < ENOUGH_STEPS // 2:
        return
    own = min(1, steps.unexplained(steps.transitions, rewards, rows))
    earlier = steps.unexplained(steps.previous(steps.transitions), rewards, rows)
    if own > 0.02 and earlier < 0.33 * own:
        evidence = (
            f"the step before explains {1 - earlier:.0%} of a reward's variance, and its own step "
            f"{1 - own:.0%}"
        )
    elif _lacks_first_reward(steps):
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


def _reach_agents(groups: Sequence[Steps]) -> Iterator[Result]:
    rows: dict[object, list[tuple[Steps, int]]] = {}
    for steps in groups:
        for row, owner in enumerate(steps.owner):
            rows.setdefault(steps.trajectories[owner].agent, []).append((steps, row))
    if len(rows) < 2:
        return
    rates = {a: np.mean([steps.rewards[r] != 0 for steps, r in own]) for a, own in rows.items()}
    usual = np.median([rate for rate in rates.values() if rate])
    for agent, own in rows.items():
        if not rates[agent] and usual * len(own) >= 15:
            yield suspect(
                "rewards-reach-all",
                "a reward for every agent",
                f"agent {agent!r} got none in {len(own):,} steps, while others did",
                "Its key is missing from the reward dict, or another agent gets its reward.",
                own[0][0].calls(own[0][1]),
                _AT,
            )
            return
    yield passed("rewards-reach-all")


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
