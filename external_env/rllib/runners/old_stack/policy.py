"""Serves an env from an old-stack Policy and its connectors, and makes sample batches."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.policy.sample_batch import (
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
)
from ray.rllib.utils.exploration import StochasticSampling
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from external_env._core.records import (
    Ending,
    EpisodePart,
    EpisodeState,
    Event,
    Observations,
    PolicyOutput,
)
from external_env._inference.action_scale import ActionScale
from external_env._inference.distributions import require_numbers
from external_env._inference.preprocessing import require_known_categories
from external_env.rllib import internals
from external_env.rllib.runners.actions import (
    by_entry,
    choice_columns,
    chosen,
    in_place_of,
    one_as_drawn,
)
from external_env.rllib.runners.old_stack.batches import WorkerLink
from external_env.rllib.runners.old_stack.episode import PolicyEpisode, Track
from external_env.rllib.runners.policy import RunnerPolicy


class OldStackPolicy(RunnerPolicy):
    """The working half of ``ExternalRolloutWorker``, whose policies and callbacks it uses."""

    is_stateful = True

    def __init__(self, link: WorkerLink) -> None:
        self._link = link
        self._worker, self._sampling, self._acting = link.worker, link.sampling, link.acting
        self._live: dict[EpisodeState, PolicyEpisode] = {}
        self._explore: bool | None = None
        self._relaxed_connectors: weakref.WeakSet[Any] = weakref.WeakSet()

    def prepare(self) -> None:
        self._acting.update()

    def set_exploring(self, explore: bool) -> None:
        self._explore = explore

    def networks(self) -> list[Any]:
        return self._link.networks()

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        events = [event for each in observations for event in each.events]
        return by_entry(observations, self._choose(events))

    def observe(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.ending is not None and event.observation is not None:
                self._add_observation(event)
        self._choose([event for event in events if event.logged])

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        episodes = [self._live[event.trajectory.episode] for event in events]
        for event, episode in zip(events, episodes, strict=True):
            if event.ending is not None:
                self._reset_connectors(self._track(event))
            episode.commit(event, keep=self._sampling.keeps(event.trajectory.episode))
        last = self._live[ended] if ended else None
        if ended and not (self._sampling.keeps(ended) and ended.length):
            self.forget(ended)
        for event, episode in zip(events, episodes, strict=True):
            if event.completes_env_step:
                self._link.call_back("on_episode_step", episode)
        if ended and last and ended.length:
            last.sum_up(ended)
            self._link.call_back("on_episode_end", last)

    def rollback(self, events: Sequence[Event]) -> None:
        # Only a first observation leaves a trace: a row is stored once it is committed.
        for event in events:
            episode = self._live.get(event.trajectory.episode)
            if episode is None or event.t:
                continue
            if track := episode.tracks.pop(event.trajectory.agent, None):
                self._reset_connectors(track)
            if not (episode.tracks or episode.has_started):
                self.forget(event.trajectory.episode)

    def forget(self, episode: EpisodeState) -> None:
        if (live := self._live.pop(episode, None)) is not None:
            for track in live.tracks.values():
                self._reset_connectors(track)

    def to_samples(self, parts: list[EpisodePart]) -> MultiAgentBatch:
        episodes = [self._live[part.episode] for part in parts]
        steps = (own.collect(part.fragments) for part, own in zip(parts, episodes, strict=True))
        joined = self._link.batch(parts, episodes, steps)
        for part in parts:
            if part.is_last:
                self.forget(part.episode)
        return joined

    def proposed_logp(self, event: Event) -> float:
        """Returns the log-probability on the policy's scale that the event's action has got."""
        *_, extras = self._track(event).proposed.output
        return float(extras.get(SampleBatch.ACTION_LOGP, math.nan))

    def _track(self, event: Event) -> Track:
        return self._live[event.trajectory.episode].tracks[event.trajectory.agent]

    def _choose(self, events: list[Event]) -> list[PolicyOutput]:
        by_policy: dict[str, list[Event]] = {}
        for event in events:
            by_policy.setdefault(self._add_observation(event).policy_id, []).append(event)
        outputs: dict[Event, PolicyOutput] = {}
        for policy_id, own in by_policy.items():
            outputs.update(zip(own, self._forward(policy_id, own), strict=True))
        return [outputs[event] for event in events]

    def _forward(self, policy_id: str, events: list[Event]) -> Iterator[PolicyOutput]:
        policy, tracks = self._acting[policy_id], list(map(self._track, events))
        inputs = concat_samples([track.observed.sample_batch for track in tracks])
        if "state_in_0" in inputs:
            inputs[SampleBatch.SEQ_LENS] = np.ones(len(events), np.int32)
        actions, states, fetches = policy.compute_actions_from_input_dict(
            inputs,
            explore=self._explore,
            timestep=policy.global_timestep,
            episodes=[self._live[event.trajectory.episode] for event in events],
        )
        if isinstance(policy.global_timestep, int):  # Exploration schedules run on this count.
            untrained = sum(not event.trajectory.episode.training_enabled for event in events)
            policy.global_timestep = max(0, policy.global_timestep - untrained)
        if (dist_inputs := fetches.get(SampleBatch.ACTION_DIST_INPUTS)) is not None:
            require_numbers(np.asarray(dist_inputs))
        actions = convert_to_numpy(actions)
        actions = unbatch(batch(actions) if isinstance(actions, list) else actions)
        connectors = self._worker.policy_map[policy_id].action_connectors
        for i, (event, track) in enumerate(zip(events, tracks, strict=True)):
            action, own = actions[i], tree.map_structure(lambda x, i=i: x[i], (states, fetches))
            address = track.key, track.name, track.observed.raw_dict
            for_env, state, extras = connectors(
                ActionConnectorDataType(*address, (action, *own))
            ).output
            output, scale = event.logged, self._sampling.formats[event.trajectory.layouts].action
            is_greedy = not (
                self._sampling.config.explore if self._explore is None else self._explore
            )
            if output is None:
                logp, version = self._true_logp(policy, extras), int(policy.num_grad_updates)
                output = chosen(scale, action, for_env, logp, version, is_greedy=is_greedy)
            else:
                action = in_place_of(action, scale, output)
                extras = _rescored(policy, track, extras, scale, output, action, is_greedy)
            track.proposed = ActionConnectorDataType(*address, (action, state, extras))
            track.proposed_columns = choice_columns(output)
            yield output

    def _add_observation(self, event: Event) -> Track:
        """Passes an observation, with the step that led to it, through the agent connectors."""
        assert event.observation is not None
        shown_as = self._sampling.formats[event.trajectory.layouts].observation
        if self._worker.preprocessing_enabled:
            require_known_categories(shown_as.layout, event.observation)
        track = self._track(event) if event.t else self._join(event)
        connectors = self._agent_connectors(track)
        if event.t:  # Only now, so that the connectors hear of no action that was not executed.
            connectors.on_policy_output(track.executed)
        row = {
            SampleBatch.ENV_ID: 0,
            SampleBatch.AGENT_INDEX: track.index,
            SampleBatch.T: event.t - 1,
            SampleBatch.NEXT_OBS: shown_as.value(event.observation),
            SampleBatch.REWARDS: event.reward,
            SampleBatch.INFOS: event.info,
            SampleBatch.TERMINATEDS: event.ending is Ending.TERMINATED,
            SampleBatch.TRUNCATEDS: event.ending is Ending.TRUNCATED,
        }
        frozen = [] if event.trajectory.episode.training_enabled else learning_filters(connectors)
        for each in frozen:
            each.in_eval()
        try:
            (processed,) = connectors([AgentConnectorDataType(track.key, track.name, row)])
        finally:
            for each in frozen:
                each.in_training()
        track.observed = processed.data
        return track

    def _join(self, event: Event) -> Track:
        state, agent = event.trajectory.episode, event.trajectory.agent
        episode = self._live.get(state)
        is_new = episode is None
        if episode is None:
            episode = self._live[state] = PolicyEpisode(self._worker, self._link.new_id())
            self._link.call_back("on_episode_created", episode)
        track = episode.join(agent, episode.episode_id if is_new else self._link.new_id())
        self._reset_connectors(track)  # A restored checkpoint brings old episodes' states.
        if is_new:
            self._link.call_back("on_episode_start", episode)
        return track

    def _reset_connectors(self, track: Track) -> None:
        self._agent_connectors(track).reset(track.key)

    def _agent_connectors(self, track: Track) -> Any:
        connectors = self._worker.policy_map[track.policy_id].agent_connectors
        if connectors not in self._relaxed_connectors:  # Restoring a policy replaces them.
            for connector in connectors[ObsPreprocessorConnector]:
                _skip_bounds_check(internals.preprocessor_of(connector))
            self._relaxed_connectors.add(connectors)
        return connectors

    def _true_logp(self, policy: Any, extras: dict[str, Any]) -> float:
        """Epsilon-greedy and the noise explorations report a probability of 1 for everything."""
        exploration = getattr(policy, "exploration", None)
        is_true = (
            exploration is None
            or not self._sampling.config.explore
            or (isinstance(exploration, StochasticSampling) and not exploration.random_timesteps)
        )
        return float(extras.get(SampleBatch.ACTION_LOGP, math.nan)) if is_true else math.nan


def learning_filters(connectors: Any) -> list[Any]:
    """Returns the agent connectors that update statistics of the observations."""
    return [c for c in connectors.connectors if hasattr(c, "filter") and internals.is_training(c)]


def _rescored(
    policy: Any,
    track: Track,
    extras: dict[str, Any],
    scale: ActionScale,
    logged: PolicyOutput,
    action: Any,
    is_greedy: bool,
) -> dict[str, Any]:
    """Replaces the probability of the discarded sample with that of the logged action."""
    has_probability = extras.keys() & {SampleBatch.ACTION_LOGP, SampleBatch.ACTION_PROB}
    # APPO stores the distribution alone, and a local client sends the one that it drew from.
    if not (has_probability or logged.extras):
        return extras
    exists = scale.exists(logged.actions)[0]
    logp = _logp(policy, track.observed.sample_batch, action) if exists else -math.inf
    stored, dist_inputs = one_as_drawn(
        scale, logged, logp, extras.get(SampleBatch.ACTION_DIST_INPUTS), is_greedy=is_greedy
    )
    scores = {
        SampleBatch.ACTION_LOGP: stored,
        SampleBatch.ACTION_PROB: np.exp(stored),
        SampleBatch.ACTION_DIST_INPUTS: dist_inputs,
    }
    return {name: scores.get(name, value) for name, value in extras.items()}


def _logp(policy: Any, inputs: SampleBatch, action: Any) -> float:
    try:
        logps = policy.compute_log_likelihoods(
            batch([action]),
            inputs[SampleBatch.OBS],
            state_batches=[inputs[name] for name in inputs if name.startswith("state_in")],
            prev_action_batch=inputs.get(SampleBatch.PREV_ACTIONS),
            prev_reward_batch=inputs.get(SampleBatch.PREV_REWARDS),
        )
    except NotImplementedError:
        return math.nan
    return float(convert_to_numpy(logps)[0])


def _skip_bounds_check(preprocessor: Any) -> None:
    """A preprocessor raises on one in a hundred out-of-bounds observations, which we keep."""
    preprocessor.check_shape = lambda observation: None
    for child in getattr(preprocessor, "preprocessors", ()):
        _skip_bounds_check(child)
