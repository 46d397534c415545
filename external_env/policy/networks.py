"""A policy whose networks run outside RLlib, in NumPy or on ONNX Runtime."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from external_env._core.policy import choose_by_group
from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput, Trajectory
from external_env._inference.actor import Actor, ExportedActor, ExportedPolicy
from external_env._inference.distributions import NumpyNoise
from external_env._inference.preprocessing import require_known_categories
from external_env._spaces.layout import Batch, join
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts, Spaces
from external_env.policy.loaded import LoadedPolicy

Forward = Callable[[Batch, Batch], tuple[np.ndarray, Batch]]
"""Takes observations and a memory. Returns the distribution's inputs and the next memory."""


@dataclass(frozen=True, eq=False)
class _Member:
    """What acts for the agents that share one network."""

    layouts: Layouts
    forward: Forward
    initial_state: Batch
    actor: Actor


class NetworkPolicy(LoadedPolicy):
    """It is stateful only if a network is recurrent. Others run on their caller's thread."""

    spaces: Spaces

    def __init__(self, spaces: Spaces, exported: ExportedPolicy) -> None:
        self.spaces, self._noise = spaces, NumpyNoise(None)
        self._memories = weakref.WeakKeyDictionary[Trajectory, Batch]()
        self._proposed: dict[Trajectory, Batch] = {}
        self.update(exported)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spaces, self._exported)

    def update(self, exported: ExportedPolicy) -> None:
        """Takes other weights, and keeps its memory. Any thread may call it."""
        members: dict[int, _Member] = {}
        numbers = dict(zip(self.spaces.layouts, exported.actor_of_agent, strict=True))
        for agent, number in numbers.items():
            if number not in members:
                own, layouts = exported.actors[number], self.spaces.layouts[agent]
                actor = own.build(layouts.action, self._noise)
                forward = self._forward_of(number, own)
                members[number] = _Member(layouts, forward, own.initial_state, actor)
        self.is_stateful = any(each.initial_state for each in members.values())
        self.explore = any(each.explore for each in exported.actors)
        self._exported, self._members = exported, {a: members[n] for a, n in numbers.items()}

    def export(self) -> ExportedPolicy:
        replace = msgspec.structs.replace
        actors = [replace(each, explore=self.explore) for each in self._exported.actors]
        return replace(self._exported, actors=actors)

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        self._noise.reseed(seed)

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        """Runs one forward pass for each network."""
        members, key = self._members, self.spaces.key
        return choose_by_group(observations, lambda each: members[key(each.agent)], self._choose)

    def score(self, request: Observations) -> np.ndarray:
        if not self.explore:
            return super().score(request)
        assert request.output is not None
        member = self._members[self.spaces.key(request.agent)]
        outputs = self._run(member, request.values, request.trajectories)
        return member.actor.logp(outputs, request.output.actions)

    def observe(self, events: Sequence[Event]) -> None:
        """A recurrent network must see the observations of logged steps too."""
        groups: dict[_Member, list[Event]] = {}
        for event in events if self.is_stateful else ():
            if event.logged:
                member = self._members[self.spaces.key(event.trajectory.agent)]
                groups.setdefault(member, []).append(event)
        for member, own in groups.items():
            self._run(member, join([e.observation or [] for e in own]), [e.trajectory for e in own])

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        for event in events:
            if (memory := self._proposed.pop(event.trajectory, None)) is not None:
                self._memories[event.trajectory] = memory

    def rollback(self, events: Sequence[Event]) -> None:
        for event in events:
            self._proposed.pop(event.trajectory, None)

    def outputs(self, values: Batch, agent: Agent = ONLY_AGENT) -> np.ndarray:
        """Returns the inputs of the action distribution, for observations that begin an episode."""
        member = self._members[self.spaces.key(agent)]
        state = [each.repeat(len(values[0]), 0) for each in member.initial_state]
        return member.forward(values, state)[0]

    def _forward_of(self, number: int, actor: ExportedActor) -> Forward:
        return actor.forward

    def _choose(
        self, member: _Member, values: Batch, trajectories: Sequence[Trajectory]
    ) -> PolicyOutput:
        member.actor.explore = self.explore
        return member.actor.choose(self._run(member, values, trajectories))

    def _run(
        self, member: _Member, values: Batch, trajectories: Sequence[Trajectory]
    ) -> np.ndarray:
        require_known_categories(member.layouts.observation, values)
        if not member.initial_state:
            return member.forward(values, [])[0]
        memories = [self._memories.get(each, member.initial_state) for each in trajectories]
        outputs, state = member.forward(values, join(memories))
        for i, trajectory in enumerate(trajectories):
            self._proposed[trajectory] = [each[i : i + 1] for each in state]
        return outputs
