"""Serves an env from an old-stack Policy and its connectors, and makes sample batches."""

import math
import random
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import (
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
)
from ray.rllib.utils.exploration import StochasticSampling
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from external_env.core.records import (
    Choice,
    Chooser,
    Chunk,
    End,
    Episode,
    Event,
    Exit,
    Summary,
    Turn,
)
from external_env.core.runner import ExportedPolicy
from external_env.env import broker_of
from external_env.rllib._bridge import POLICY_LAG, TRAINING_DISABLED, Bridge
from external_env.rllib._export import refusal
from external_env.rllib._policy_episode import PolicyEpisode, Track


class PolicyBridge(Bridge):
    """The working half of ``ExternalRolloutWorker``, whose policy and callbacks it uses."""

    def __init__(self, env: object, worker: Any) -> None:
        super().__init__(env, worker.config, worker.worker_index)
        self._worker = worker
        self._live: dict[Episode, PolicyEpisode] = {}
        self._metrics: list[RolloutMetrics] = []
        self._untrained: deque[Summary] = deque(
            maxlen=self._config.metrics_num_episodes_for_smoothing
        )
        self._relaxed_connectors: weakref.WeakSet[Any] = weakref.WeakSet()
        # RLlib draws ids from the global generator, which the user's loop may reseed.
        self._ids = random.Random(random.getrandbits(64))

    def sample(self) -> MultiAgentBatch:
        # Evaluation waits for late samples on this stack, and takes every sample for an episode.
        timeout_s = None if self._config.in_evaluation else self._config.sample_timeout_s
        chunks = self._next_chunks(self.default_quota(), timeout_s)
        by_policy: dict[str, list[SampleBatch]] = {}
        for chunk in chunks:
            for policy_id, steps in self._hand_over(chunk):
                by_policy.setdefault(policy_id, []).append(steps)
        joined = {policy_id: concat_samples(parts) for policy_id, parts in by_policy.items()}
        for policy_id, steps in joined.items():
            steps.num_grad_updates = self._worker.policy_map[policy_id].num_grad_updates
        return MultiAgentBatch(joined, sum(chunk.length for chunk in chunks))

    @property
    def weights_version(self) -> int:
        policies = list(self._worker.policy_map.cache.values())
        return int(max(policy.num_grad_updates for policy in policies))

    def export_policy(self) -> ExportedPolicy:
        raise refusal("it is on RLlib's old API stack")

    def proposed_logp(self, turn: Turn) -> float:
        *_, extras = self._live[turn.episode].tracks[turn.agent].proposed.output
        return float(extras.get(SampleBatch.ACTION_LOGP, math.nan))

    def take_metrics(self) -> list[RolloutMetrics]:
        metrics, self._metrics = self._metrics, []
        return metrics

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        by_policy: dict[str, list[Turn]] = {}
        for turn in turns:
            by_policy.setdefault(self._observe(turn).policy_id, []).append(turn)
        choices: dict[Turn, Choice] = {}
        for policy_id, own in by_policy.items():
            choices.update(zip(own, self._choose(policy_id, own), strict=True))
        return [choices[turn] for turn in turns]

    def conclude(self, exit_: Exit) -> None:
        if exit_.completed is not None:
            self._observe(exit_)

    def confirm(self, events: Sequence[Event]) -> None:
        episodes = [self._live[event.episode] for event in events]
        for event, episode in zip(events, episodes, strict=True):
            if isinstance(event, Exit):
                self._reset_connectors(episode.tracks[event.agent])
            episode.confirm(event, keep=self.keeps(event.episode))
            if isinstance(event, End) and not (self.keeps(event.episode) and event.summary.length):
                del self._live[event.episode]
        for event, episode in zip(events, episodes, strict=True):
            if not isinstance(event, End):
                if event.completed is not None and event.completed.counts:
                    self._call_back("on_episode_step", episode)
            elif event.summary.length:
                if not self.keeps(event.episode):
                    self._untrained.append(event.summary)
                self._call_back("on_episode_end", episode)

    def retract(self, event: Turn | Exit) -> None:
        # Later turns need nothing: a row is stored only once it is confirmed.
        episode = self._live.get(event.episode)
        if episode is None or isinstance(event, Exit) or event.completed is not None:
            return
        if track := episode.tracks.pop(event.agent, None):
            self._reset_connectors(track)
        if not (episode.tracks or episode.has_started):
            del self._live[event.episode]

    def _choose(self, policy_id: str, turns: list[Turn]) -> Iterator[Choice]:
        policy = self._worker.policy_map[policy_id]
        episodes = [self._live[turn.episode] for turn in turns]
        tracks = [episode.tracks[turn.agent] for turn, episode in zip(turns, episodes, strict=True)]
        inputs = concat_samples([track.observed.sample_batch for track in tracks])
        if "state_in_0" in inputs:
            inputs[SampleBatch.SEQ_LENS] = np.ones(len(turns), np.int32)
        actions, states, fetches = policy.compute_actions_from_input_dict(
            inputs, timestep=policy.global_timestep, episodes=episodes
        )
        actions = convert_to_numpy(actions)
        actions = unbatch(batch(actions) if isinstance(actions, list) else actions)
        for i, (turn, track) in enumerate(zip(turns, tracks, strict=True)):
            action, own = actions[i], tree.map_structure(lambda x, i=i: x[i], (states, fetches))
            address = track.key, track.name, track.observed.raw_dict
            output = ActionConnectorDataType(*address, (action, *own))
            for_env, state, extras = policy.action_connectors(output).output
            choice = turn.logged
            if choice is None:
                choice = Choice(
                    self.scale(turn.agent).to_env(for_env),
                    Chooser.POLICY,
                    self.scale(turn.agent).to_env_logp(self._true_logp(policy, extras)),
                    int(policy.num_grad_updates),
                    self.scale(turn.agent).unclipped(action),
                )
            else:
                action = self._in_place_of(action, turn.agent, choice)
                extras = self._rescored(turn, policy, extras, action)
            track.proposed = ActionConnectorDataType(*address, (action, state, extras))
            yield choice

    def _observe(self, event: Turn | Exit) -> Track:
        """Passes an observation, with the step that led to it, through the agent connectors."""
        if (step := event.completed) is None:
            assert isinstance(event, Turn)
            track = self._join(event)
            observation, t, reward, info = event.observation, -1, 0.0, {}
        else:
            track = self._live[event.episode].tracks[event.agent]
            observation, t, reward, info = step.next_observation, step.index, step.reward, step.info
        connectors = self._agent_connectors(track)
        if step is not None:
            # Told only now, so that the connectors hear of no action that was not executed.
            connectors.on_policy_output(track.executed)
        row = {
            SampleBatch.ENV_ID: 0,
            SampleBatch.AGENT_INDEX: track.index,
            SampleBatch.T: t,
            SampleBatch.NEXT_OBS: observation,
            SampleBatch.REWARDS: reward,
            SampleBatch.INFOS: info,
            SampleBatch.TERMINATEDS: step is not None and step.terminated,
            SampleBatch.TRUNCATEDS: step is not None and step.truncated,
        }
        (processed,) = connectors([AgentConnectorDataType(track.key, track.name, row)])
        track.observed = processed.data
        return track

    def _join(self, turn: Turn) -> Track:
        episode = self._live.get(turn.episode)
        is_new = episode is None
        if episode is None:
            episode = self._live[turn.episode] = PolicyEpisode(self._worker, self._new_id())
            self._call_back("on_episode_created", episode)
        track = episode.join(turn.agent, episode.episode_id if is_new else self._new_id())
        self._reset_connectors(track)  # A restored checkpoint brings old episodes' states.
        if is_new:
            self._call_back("on_episode_start", episode)
        return track

    def _new_id(self) -> int:
        return self._ids.getrandbits(62)

    def _reset_connectors(self, track: Track) -> None:
        self._agent_connectors(track).reset(track.key)

    def _agent_connectors(self, track: Track) -> Any:
        connectors = self._worker.policy_map[track.policy_id].agent_connectors
        if connectors not in self._relaxed_connectors:  # Restoring a policy replaces them.
            for connector in connectors[ObsPreprocessorConnector]:
                _skip_bounds_check(connector._preprocessor)
            self._relaxed_connectors.add(connectors)
        return connectors

    def _true_logp(self, policy: Any, extras: dict[str, Any]) -> float | None:
        """Epsilon-greedy and the noise explorations report a probability of 1 for everything."""
        exploration = getattr(policy, "exploration", None)
        is_true = (
            exploration is None
            or not self._config.explore
            or (isinstance(exploration, StochasticSampling) and not exploration.random_timesteps)
        )
        logp = extras.get(SampleBatch.ACTION_LOGP)
        return float(logp) if is_true and logp is not None else None

    def _rescored(
        self, turn: Turn, policy: Any, extras: dict[str, Any], action: Any
    ) -> dict[str, Any]:
        """Replaces the probability of the discarded sample with that of the logged action."""
        if not extras.keys() & {SampleBatch.ACTION_LOGP, SampleBatch.ACTION_PROB}:
            return extras
        assert turn.logged is not None
        scale, logp = self.scale(turn.agent), -math.inf
        if scale.policy_could_choose(turn.logged.action):
            inputs = self._live[turn.episode].tracks[turn.agent].observed.sample_batch
            logp = _logp(policy, inputs, action)
        stored = np.float32(logp)
        scores = {SampleBatch.ACTION_LOGP: stored, SampleBatch.ACTION_PROB: np.exp(stored)}
        return {name: scores.get(name, value) for name, value in extras.items()}

    def _hand_over(self, chunk: Chunk) -> list[tuple[str, SampleBatch]]:
        episode = self._live[chunk.episode]
        batches = episode.build(chunk.by_agent())
        if chunk.summary is not None:
            del self._live[chunk.episode]
            if broker_of(self.env).max_policy_lag:
                episode.custom_metrics[POLICY_LAG] = self.policy_lag
            self._metrics.append(self._with_untrained(episode.metrics()))
        return batches

    def _with_untrained(self, metrics: RolloutMetrics) -> RolloutMetrics:
        """This stack counts every report as an episode, so untrained ones ride on a trained one."""
        if not self._untrained:
            return metrics
        histories = {
            f"{TRAINING_DISABLED}_episode_return": [s.total_reward for s in self._untrained],
            f"{TRAINING_DISABLED}_episode_len": [s.length for s in self._untrained],
        }
        self._untrained.clear()
        return metrics._replace(hist_data=metrics.hist_data | histories)

    def _call_back(self, name: str, episode: PolicyEpisode) -> None:
        worker = self._worker
        for policy in worker.policy_map.cache.values():
            if hook := getattr(getattr(policy, "exploration", None), name, None):
                hook(
                    policy=policy,
                    environment=worker.async_env,
                    episode=episode,
                    tf_sess=policy.get_session(),
                )
        getattr(worker.callbacks, name)(
            worker=worker,
            base_env=worker.async_env,
            policies=worker.policy_map,
            episode=episode,
            env_index=0,
        )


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
