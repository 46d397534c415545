"""What the core needs of a policy, and of a recorder."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput, Trajectory
from external_env._spaces.layout import Batch, join

_Group = TypeVar("_Group")


class BasePolicy(abc.ABC):
    """Chooses actions. Only one thread uses it at a time, and never under the collector's lock.

    A stateless policy may run on any thread. A stateful one runs on the sampling thread, gets an
    event for every observation, and is later told whether that event has happened.
    """

    is_stateful = False
    merges_agents = False
    """Whether an entry may have rows of several agents, for which ``group_of`` gives the same."""
    needs_whole_episodes = False
    """Whether a stateless policy wants ``all_steps`` with each agent's last event."""

    def group_of(self, trajectory: Trajectory) -> object:
        """Returns what the agents have in common that share a forward pass and their spaces."""
        raise NotImplementedError

    @abc.abstractmethod
    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        """Runs one forward pass, and returns an output for each entry."""

    def observe(self, events: Sequence[Event]) -> None:
        """Sees logged actions and last observations. It may set each event's ``extras``."""

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        """Hears that these events have happened, and with them perhaps an episode's end."""

    def rollback(self, events: Sequence[Event]) -> None:
        """Hears that these events have not happened, however far it got with them."""

    def forget(self, episode: EpisodeState) -> None:
        """Drops all that it holds of an episode, of which it will hear no more."""


class FunctionPolicy(BasePolicy):
    """Gets its actions from a function, and knows no probabilities."""

    def __init__(self, choose: Callable[[Observations], Batch]) -> None:
        self._choose = choose

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        return [PolicyOutput(self._choose(each), version=0) for each in observations]


def choose_by_group(
    observations: Sequence[Observations],
    group_of: Callable[[Observations], _Group],
    choose: Callable[[_Group, Batch, Sequence[Trajectory]], PolicyOutput],
) -> list[PolicyOutput]:
    """Calls ``choose`` once for each group, on all its rows. Returns an output for each entry."""
    if len(observations) == 1:
        (only,) = observations
        return [choose(group_of(only), only.values, only.trajectories)]
    groups: dict[_Group, list[Observations]] = {}
    for each in observations:
        groups.setdefault(group_of(each), []).append(each)
    outputs = {}
    for group, entries in groups.items():
        trajectories = [own for each in entries for own in each.trajectories]
        output = choose(group, join([each.values for each in entries]), trajectories)
        ends = itertools.accumulate((len(each.values[0]) for each in entries), initial=0)
        for each, span in zip(entries, itertools.pairwise(ends), strict=True):
            outputs[each] = output.rows(*span)
    return [outputs[each] for each in observations]


class Recorder(Protocol):
    """Writes every step, whether or not anything samples the env."""

    steps_per_file: int

    def check(self) -> None:
        """Raises to refuse a call, while steps cannot be written."""

    def wake(self) -> None:
        """Hears that a file's worth of steps is waiting. It must not block."""

    def flush(self) -> None:
        """Writes the steps that are waiting now."""

    def close(self) -> None:
        """Writes what is left."""
