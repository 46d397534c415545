"""Runs a seeded loop again with the same or with changed actions, and finds what differs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from external_env._spaces.layout import Layout, Value
from external_env._spaces.sampling import allowed_actions
from external_env._spaces.spaces import Agent, Layouts
from external_env.errors import ActionTimeout
from external_env.testing._check_run import CheckRun
from external_env.testing._control import Chooser, Place, RandomChooser, RunControl
from external_env.testing._reported import ReportedEpisode, ReportedStep
from external_env.testing._rules.endings import left_open
from external_env.testing._steps import Steps

Key = tuple[int, Agent]
"""An episode's number and an agent, which together identify a trajectory."""

Change = Callable[[Place, Layouts, Value, Value], Value]
"""Takes a step, its spaces, its observation and its first action. Returns the action to execute."""

_TINY = 1e-30


class OutOfTime(Exception):
    """The experiments have used up their time, or the loop has stopped being usable."""


@dataclass(frozen=True)
class Difference:
    """The first steps at which a trajectory differs between two runs. ``None`` means never."""

    observation: int | None = None
    """Counts observations, so 0 is the first, and ``t + 1`` follows step ``t``."""
    state: int | None = None
    """The same, without the columns that only show recent actions."""
    reward: int | None = None
    logged_action: int | None = None
    size: float = 0.0
    """The largest gap between two states. It is infinite if the episodes' lengths differ."""
    gains: tuple[float, ...] = ()
    """By how much each reward that differs is higher in the later run."""
    has_other_length: bool = False

    def __bool__(self) -> bool:
        return (self.observation, self.reward, self.logged_action) != (None, None, None)


class Replays:
    """Repeats a first run, which had the seed 0, until ``timeout_s`` has passed."""

    def __init__(
        self,
        build: Callable[[int], object],
        first: CheckRun,
        groups: Sequence[Steps],
        timeout_s: float,
    ) -> None:
        assert first.choose is not None
        self.first, self.choose, self.spaces = first, first.choose, first.spaces
        self.groups, self.trajectories = groups, by_key(first)
        self.at_once = first.control.at_once - len(left_open(first.reported))
        """About how many episodes the loop plays side by side."""
        self._build, self._deadline = build, time.monotonic() + timeout_s
        self._units = {steps.layouts: (steps.columns, _units(steps)) for steps in groups}

    def run(
        self, choose: Chooser, is_enough: Callable[[RunControl], bool], seed: int = 0
    ) -> CheckRun:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        run = CheckRun(choose, is_enough, left_s, patience_s=self.first.patience_s)
        if run.run(lambda: self._build(seed)).is_hopeless or run.timed_out:
            raise OutOfTime
        return run

    def again(
        self, steps: int, change: Change | None = None, *, until_gap: float = math.inf
    ) -> CheckRun:
        """Executes the first run's actions, after ``change``, wherever the mask allows them.

        It stops early at a state whose gap to the first run's is more than ``until_gap``.
        """
        is_far = False

        def choose(place: Place, layouts: Layouts, observation: Value) -> Value:
            nonlocal is_far
            earlier = self.trajectories.get(place[:2])
            if earlier is None or place.t >= len(earlier.steps):
                return self.choose(place, layouts, observation)
            step = earlier.steps[place.t]
            if until_gap < math.inf:
                is_far |= self.gap(place.agent, step.observation, observation) > until_gap
            action = change(place, layouts, observation, step.action) if change else step.action
            for candidate in action, step.action:
                if self.is_allowed(layouts, observation, candidate):
                    return layouts.action.value(layouts.action.batch(candidate))
            return self.choose(place, layouts, observation)

        return self.run(choose, lambda control: control.num_steps >= steps or is_far)

    def with_one_change(self, place: Place, more_steps: int) -> dict[Key, Difference] | None:
        """Replaces one action by a distant one. Returns ``None`` if there is no other to take."""
        step, layouts = self.step_at(place), self.layouts_of(place.agent)
        choosers = [RandomChooser(seed, mask=self.first.mask) for seed in range(1, 9)]

        def distance(action: Value) -> float:
            pairs = zip(*map(layouts.action.batch, (action, step.action)), strict=True)
            return sum(float(np.abs(a.astype(float) - b).sum()) for a, b in pairs)

        other = max((choose(place, layouts, step.observation) for choose in choosers), key=distance)
        if step.is_logged or not distance(other):
            return None
        before = sum(
            each.entries[0].order <= step.entries[0].order
            for trajectory in self.trajectories.values()
            for each in trajectory.steps
        )
        return self.differences(
            self.again(before + more_steps, lambda at, _, __, own: other if at == place else own)
        )

    def step_at(self, place: Place) -> ReportedStep:
        return self.trajectories[place[:2]].steps[place.t]

    def layouts_of(self, agent: Agent) -> Layouts:
        return self.spaces.layouts[self.spaces.key(agent)]

    def is_allowed(self, layouts: Layouts, observation: Value, action: Value) -> bool:
        if (mask := allowed_actions(layouts.action, observation, self.first.mask)) is None:
            return True
        picks = np.ravel(layouts.action.batch(action)[0] - layouts.action.leaves[0].low)
        return all(0 <= i < len(own) and own[i] for own, i in zip(mask, picks, strict=True))

    def gap(self, agent: Agent, one: Value, other: Value) -> float:
        """Returns how far two states are apart, in standard deviations of the first run."""
        if (layouts := self.layouts_of(agent)) not in self._units:
            return 0.0 if is_same(layouts.observation, one, other) else math.inf
        columns, units = self._units[layouts]
        return float(np.max(np.abs(columns.flat(one) - columns.flat(other)) / units))

    def differences(self, run: CheckRun) -> dict[Key, Difference]:
        """Compares with the first run, as far as both went."""
        others = by_key(run)
        found = {
            key: self._difference(own, others[key])
            for key, own in self.trajectories.items()
            if key in others
        }
        return {key: each for key, each in found.items() if each}

    def _difference(self, one: ReportedEpisode, other: ReportedEpisode) -> Difference:
        layouts = self.layouts_of(one.agent)
        pairs = list(zip(one.complete_steps, other.complete_steps, strict=False))
        seen = [(one.steps[0].observation, other.steps[0].observation, False)]
        seen += [(a.next_observation, b.next_observation, a.is_last != b.is_last) for a, b in pairs]
        gaps = {
            t: math.inf if ends_alone else self.gap(one.agent, a, b)
            for t, (a, b, ends_alone) in enumerate(seen)
            if ends_alone or not is_same(layouts.observation, a, b)
        }
        # In an episode that was cut off, late rewards may not have come yet.
        is_whole = one.has_left and other.has_left
        gains = {
            t: b.reward - a.reward
            for t, (a, b) in enumerate(pairs)
            if a.reward != b.reward and (is_whole or len(a.entries) == len(b.entries))
        }
        logged = (
            t
            for t, (a, b) in enumerate(pairs)
            if a.is_logged != b.is_logged
            or (a.is_logged and not is_same(layouts.action, a.action, b.action))
        )
        return Difference(
            min(gaps, default=None),
            min((t for t, gap in gaps.items() if gap), default=None),
            min(gains, default=None),
            next(logged, None),
            max(gaps.values(), default=0.0),
            tuple(gains.values()),
            any(ends_alone for *_, ends_alone in seen),
        )


def _units(steps: Steps) -> np.ndarray:
    """Any change counts as large where the spread is not known, and none in a copy of an action."""
    units = np.full(steps.columns.size, _TINY)
    spreads = np.maximum(steps.next_observations.std(axis=0), _TINY)
    units[steps.columns.places] = np.where(steps.is_echo, np.inf, spreads)
    return units


def by_key(run: CheckRun) -> dict[Key, ReportedEpisode]:
    return {(each.serial, each.agent): each for each in run.reported if each.steps}


def depends_on_timing(run: CheckRun) -> bool:
    entries = run.log.entries
    threads = {entry.thread for entry in entries if entry.name != "start_episode"}
    return len(threads) > 1 or any(isinstance(entry.error, ActionTimeout) for entry in entries)


def is_same(layout: Layout, one: Value, other: Value) -> bool:
    pairs = zip(layout.split(one), layout.split(other), strict=True)
    return all(np.asarray(a, float).tobytes() == np.asarray(b, float).tobytes() for a, b in pairs)
