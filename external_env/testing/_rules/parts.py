"""The rules that change one part of the action throughout a run, or all of it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from external_env._spaces.layout import Value
from external_env._spaces.spaces import Agent, Layouts
from external_env.testing._call_log import Entry
from external_env.testing._control import Place, RandomChooser
from external_env.testing._replay import Difference, Replays, is_same
from external_env.testing._report import Result, Status, finding, passed, suspect
from external_env.testing._rules import actions, rewards
from external_env.testing._steps import label_of

_MOST_AGENTS, _MOST_PARTS_OF_A_LEAF = 8, 16
_FEWEST_CHANGES = 20
# Holding a part at a bound should move some observation by this many standard deviations.
_FELT = 0.15
# The shares of a range that are cut off at one end. With the last, only the side of the middle is
# left.
_CUTS = (0.1, 0.23, 0.45, 0.4999)
# An actuator may well saturate before its bound. If this much of its range is dead, it is a slip.
_DEAD_RANGE, _DEAD_CHOICES = 0.45, 0.2
# A cast to int does little harm to a range that has more whole numbers than this.
_FINE_ENOUGH = 10


@dataclass(frozen=True)
class _ActionPart:
    """One number of an agent's action."""

    replays: Replays
    agent: Agent
    leaf: int
    place: tuple[int, ...]
    label: str
    low: float
    high: float
    is_continuous: bool

    def after(self, edit: Callable[[float], float], until_gap: float = 0.0) -> "_Trial":
        """Repeats the first run with this part edited, until its states are so far apart."""
        replays, changed = self.replays, []

        def change(place: Place, layouts: Layouts, observation: Value, action: Value) -> Value:
            if replays.spaces.key(place.agent) != self.agent:
                return action
            rows = [each.copy() for each in layouts.action.batch(action)]
            rows[self.leaf][(0, *self.place)] = edit(rows[self.leaf][(0, *self.place)])
            edited = layouts.action.value(rows)
            if replays.is_allowed(layouts, observation, edited) and not is_same(
                layouts.action, edited, action
            ):
                changed.append(place)
            return edited

        run = replays.again(replays.first.control.num_steps, change, until_gap=until_gap)
        calls = replays.step_at(changed[0]).entries if changed else []
        is_telling = run.error is None and len(changed) >= _FEWEST_CHANGES
        return _Trial(list(replays.differences(run).values()), is_telling, calls)

    def within(self, low: float, high: float, until_gap: float = 0.0) -> "_Trial":
        return self.after(lambda value: min(max(value, low), high), until_gap)


@dataclass(frozen=True)
class _Trial:
    differences: list[Difference]
    is_telling: bool
    """Whether enough actions were changed for the lack of an effect to mean something."""
    calls: list[Entry]

    @property
    def size(self) -> float:
        return max((each.size for each in self.differences), default=0.0)

    @property
    def gains(self) -> np.ndarray:
        return np.array([gain for each in self.differences for gain in each.gains])

    @property
    def changes_nothing(self) -> bool:
        return self.is_telling and not (self.size or self.gains.size)


def check(replays: Replays) -> Iterator[Result]:
    is_tested = False
    for part in _parts(replays):
        held = part.within(part.low, part.low, _FELT)
        is_tested |= bool(held.calls)
        if held.calls and (found := _without_effect(part, held) or _with_dead_range(part)):
            yield found
    if is_tested:
        yield passed("actions-matter")
        yield from _rewards_follow_actions(replays)


def _parts(replays: Replays) -> Iterator[_ActionPart]:
    for agent, layouts in itertools.islice(replays.spaces.layouts.items(), _MOST_AGENTS):
        for number, leaf in enumerate(layouts.action.leaves):
            places = list(np.ndindex(leaf.shape))
            for place in (
                places[: _MOST_PARTS_OF_A_LEAF - 1] + places[_MOST_PARTS_OF_A_LEAF - 1 :][-1:]
            ):
                label = label_of(layouts.action, leaf, place)
                label += "" if agent is None else f" of {agent}"
                low, high = float(leaf.low[place]), float(leaf.high[place])
                if not leaf.is_bounded:  # Random actions lie near 0, or near the one bound.
                    low, high = np.clip(np.clip(0, low, high) + np.array([-3, 3]), low, high)
                if high > low:
                    yield _ActionPart(
                        replays, agent, number, place, label, low, high, leaf.is_continuous
                    )


def _without_effect(part: _ActionPart, at_low: _Trial) -> Result | None:
    """A cost of effort, or a copy of the action in the observation, is no effect on the system."""
    middle = (part.low + part.high) / 2
    trials = [at_low]
    for value in dict.fromkeys([part.high, middle if part.is_continuous else math.ceil(middle)]):
        if trials[-1].size <= _FELT:
            trials.append(part.within(value, value, _FELT))
    if trials[-1].size > _FELT or not all(each.is_telling for each in trials):
        return None
    groups, size = part.replays.groups, max(each.size for each in trials)
    reward_spread = max(steps.rewards.std() for steps in groups)
    largest_gain = max(np.abs(each.gains).max(initial=0) for each in trials)
    if not (size or largest_gain):
        actual = f"nothing changes, whatever {part.label} is"
    elif size and largest_gain <= _FELT * reward_spread:
        actual = f"{part.label} moves no observation by more than {size:.2g} standard deviations"
    elif _could_steer(part.replays) and any(
        each.gains.min(initial=0) >= -0.01 * largest_gain for each in trials
    ):
        actual = f"{part.label} changes only the reward, and the same value is best at every step"
    else:
        return None
    return actions.ignored(actual, at_low.calls, part.label)


def _could_steer(replays: Replays) -> bool:
    """A bandit has no state that an action could change."""
    return any(
        steps.changes[~steps.is_final][:, ~steps.is_echo & ~steps.is_clock].any()
        for steps in replays.groups
    )


def _with_dead_range(part: _ActionPart) -> Result | None:
    low, high, width = part.low, part.high, part.high - part.low
    report = functools.partial(_dead_range, part)
    if part.is_continuous:
        if (trial := part.after(lambda value: min(max(int(value), low), high))).changes_nothing:
            return report(
                width <= _FINE_ENOUGH,
                f"nothing changes when {part.label} loses its fraction",
                "The action is cast to an integer. Execute it as a float, or declare a Discrete "
                "space if the system takes whole numbers.",
                trial,
            )
        cuts, most_dead = [share * width for share in _CUTS], _DEAD_RANGE * width
    else:
        cuts = sorted({math.ceil(share * width) for share in _CUTS} - {width})
        most_dead = _DEAD_CHOICES * (width + 1)
    bottom, at_bottom = _longest_idle(cuts, lambda cut: part.within(low + cut, high))
    top, at_top = _longest_idle(cuts, lambda cut: part.within(low, high - cut))
    if (idle := at_top or at_bottom) is None:
        return None
    if part.is_continuous and bottom == top == cuts[-1]:
        leaves = part.replays.spaces.layouts[part.agent].action.leaves
        return report(
            sum(leaf.size for leaf in leaves) == 1,  # Among other numbers, it may be a button.
            f"it matters only whether {part.label} is above or below {(low + high) / 2:.3g}",
            "The action is rounded. Execute it as a float, or declare a Discrete space if the "
            "system has only two settings.",
            idle,
        )
    return report(
        bottom + top >= most_dead,
        f"nothing changes when {part.label} is clipped to between {low + bottom:.3g} and "
        f"{high - top:.3g}",
        "The simulator clips this action, takes it in another unit, or counts it from another "
        "number. Convert it to the simulator's unit and range. If the system really saturates "
        "there, declare only the range that it uses.",
        idle,
    )


def _longest_idle(
    cuts: list[float], trial: Callable[[float], _Trial]
) -> tuple[float, _Trial | None]:
    """Returns how much can be cut off at one end of a range without an effect."""
    longest: tuple[float, _Trial | None] = 0.0, None
    for cut in cuts:
        if not (outcome := trial(cut)).changes_nothing:
            break
        longest = cut, outcome
    return longest


def _dead_range(
    part: _ActionPart, is_suspect: bool, actual: str, cause: str, trial: _Trial
) -> Result:
    status, wanted = Status.SUSPECT if is_suspect else Status.NOTE, "an effect over the whole range"
    return finding(
        status, "actions-matter", wanted, actual, cause, trial.calls, "get_action", part.label
    )


def _rewards_follow_actions(replays: Replays) -> Iterator[Result]:
    """Rewards may vary from one episode or step to the next, and yet owe nothing to the actions."""
    if not any(map(rewards.has_signal, replays.groups)):
        return
    other, total = RandomChooser(1, is_sticky=True, mask=replays.first.mask), replays.first.control
    for steps in sorted({min(300, total.num_steps), total.num_steps}):
        run = replays.again(steps, lambda place, layouts, seen, _: other(place, layouts, seen))
        if run.error or any(
            d.gains or d.has_other_length for d in replays.differences(run).values()
        ):
            return
    paid = max(replays.groups, key=lambda steps: np.count_nonzero(steps.rewards))
    yield suspect(
        "rewards-vary",
        "other actions earn other rewards",
        f"a run with other actions got the same rewards, in all {total.num_steps:,} steps",
        "The reward is read from the wrong state, such as a score after the reset. Read it right "
        "after the step. If random actions just never earn anything, pass a policy that does.",
        paid.calls(np.argmax(paid.rewards != 0)),
        "log_returns",
    )
