"""Serves an env through RLlib's own connectors and callbacks, with any ``RLModule``."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from external_env._core.records import (
    NO_VERSION,
    Ending,
    EpisodePart,
    EpisodeState,
    Event,
    Observations,
    PolicyOutput,
)
from external_env._inference.distributions import require_numbers
from external_env._inference.preprocessing import require_known_categories
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env.rllib import _compat, internals
from external_env.rllib.runners.actions import (
    by_entry,
    choice_columns,
    chosen,
    in_place_of,
    one_as_drawn,
)
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.formats import Formats
from external_env.rllib.runners.new_stack.callbacks import call_back, has_callback
from external_env.rllib.runners.new_stack.default_modules import stock_name
from external_env.rllib.runners.new_stack.multi_agent_episode import mark_ended
from external_env.rllib.runners.policy import RunnerPolicy
from external_env.rllib.runners.sampling import Sampling

# How many steps of an episode that is not trained on are held before they are let go.
_UNTRAINED_CHUNK_LENGTH = 256


@dataclass(slots=True)
class _Track:
    """An agent from its first observation until its last step has been sampled.

    ``proposed`` and ``executed`` each hold an action and the module's other outputs.
    """

    chunk: SingleAgentEpisode
    proposed: tuple[Any, dict[str, Any]] | None = None
    executed: tuple[Any, dict[str, Any]] | None = None
    has_finished: bool = False


@dataclass(slots=True)
class LiveEpisode:
    """An episode from its first observation until its last step has been sampled."""

    shown: Any = None
    """What callbacks and connectors see of it."""
    tracks: dict[Agent, _Track] = field(default_factory=dict)
    earlier_chunks: list[Any] = field(default_factory=list)
    has_started: bool = False


class ConnectorPolicy(RunnerPolicy):
    """Keeps one of RLlib's episodes for each agent, since connectors read and rewrite those.

    The last group of methods is what differs with many agents.
    """

    is_stateful = True

    def __init__(self, runner: Any, sampling: Sampling, exploration: Exploration) -> None:
        self._runner, self._sampling, self._config = runner, sampling, runner.config
        self._live: dict[EpisodeState, LiveEpisode] = {}
        self._shared_data: dict[str, Any] = {}
        self._exploration = exploration
        # Only on_episode_end is shown the earlier chunks, and an episode may go on for months.
        self._keeps_earlier_chunks = has_callback(runner, "on_episode_end")
        names = map(stock_name, internals.env_to_module(runner).connectors)
        self._flattens = "FlattenObservations" in names

    def set_exploring(self, explore: bool) -> None:
        self._exploration.is_on = explore

    def networks(self) -> list[Any]:
        return [self._runner.module]

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        events = [event for each in observations for event in each.events]
        return by_entry(observations, self._choose(events))

    def observe(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.ending is not None and event.observation is not None:
                self._add_observation(event)
                self._to_module([event], self._show([event]))  # The learner reads this one too.
        # PPO needs the distribution of a logged step, and a recurrent module its next state.
        if logged := [event for event in events if event.logged]:
            self._choose(logged)

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        lives = [self._live[event.trajectory.episode] for event in events]
        for event, live in zip(events, lives, strict=True):
            self._advance(event, live)
        last = self._live[ended] if ended else None
        if ended and not (self._sampling.keeps(ended) and ended.length):
            self.forget(ended)
        for event, live in zip(events, lives, strict=True):
            if not live.has_started:
                live.has_started = True
                self._call_back("on_episode_start", live)
            elif event.completes_env_step:
                self._note_env_step(live)
                self._call_back("on_episode_step", live)
        if ended and last and ended.length:
            mark_ended(last.shown, ended)
            self._call_back("on_episode_end", last, prev_episode_chunks=last.earlier_chunks)

    def rollback(self, events: Sequence[Event]) -> None:
        for event in events:
            episode, agent = event.trajectory.episode, event.trajectory.agent
            live = self._live.get(episode)
            if live is None or agent not in live.tracks:
                continue
            if event.t == 0:
                self._set_chunk(live, agent, None)
                if not (live.tracks or live.has_started):
                    self.forget(episode)
            elif live.tracks[agent].chunk.t == event.t and event.observation is not None:
                _remove_last_step(live.tracks[agent].chunk)

    def forget(self, episode: EpisodeState) -> None:
        self._live.pop(episode, None)

    def to_samples(self, parts: list[EpisodePart]) -> list[Any]:
        """Returns an episode for each part, or ``None`` if one agent's part has no step."""
        return list(map(self._to_episode, parts))

    def proposed_logp(self, event: Event) -> float:
        """Returns the log-probability on the policy's scale that the event's action has got."""
        track = self._live[event.trajectory.episode].tracks[event.trajectory.agent]
        assert track.proposed is not None
        return float(track.proposed[1].get(Columns.ACTION_LOGP, math.nan))

    def _choose(self, events: list[Event]) -> list[PolicyOutput]:
        tracks = [self._add_observation(event) for event in events]
        rows = dict(self._forward(events))
        return [self._propose(e, track, rows[e]) for e, track in zip(events, tracks, strict=True)]

    def _propose(self, event: Event, track: _Track, extras: dict[str, Any]) -> PolicyOutput:
        layouts, output = event.trajectory.layouts, event.logged
        scale, version = self._formats(event).action, internals.weights_version(self._runner)
        action, is_greedy = extras.pop(Columns.ACTIONS), self._exploration.is_greedy
        for_env = extras.pop(Columns.ACTIONS_FOR_ENV, action)
        if (dist_inputs := extras.get(Columns.ACTION_DIST_INPUTS)) is not None:
            require_numbers(np.asarray(dist_inputs))
        if output is None and self._exploration.is_random:
            output = PolicyOutput(self._exploration.random_action(layouts.action), version=version)
        if output is None:
            logp = extras.get(Columns.ACTION_LOGP, math.nan)
            output = chosen(scale, action, for_env, logp, version, is_greedy=is_greedy)
        else:
            action = in_place_of(action, scale, output)
            if Columns.ACTION_LOGP in extras:
                exists = scale.exists(output.actions)[0]
                logp = self._logp(track.chunk, dist_inputs, action) if exists else -math.inf
                stored, dist_inputs = one_as_drawn(
                    scale, output, logp, dist_inputs, is_greedy=is_greedy
                )
                extras[Columns.ACTION_LOGP] = stored
                if dist_inputs is not None:
                    extras[Columns.ACTION_DIST_INPUTS] = dist_inputs
        extras[WEIGHTS_SEQ_NO] = version if output.version == NO_VERSION else output.version
        track.proposed = action, extras | choice_columns(output)
        return output

    def _add_observation(self, event: Event) -> _Track:
        assert event.observation is not None
        episode, agent = event.trajectory.episode, event.trajectory.agent
        shown_as = self._formats(event).observation
        if self._flattens or shown_as.steps:
            require_known_categories(shown_as.layout, event.observation)
        observation = shown_as.value(event.observation)
        if event.t == 0:
            is_new = episode not in self._live
            live = self._live.get(episode) or self._open()
            chunk = self._new_chunk(live, agent, self._formats(event))
            self._live[episode] = live
            live.tracks[agent] = _Track(chunk)
            self._set_chunk(live, agent, chunk)
            if is_new:
                self._call_back("on_episode_created", live)
            _compat.add_first_observation(chunk, observation)
            return live.tracks[agent]
        track = self._live[episode].tracks[agent]
        assert track.executed is not None
        track.chunk.add_env_step(
            observation,
            track.executed[0],
            event.reward,
            event.info,
            terminated=event.ending is Ending.TERMINATED,
            truncated=event.ending is Ending.TRUNCATED,
            extra_model_outputs=track.executed[1],
        )
        return track

    def _advance(self, event: Event, live: LiveEpisode) -> None:
        agent, is_kept = event.trajectory.agent, self._sampling.keeps(event.trajectory.episode)
        track = live.tracks[agent]
        track.executed, chunk = track.proposed, track.chunk
        for t, reward, info in event.amended:
            if chunk.t_started <= t < chunk.t:
                chunk.set_rewards(new_data=reward, at_indices=t - chunk.t_started)
                chunk.infos.set(info, at_indices=t - chunk.t_started + 1)
        if event.ending is not None:
            track.has_finished, chunk.is_truncated = True, event.ending is Ending.TRUNCATED
            if not ((is_kept or self._keeps_earlier_chunks) and len(chunk)):
                self._set_chunk(live, agent, None)
        elif not is_kept and len(chunk) > _UNTRAINED_CHUNK_LENGTH:
            head = self._take(live, agent, _UNTRAINED_CHUNK_LENGTH)
            if self._keeps_earlier_chunks:
                live.earlier_chunks.append(self._assemble(live, {agent: head}, len(head), None))

    def _forward(self, events: list[Event]) -> Iterator[tuple[Event, dict[str, Any]]]:
        """Yields each event with the module's outputs for it, after the connectors."""
        runner, groups = self._runner, [events]
        if internals.learning_filters(internals.env_to_module(runner).connectors):
            groups = [[e for e in events if _trains(e) == trains] for trains in (True, False)]
        if any(map(_has_discrete_part, events)) and runner.module.is_stateful():
            # RLlib drops the time axis of a nested Discrete action, and so gets the logps of a
            # batch wrong. With one row for each pass, they are right.
            groups = [[event] for event in events]
        for group in filter(None, groups):
            episodes = self._show(group)
            inputs = self._to_module(group, episodes)
            if self._exploration.is_on:
                outputs = runner.module.forward_exploration(inputs, t=self._exploration.timestep)
            else:
                outputs = runner.module.forward_inference(inputs)
                for each in self._by_module(outputs):
                    _give_greedy_logp(each)
            outputs = self._connect(internals.module_to_env(runner), outputs, episodes)
            yield from zip(group, self._rows(outputs, group), strict=True)

    def _to_module(self, events: list[Event], episodes: list[Any]) -> Any:
        pipeline = internals.env_to_module(self._runner)
        frozen: AbstractContextManager[None] = nullcontext()
        if not _trains(events[0]):
            frozen = internals.frozen_filters(pipeline.connectors)
        with frozen:
            return self._connect(pipeline, {}, episodes)

    def _connect(self, pipeline: Any, data: Any, episodes: list[Any]) -> Any:
        # Given a logger, a pipeline times each connector, which takes longer than running it.
        may_log = any(internals.connector_factories(self._config))
        return pipeline(
            rl_module=self._runner.module,
            batch=data,
            episodes=episodes,
            explore=self._exploration.is_on,
            shared_data=self._shared_data,
            metrics=self._runner.metrics if may_log else None,
        )

    def _logp(self, chunk: SingleAgentEpisode, dist_inputs: Any, action: Any) -> float:
        """Returns the present policy's log-probability of an action that it did not choose."""
        if dist_inputs is None:
            return math.nan
        logits, actions = convert_to_torch_tensor((batch([dist_inputs]), batch([action])))
        distribution = self._module_of(chunk).get_exploration_action_dist_cls()
        with torch.no_grad():
            return float(distribution.from_logits(logits).logp(actions))

    def _to_episode(self, part: EpisodePart) -> Any:
        live = self._live[part.episode]
        chunks = {
            each.trajectory.agent: self._take(live, each.trajectory.agent, each.stop - each.start)
            for each in part.fragments
        }
        episode = self._assemble(live, chunks, part.length, part.episode if part.is_last else None)
        if part.is_last:
            self.forget(part.episode)
        elif self._keeps_earlier_chunks:
            live.earlier_chunks.append(episode)
        return episode.to_numpy() if chunks and self._config.episodes_to_numpy else episode

    def _take(self, live: LiveEpisode, agent: Agent, length: int) -> SingleAgentEpisode:
        """Takes the first steps out of an agent's live chunk."""
        track = live.tracks[agent]
        whole = track.chunk
        if track.has_finished and length == len(whole):
            self._set_chunk(live, agent, None)
            return whole
        head = whole.slice(slice(length))
        rest = whole.slice(
            slice(length, None), len_lookback_buffer=self._config.episode_lookback_horizon
        )
        for part in head, rest:
            internals.copy_identity(whole, part)
        self._set_chunk(live, agent, rest)
        return head

    def _formats(self, event: Event) -> Formats:
        return self._sampling.formats[event.trajectory.layouts]

    def _call_back(self, name: str, live: LiveEpisode, **more: Any) -> None:
        env, module = self._sampling.env, self._runner.module
        call_back(
            self._runner, name, episode=live.shown, env=env, rl_module=module, env_index=0, **more
        )

    # With one agent, its chunk is the episode.

    def _open(self) -> LiveEpisode:
        return LiveEpisode()

    def _new_chunk(self, live: LiveEpisode, agent: Agent, formats: Formats) -> SingleAgentEpisode:
        # RLlib picks the id: it needs a string without "_" that never comes again.
        return SingleAgentEpisode(
            observation_space=formats.observation.space, action_space=formats.action.policy_space
        )

    def _set_chunk(self, live: LiveEpisode, agent: Agent, chunk: SingleAgentEpisode | None) -> None:
        """A chunk of ``None`` forgets the agent."""
        if chunk is None:
            del live.tracks[agent]
        else:
            live.tracks[agent].chunk = chunk
            self._show_chunk(live, agent, chunk)

    def _show_chunk(self, live: LiveEpisode, agent: Agent, chunk: SingleAgentEpisode) -> None:
        live.shown = chunk

    def _show(self, events: Sequence[Event]) -> list[Any]:
        """Returns the episodes for the connectors."""
        return [self._live[event.trajectory.episode].shown for event in events]

    def _by_module(self, outputs: dict[str, Any]) -> list[dict[str, Any]]:
        return [outputs]

    def _rows(self, outputs: dict[str, Any], events: Sequence[Event]) -> list[dict[str, Any]]:
        for column in {Columns.ACTIONS, Columns.ACTIONS_FOR_ENV} & outputs.keys():
            outputs[column] = unbatch(outputs[column])
        return [{name: rows[i] for name, rows in outputs.items()} for i in range(len(events))]

    def _module_of(self, chunk: SingleAgentEpisode) -> Any:
        return self._runner.module

    def _note_env_step(self, live: LiveEpisode) -> None:
        """Does nothing: ``SingleAgentEpisode`` advances its own step counter."""

    def _assemble(
        self, live: LiveEpisode, chunks: dict[Agent, Any], length: int, ended: EpisodeState | None
    ) -> Any:
        return chunks.get(ONLY_AGENT)


def _has_discrete_part(event: Event) -> bool:
    actions = event.trajectory.layouts.action
    return actions.is_nested and any(isinstance(leaf.space, Discrete) for leaf in actions.leaves)


def _trains(event: Event) -> bool:
    return event.trajectory.episode.training_enabled


def _give_greedy_logp(outputs: dict[str, Any]) -> None:
    """RLlib would give zeros of the action's own shape, and fail to add those of a nested one."""
    if Columns.ACTIONS not in outputs and Columns.ACTION_DIST_INPUTS in outputs:
        shape = outputs[Columns.ACTION_DIST_INPUTS].shape[:-1]
        outputs.setdefault(Columns.ACTION_LOGP, torch.zeros(shape))


def _remove_last_step(episode: SingleAgentEpisode) -> None:
    columns = episode.observations, episode.infos, episode.actions, episode.rewards
    for column in *columns, *episode.extra_model_outputs.values():
        column.pop()
    episode.t -= 1
    episode.is_terminated = episode.is_truncated = False
