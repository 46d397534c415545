"""The items in the collector's queue, and which of them share one forward pass."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

from external_env._core.buffer import RolloutBuffer
from external_env._core.records import (
    Call,
    EpisodeState,
    Event,
    Observations,
    PolicyOutput,
    Trajectory,
)
from external_env._spaces.layout import join


@dataclass(slots=True, eq=False)
class Notice:
    """Logged actions or last observations of one episode. No caller waits for it."""

    episode: EpisodeState
    events: list[Event]
    is_end: bool
    has_failed: bool = False

    @property
    def extra_steps(self) -> int:
        """How many more steps than events it brings. A local client sends many in one."""
        return sum(max(0, len(event.rows) - 1) for event in self.events)


Work = list[Call] | list[Notice]
"""Items from the head of the queue, which share one forward pass."""


def store_as_notices(buffer: RolloutBuffer, call: Call) -> list[Notice]:
    """Stores what a call has finished or logged, and returns it for the policy to see."""
    events = [buffer.finish(trajectory, last) for trajectory, last in call.finished]
    for each in call.observations:
        if (output := each.output) is not None:
            trajectory = each.trajectories[0]
            t = trajectory.num_actions - len(each.trajectories)
            event = buffer.event(trajectory, t, each.values)
            event.logged = output
            each.output = PolicyOutput(
                output.actions, output.logp, output.version, output.unclipped
            )
            buffer.add(each)
            events.append(buffer.confirm(event))
    notices = []
    for episode in dict.fromkeys(call.episodes):
        own = [event for event in events if event.trajectory.episode is episode]
        is_end = episode.state == "ended"
        if own or (is_end and episode.length):
            notices.append(Notice(episode, own, is_end))
    return notices


def head_of(queue: Iterable[Call | Notice], room: int, *, joins_notices: bool) -> Work:
    """Returns the first items of one kind that are sure to be served before the batch is full.

    Args:
        room: How many steps the batch still lacks.
    """
    work: list[Call | Notice] = []
    for item in queue:
        if work and type(item) is not type(work[0]):
            break
        work.append(item)
        if isinstance(item, Notice):
            room -= sum(len(event.rows) for event in item.events)
            has_ending = item.is_end or any(event.ending for event in item.events)
            if room <= 0 or has_ending or not joins_notices:
                break
    return cast(Work, work)


def merged(
    entries: list[Observations], group_of: Callable[[Trajectory], object]
) -> list[Observations]:
    """Joins the entries of neighbouring agents of one group. The rows keep their order."""
    joined = []
    for _, neighbours in itertools.groupby(entries, lambda each: group_of(each.trajectories[0])):
        own = list(neighbours)
        joined.append(Observations((), own[0].layouts, join([each.values for each in own])))
        joined[-1].trajectories = [each.trajectories[0] for each in own]
    return joined


def share_out(call: Call) -> None:
    """Gives each agent's entry its row of the merged entries' actions."""
    entries = iter(call.observations)
    for each in call.merged:
        assert each.output is not None
        output, own = each.output, itertools.islice(entries, len(each.trajectories))
        if call.is_provisional:  # It is stored later, from the agent's own entry.
            for row, entry in enumerate(own):
                entry.output = output.rows(row, row + 1)
        else:
            rows = zip(*(leaf[:, None] for leaf in output.actions), strict=True)
            for entry, actions in zip(own, rows, strict=True):
                entry.output = PolicyOutput(list(actions))
