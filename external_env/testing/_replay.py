"""Runs a seeded loop again with the same or with changed actions, and finds what differs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from external_env._spaces.layout import Layout, Value
from external_env._spaces.sampling import allowed_actions
from external_env._spaces.spaces import Agent, Layouts, Spaces
from external_env.errors import ActionTimeout
from external_env.testing._check_run import CheckRun
from external_env.testing._control import Chooser, Place, RunControl
from external_env.testing._reported import ReportedEpisode, ReportedStep

Key = tuple[int, Agent]
"""An episode's number and an agent, which together identify a trajectory."""

Change = Callable[[Place, Layouts, Value, Value], Value]
"""Takes a step, its spaces, its observation and its first action. Returns the action to execute."""


class OutOfTime(Exception):
    """The experiments have used up their time, or the loop has stopped being usable."""


@dataclass(frozen=True)
class Difference:
    """The first steps at which a trajectory differs between two runs. ``None`` means never.

    ``observation`` counts observations, so 0 is the first, and ``t + 1`` follows step ``t``.
    """

    observation: int | None
    reward: int | None
    logged_action: int | None

    def __bool__(self) -> bool:
        return (self.observation, self.reward, self.logged_action) != (None, None, None)


class Replays:
    """Repeats a first run, which had the seed 0, until ``timeout_s`` has passed."""

    def __init__(self, build: Callable[[int], object], first: CheckRun, timeout_s: float) -> None:
        assert first.choose is not None
        self.first, self.choose, self.spaces = first, first.choose, first.spaces
        self.trajectories = by_key(first)
        self._build, self._timeout_s = build, timeout_s
        self._deadline = time.monotonic() + timeout_s

    def run(
        self, choose: Chooser, is_enough: Callable[[RunControl], bool], seed: int = 0
    ) -> CheckRun:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        run = CheckRun(choose, is_enough, left_s).run(lambda: self._build(seed))
        if run.is_hopeless or run.timed_out:
            raise OutOfTime
        return run

    def again(
        self, steps: int, change: Change | None = None, *, until_differs: bool = False
    ) -> CheckRun:
        """Executes the first run's actions, after ``change``, wherever the mask allows them."""
        has_differed = False

        def choose(place: Place, layouts: Layouts, observation: Value) -> Value:
            nonlocal has_differed
            earlier = self.trajectories.get(place[:2])
            if earlier is None or place.t >= len(earlier.steps):
                return self.choose(place, layouts, observation)
            step = earlier.steps[place.t]
            has_differed |= not is_same(layouts.observation, step.observation, observation)
            action = change(place, layouts, observation, step.action) if change else step.action
            for candidate in action, step.action:
                if self.is_allowed(layouts, observation, candidate):
                    return layouts.action.value(layouts.action.batch(candidate))
            return self.choose(place, layouts, observation)

        return self.run(
            choose, lambda control: control.num_steps >= steps or (until_differs and has_differed)
        )

    def is_allowed(self, layouts: Layouts, observation: Value, action: Value) -> bool:
        if (mask := allowed_actions(layouts.action, observation, self.first.mask)) is None:
            return True
        picks = np.ravel(layouts.action.batch(action)[0] - layouts.action.leaves[0].low)
        return all(0 <= i < len(own) and own[i] for own, i in zip(mask, picks, strict=True))

    def differences(self, run: CheckRun) -> dict[Key, Difference]:
        """Compares with the first run, as far as both went."""
        others = by_key(run)
        found = {
            key: difference(self.spaces, own, others[key])
            for key, own in self.trajectories.items()
            if key in others
        }
        return {key: each for key, each in found.items() if each}


def by_key(run: CheckRun) -> dict[Key, ReportedEpisode]:
    return {(each.serial, each.agent): each for each in run.reported if each.steps}


def depends_on_timing(run: CheckRun) -> bool:
    entries = run.log.entries
    threads = {entry.thread for entry in entries if entry.name != "start_episode"}
    return len(threads) > 1 or any(isinstance(entry.error, ActionTimeout) for entry in entries)


def difference(spaces: Spaces, one: ReportedEpisode, other: ReportedEpisode) -> Difference:
    layouts = spaces.layouts[spaces.key(one.agent)]
    pairs = list(zip(one.complete_steps, other.complete_steps, strict=False))

    def first(
        differs: Callable[[ReportedStep, ReportedStep], bool], stop: int | None = None
    ) -> int | None:
        return next((t for t, pair in enumerate(pairs[:stop]) if differs(*pair)), None)

    observation = first(
        lambda a, b: (
            not is_same(layouts.observation, a.next_observation, b.next_observation)
            or a.is_last != b.is_last
        )
    )
    observation = None if observation is None else observation + 1
    if not is_same(layouts.observation, one.steps[0].observation, other.steps[0].observation):
        observation = 0
    # In an episode that was cut off, late rewards may not have come yet.
    is_whole = one.has_left and other.has_left
    return Difference(
        observation,
        first(lambda a, b: a.reward != b.reward and (is_whole or len(a.entries) == len(b.entries))),
        first(
            lambda a, b: (
                a.is_logged != b.is_logged
                or (a.is_logged and not is_same(layouts.action, a.action, b.action))
            )
        ),
    )


def is_same(layout: Layout, one: Value, other: Value) -> bool:
    pairs = zip(layout.split(one), layout.split(other), strict=True)
    return all(np.asarray(a, float).tobytes() == np.asarray(b, float).tobytes() for a, b in pairs)
