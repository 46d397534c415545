"""The direct policy on the new API stack: where it may serve, and the episodes that it makes."""

import functools
import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env._core.records import EpisodePart, EpisodeState, Event, Fragment, Trajectory
from external_env._inference.actor import Actor
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts
from external_env.rllib import internals
from external_env.rllib.runners.actions import unknown_policy
from external_env.rllib.runners.direct import (
    DirectPolicy,
    Team,
    TorchNoise,
    added_too_late,
    maps_without_episode,
)
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.new_stack import default_modules, episodes
from external_env.rllib.runners.new_stack.callbacks import (
    CALLBACKS_ON_STEPS,
    call_back,
    has_callback,
)
from external_env.rllib.runners.new_stack.multi_agent_episode import AgentsEpisode
from external_env.rllib.runners.new_stack.numpy_networks import network_of
from external_env.rllib.runners.sampling import Sampling


def can_serve(runner: Any, sampling: Sampling) -> bool:
    """Whether every part that RLlib's pipeline would run is one that this policy reproduces."""
    found, formats = default_modules.known_preprocessors(runner), sampling.formats.values()
    modules = runner.module.values() if sampling.spaces.is_multi_agent else [runner.module]
    return (
        not sampling.only_acts
        and all(map(_is_known, modules))
        and isinstance(found, dict)
        and (
            "FlattenObservations" in found
            or all(isinstance(each.observation.space, spaces.Box) for each in formats)
        )
        and all(
            leaf.shape is not None and len(leaf.shape) <= 1
            for each in formats
            for leaf in each.action.policy_leaves
        )
        and runner.config.episodes_to_numpy
        and not any(has_callback(runner, name) for name in CALLBACKS_ON_STEPS)
        and maps_without_episode(runner.config.policy_mapping_fn, sampling.spaces)
    )


def _is_known(module: Any) -> bool:
    return (
        default_modules.is_default(module)
        and default_modules.head_of(module) is not None
        and next(module.parameters()).device.type == "cpu"
    )


@dataclass(slots=True)
class _EpisodeNotes:
    outline: Any = None
    """With many agents, an episode without steps. It knows each agent's policy."""
    finished: list[Fragment] = field(default_factory=list)
    """For ``on_episode_end``, all the steps of the agents that have finished."""
    shown: dict[Trajectory, SingleAgentEpisode] = field(default_factory=dict)
    """Those steps as the callback has left them."""


class DirectModules(DirectPolicy):
    """The last group of methods is what differs with many agents."""

    def __init__(self, runner: Any, sampling: Sampling, exploration: Exploration) -> None:
        super().__init__(exploration)
        self._runner, self._sampling = runner, sampling
        self.needs_whole_episodes = has_callback(runner, "on_episode_end")
        # RLlib needs ids without "_" that never come again.
        self._ids = map(f"{uuid.uuid4().hex[:20]}{{:012x}}".format, itertools.count())
        self._makers: dict[Team, episodes.EpisodeMaker] = {}

    def networks(self) -> list[Any]:
        return [self._runner.module]

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        if not self.needs_whole_episodes:
            return
        for event in events:
            if event.all_steps is not None:
                event.trajectory.episode.policy_notes.finished.append(event.all_steps)
        if ended and ended.length:
            self._show(ended)

    def to_samples(self, parts: list[EpisodePart]) -> list[Any]:
        """Returns an episode for each part, or ``None`` if one agent's part has no step."""
        fragments = [each for part in parts for each in part.fragments]
        chunks = {each: chunk for each in fragments if (chunk := self._as_shown(each)) is not None}
        chunks |= self._chunks([each for each in fragments if each not in chunks], as_lists=False)
        samples = []
        for part in parts:
            own = {each.trajectory.agent: chunks[each] for each in part.fragments}
            samples.append(self._assemble(part.episode, own, part.length, is_last=part.is_last))
            if part.is_last:
                self.forget(part.episode)
        return samples

    def forget(self, episode: EpisodeState) -> None:
        if episode.policy_notes is not None and episode.ending is not None:
            episode.policy_notes = None

    def _parts(self) -> list[Any]:
        return [self._runner.config.policy_mapping_fn, *self._runner.module.values()]

    def _can_serve(self) -> bool:
        return can_serve(self._runner, self._sampling)

    def _admit(self, trajectory: Trajectory) -> tuple[str, str]:
        episode = trajectory.episode
        episode.policy_notes = episode.policy_notes or self._open()
        return self._module_id(trajectory), next(self._ids)

    def _new_team(self, policy_id: str, layouts: Layouts) -> Team:
        module, formats = self._module(policy_id), self._sampling.formats[layouts]
        found = default_modules.known_preprocessors(self._runner)
        head = default_modules.head_of(module)
        if head is None or not (_is_known(module) and isinstance(found, dict)):
            raise added_too_late(policy_id)
        steps, space = list(formats.observation.steps), formats.observation.space
        if "FlattenObservations" in found:
            steps.append(formats.observation.flatten_step(is_sorted=True))
        filter_ = None
        if "MeanStdFilter" in found:
            filter_ = functools.partial(_filtered, found["MeanStdFilter"])
        network = default_modules.TorchNetwork(module)
        actor = Actor(network.in_numpy, head, formats.action, TorchNoise())
        team = Team(policy_id, layouts.observation, steps, actor, network.initial_state(), filter_)
        space = module.observation_space if found else space
        self._makers[team] = episodes.EpisodeMaker(team, space, module.get_initial_state())
        return team

    def _update(self, team: Team) -> None:
        module, actor = self._module(team.policy_id), team.actor
        if module is None:
            return
        team.follow(module, lambda: network_of(module))
        actor.explore = self._exploration.is_on
        actor.version = internals.weights_version(self._runner)
        actor.epsilon = default_modules.epsilon_of(module, self._exploration.timestep)

    def _chunks(self, fragments: list[Fragment], *, as_lists: bool) -> dict[Fragment, Any]:
        """Fragments that were gathered together share their columns, and are converted together."""
        groups: dict[tuple[Team, int], list[Fragment]] = {}
        for each in fragments:
            groups.setdefault((self.group_of(each.trajectory), id(each.columns)), []).append(each)
        chunks: dict[Fragment, Any] = {}
        for (team, _), own in groups.items():
            chunks.update(zip(own, self._makers[team].make(own, as_lists=as_lists), strict=True))
        return chunks

    def _show(self, ended: EpisodeState) -> None:
        """Calls ``on_episode_end`` with the whole episode."""
        notes: _EpisodeNotes = ended.policy_notes
        chunks = self._chunks(notes.finished, as_lists=True)
        notes.finished, notes.shown = [], {each.trajectory: own for each, own in chunks.items()}
        shown = self._whole(ended, {each.agent: chunk for each, chunk in notes.shown.items()})
        internals.set_duration(shown, ended.seconds)
        if not self._sampling.keeps(ended):
            self.forget(ended)
        call_back(
            self._runner,
            "on_episode_end",
            episode=shown,
            prev_episode_chunks=[],
            env=self._sampling.env,
            rl_module=self._runner.module,
            env_index=0,
        )

    def _as_shown(self, fragment: Fragment) -> SingleAgentEpisode | None:
        """What the callback has changed in steps that had not left yet is trained on."""
        whole = fragment.trajectory.episode.policy_notes.shown.get(fragment.trajectory)
        if whole is None:
            return None
        if (fragment.start, fragment.stop) == (0, len(whole)):
            return whole.to_numpy()
        span = slice(fragment.start, fragment.stop)
        chunk = whole.slice(span, len_lookback_buffer=fragment.lookback)
        internals.copy_identity(whole, chunk)
        return chunk.to_numpy()

    # With one agent, its chunk is the episode.

    def _open(self) -> _EpisodeNotes:
        return _EpisodeNotes()

    def _module_id(self, trajectory: Trajectory) -> str:
        return str(DEFAULT_MODULE_ID)

    def _module(self, module_id: str) -> Any:
        return self._runner.module

    def _whole(self, ended: EpisodeState, chunks: dict[Agent, Any]) -> Any:
        return chunks[ONLY_AGENT]

    def _assemble(
        self, episode: EpisodeState, chunks: dict[Agent, Any], length: int, *, is_last: bool
    ) -> Any:
        return chunks.get(ONLY_AGENT)


class AgentsDirectModules(DirectModules):
    merges_agents = True

    def _open(self) -> _EpisodeNotes:
        mapping = self._runner.config.policy_mapping_fn
        return _EpisodeNotes(AgentsEpisode(next(self._ids), agent_to_module_mapping_fn=mapping))

    def _module_id(self, trajectory: Trajectory) -> str:
        outline, agent = trajectory.episode.policy_notes.outline, trajectory.agent
        module_id: str = outline.module_for(agent)
        if module_id not in self._runner.module:
            raise unknown_policy(agent, module_id, self._runner.module.keys())
        outline.forget_a_policy(trajectory.episode.trajectories)
        return module_id

    def _module(self, module_id: str) -> Any:
        """Returns ``None`` for a module that has been removed."""
        return self._runner.module.get(module_id)

    def _whole(self, ended: EpisodeState, chunks: dict[Agent, Any]) -> Any:
        outline = ended.policy_notes.outline
        whole = outline.part(self._named(outline, chunks), 0, ended.length)
        whole.end_as(ended, outline)
        internals.share_notes(whole, outline)
        return whole

    def _assemble(
        self, episode: EpisodeState, chunks: dict[Agent, Any], length: int, *, is_last: bool
    ) -> Any:
        outline = episode.policy_notes.outline
        return outline.next_part(self._named(outline, chunks), length, episode if is_last else None)

    def _named(self, outline: AgentsEpisode, chunks: dict[Agent, Any]) -> dict[Agent, Any]:
        for agent, chunk in chunks.items():
            chunk.agent_id, chunk.multi_agent_episode_id = agent, outline.id_
        return chunks


def _filtered(connector: Any, rows: np.ndarray, trajectories: Sequence[Trajectory]) -> np.ndarray:
    """A ``MeanStdFilter`` has statistics for each agent, and learns from episodes that train."""
    is_learning = bool(internals.learning_filters([connector]))
    return np.array(
        [
            internals.filter_of(connector, each.agent)(
                row, update=is_learning and each.episode.training_enabled
            )
            for row, each in zip(rows, trajectories, strict=True)
        ]
    )
