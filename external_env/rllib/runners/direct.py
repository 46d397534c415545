"""Serves default networks without RLlib's connectors, on whichever thread asks for an action.

The training data is the same, to rounding. Each API stack says where that is known to hold.
"""

import abc
import dis
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import tree

from external_env._core import buffer
from external_env._core.policy import choose_by_group
from external_env._core.records import Event, Observations, PolicyOutput, Trajectory
from external_env._inference.actor import DIST_INPUTS, POLICY_LOGP, Actor, drawn_column
from external_env._inference.networks import Network
from external_env._inference.preprocessing import Step, require_known_categories
from external_env._spaces.layout import Batch, Layout, join
from external_env._spaces.spaces import Layouts, Spaces
from external_env.errors import ConfigurationError
from external_env.rllib.runners.actions import as_sampled
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.formats import is_stock
from external_env.rllib.runners.policy import RunnerPolicy

# The direct policy's own columns in the buffer.
INPUTS = "inputs"
"""An observation after preprocessing."""
SCORED_VERSION = "scored_version"
"""The version of the weights that scored a logged action."""


def maps_without_episode(mapping: Any, spaces: Spaces) -> bool:
    """Whether ``policy_mapping_fn`` never reads the episode, whose steps only connectors keep."""
    if not spaces.is_multi_agent or is_stock(getattr(mapping, "func", mapping)):
        return True
    if not inspect.isfunction(mapping):
        return False
    code = mapping.__code__
    names, more, keywords = inspect.getargs(code)
    # An instruction may name one variable or two.
    read = tree.flatten([i.argval for i in dis.get_instructions(code) if "FAST" in i.opname])
    return {*names[1:2], more, keywords}.isdisjoint([*read, *code.co_cellvars])


class TorchNoise:
    """Draws from torch's global generator, as RLlib does, and so follows the config's seed."""

    def __init__(self) -> None:
        self._shape: tuple[int, ...] | None = None

    def exponential(self, shape: tuple[int, ...]) -> np.ndarray:
        if shape != self._shape:
            self._shape, self._tensor = shape, torch.empty(shape)
            self._array = self._tensor.numpy()
        self._tensor.exponential_()
        return self._array

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.randn(shape).numpy()

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.rand(shape).numpy()


@dataclass(eq=False)
class Team:
    """The agents that have the same policy and the same spaces, and so share a forward pass."""

    policy_id: str
    observed: Layout
    steps: list[Step]
    actor: Actor
    initial_state: Batch = field(default_factory=list)
    """Has one row, and is empty unless the network is recurrent."""
    filter: Callable[[np.ndarray, Sequence[Trajectory]], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.stores_inputs = bool(self.steps or self.filter)
        self.input_column: Hashable = INPUTS if self.stores_inputs else (buffer.OBSERVATION, 0)
        self.state_columns = [f"state {i} {self.policy_id}" for i in range(len(self.initial_state))]
        self._source: tuple[Any, list[torch.Tensor], list[int]] = None, [], []

    def follow(self, module: torch.nn.Module, convert: Callable[[], Network]) -> None:
        """A network in NumPy shares torch's memory, and is stale only if a tensor was replaced."""
        known, tensors, places = self._source
        if known is not module or places != [each.data_ptr() for each in tensors]:
            tensors = [*module.parameters(), *module.buffers()]
            self._source = module, tensors, [each.data_ptr() for each in tensors]
            self.actor.network = convert()

    def drawn(self, columns: Mapping[Hashable, np.ndarray]) -> Batch:
        """Returns gathered actions on the policy's scale, in the types that RLlib stores."""
        return [
            columns[drawn_column(i)].astype(np.float32 if leaf.dtype.kind == "f" else np.int32)
            for i, leaf in enumerate(self.actor.scale.policy_leaves)
        ]

    def inputs(self, values: Batch, trajectories: Sequence[Trajectory]) -> np.ndarray:
        """Returns what the network takes."""
        if not self.stores_inputs:
            return values[0]
        require_known_categories(self.observed, values)
        for step in self.steps:
            values = step(values)
        return values[0] if self.filter is None else self.filter(values[0], trajectories)


@dataclass(frozen=True, slots=True)
class _Memory:
    """A recurrent state round step ``t``. That step may yet be refused, and then come again."""

    t: int
    before: Batch
    after: Batch

    def at(self, t: int) -> Batch:
        return self.before if t == self.t else self.after


@dataclass(slots=True)
class AgentNotes:
    """What the policy keeps of a trajectory."""

    team: Team
    memory: _Memory
    samples: Any = None
    """What the API stack keeps, to make samples of the trajectory."""


class DirectPolicy(RunnerPolicy):
    """All that the samples need is stored in the buffer's rows, so nothing is ever rolled back."""

    def __init__(self, exploration: Exploration) -> None:
        self._exploration = exploration
        self._teams: dict[tuple[str, Layouts], Team] = {}
        self._checked: list[Any] = []

    @abc.abstractmethod
    def _admit(self, trajectory: Trajectory) -> tuple[str, Any]:
        """Returns a new agent's policy id, and the ``samples`` of its notes."""

    @abc.abstractmethod
    def _new_team(self, policy_id: str, layouts: Layouts) -> Team: ...

    @abc.abstractmethod
    def _update(self, team: Team) -> None:
        """Gives a team's actor the present weights and settings."""

    @abc.abstractmethod
    def _parts(self) -> list[Any]:
        """Returns the mapping and the policies, which a user may replace between two samples."""

    @abc.abstractmethod
    def _can_serve(self) -> bool: ...

    def can_go_on(self) -> bool:
        if not self.merges_agents or (parts := self._parts()) == self._checked:
            return True
        self._checked = parts
        return self._can_serve()

    def _note_steps(self, team: Team, trajectories: Sequence[Trajectory]) -> None:
        """Hears that actions are about to be chosen or scored."""

    def prepare(self) -> None:
        for team in self._teams.values():
            self._update(team)

    def group_of(self, trajectory: Trajectory) -> Team:
        notes: AgentNotes | None = trajectory.policy_notes
        if notes is None:
            policy_id, samples = self._admit(trajectory)
            if (team := self._teams.get(key := (policy_id, trajectory.layouts))) is None:
                self._update(team := self._new_team(*key))
                self._teams[key] = team
            memory = _Memory(0, team.initial_state, [])
            notes = trajectory.policy_notes = AgentNotes(team, memory, samples)
        return notes.team

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        return choose_by_group(observations, self._team_of, self._choose)

    def observe(self, events: Sequence[Event]) -> None:
        logged: dict[Team, list[tuple[Event, np.ndarray]]] = {}
        for event in events:
            if event.observation is not None:
                team = self.group_of(event.trajectory)
                inputs = team.inputs(event.observation, [event.trajectory] * len(event.rows))
                event.extras = {INPUTS: inputs} if team.stores_inputs else {}
                if event.logged:
                    logged.setdefault(team, []).append((event, inputs))
        memories: dict[Trajectory, _Memory] = {}
        for team, pairs in logged.items():
            self._score_logged(team, pairs, memories)
        for trajectory, memory in memories.items():  # Only now, since failed events come again.
            trajectory.policy_notes.memory = memory

    def _team_of(self, entry: Observations) -> Team:
        return self.group_of(entry.trajectories[0])

    def _choose(
        self, team: Team, values: Batch, trajectories: Sequence[Trajectory]
    ) -> PolicyOutput:
        for each in trajectories:
            if each.policy_notes is None:
                self.group_of(each)
        actor, inputs = team.actor, team.inputs(values, trajectories)
        self._note_steps(team, trajectories)
        before = []
        if team.initial_state:
            before = [each.policy_notes.memory.at(each.num_actions) for each in trajectories]
        state = join(before) if before else []
        if self._exploration.is_random:
            actions = join([self._exploration.random_action(actor.scale.layout) for _ in inputs])
            extras, state = actor.score(inputs, state, actions)
            output = PolicyOutput(actions, version=actor.version, extras=extras)
        else:
            output, state = actor.act(inputs, state)
        if team.stores_inputs:
            output.extras = {**output.extras, INPUTS: inputs}
        if before:
            output.extras = {**output.extras, **dict(zip(team.state_columns, state, strict=True))}
            for i, each in enumerate(trajectories):
                after = [part[i : i + 1] for part in state]
                each.policy_notes.memory = _Memory(each.num_actions, before[i], after)
        return output

    def _score_logged(
        self, team: Team, pairs: list[tuple[Event, np.ndarray]], memories: dict[Trajectory, _Memory]
    ) -> None:
        """Gives actions from elsewhere the columns that the policy's own have."""
        actor, outputs = team.actor, [event.logged for event, _ in pairs if event.logged]
        inputs = np.concatenate([own for _, own in pairs])
        actions = join([each.unclipped or each.actions for each in outputs])
        steps = [(e.trajectory, e.t + i) for e, _ in pairs for i in range(len(e.rows))]
        self._note_steps(team, [trajectory for trajectory, _ in steps])
        if team.initial_state:
            columns = _score_in_turn(team, inputs, actions, steps, memories)
        else:
            columns, _ = actor.score(inputs, [], actions)
        ends = itertools.accumulate((len(own) for _, own in pairs), initial=0)
        for (event, _), output, span in zip(pairs, outputs, itertools.pairwise(ends), strict=True):
            own = {name: column[slice(*span)] for name, column in columns.items()}
            if POLICY_LOGP in own:
                own[POLICY_LOGP], own[DIST_INPUTS] = as_sampled(
                    actor.scale,
                    output,
                    own[POLICY_LOGP],
                    own[DIST_INPUTS],
                    is_greedy=self._exploration.is_greedy,
                )
            event.extras = {**(event.extras or {}), **own, SCORED_VERSION: actor.version}


def _score_in_turn(
    team: Team,
    inputs: np.ndarray,
    actions: Batch,
    steps: list[tuple[Trajectory, int]],
    memories: dict[Trajectory, _Memory],
) -> dict[str, np.ndarray]:
    """A recurrent network takes one row at a time, since a row may follow from the one before."""
    rows = []
    for i, (trajectory, t) in enumerate(steps):
        before = memories.get(trajectory, trajectory.policy_notes.memory).at(t)
        action = [leaf[i : i + 1] for leaf in actions]
        columns, after = team.actor.score(inputs[i : i + 1], before, action)
        memories[trajectory] = _Memory(t, before, after)
        rows.append(columns | dict(zip(team.state_columns, after, strict=True)))
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def added_too_late(policy_id: str) -> ConfigurationError:
    return ConfigurationError(
        f"The policy {policy_id!r} has parts of your own, and was added after this episode began. "
        "Map agents to it only in later episodes, or define on_episode_step from the start."
    )
