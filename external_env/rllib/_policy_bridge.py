"""Serves an env from an old-stack Policy and its connectors, and makes sample batches."""

import math
import random
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import (
    DEFAULT_POLICY_ID,
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
)
from ray.rllib.utils.exploration import StochasticSampling
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from external_env.core.records import Choice, Chooser, Chunk, End, Episode, Summary, Turn
from external_env.rllib._bridge import TRAINING_DISABLED, Bridge
from external_env.rllib._policy_episode import AGENT, PolicyEpisode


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
        self._relaxed_connectors: object = None
        # RLlib draws ids from the global generator, which the user's loop may reseed.
        self._ids = random.Random(random.getrandbits(64))

    @property
    def _policy(self) -> Any:
        return self._worker.policy_map[DEFAULT_POLICY_ID]

    def sample(self) -> MultiAgentBatch:
        # Evaluation waits for late samples on this stack, and takes every sample for an episode.
        timeout_s = None if self._config.in_evaluation else self._config.sample_timeout_s
        chunks = self._next_chunks(self.default_quota(), timeout_s)
        batches = [steps for steps in map(self._hand_over, chunks) if steps is not None]
        if not batches:
            return MultiAgentBatch({}, 0)
        joined = concat_samples(batches)
        joined.num_grad_updates = self._policy.num_grad_updates
        return MultiAgentBatch({DEFAULT_POLICY_ID: joined}, joined.count)

    def take_metrics(self) -> list[RolloutMetrics]:
        metrics, self._metrics = self._metrics, []
        return metrics

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        policy = self._policy
        observed = [self._observe(turn) for turn in turns]
        episodes = [self._live[turn.episode] for turn in turns]
        inputs = concat_samples([item.sample_batch for item in observed])
        if "state_in_0" in inputs:
            inputs[SampleBatch.SEQ_LENS] = np.ones(len(turns), np.int32)
        actions, states, fetches = policy.compute_actions_from_input_dict(
            inputs, timestep=policy.global_timestep, episodes=episodes
        )
        actions = convert_to_numpy(actions)
        actions = unbatch(batch(actions) if isinstance(actions, list) else actions)
        choices = []
        for i, (turn, episode, item) in enumerate(zip(turns, episodes, observed, strict=True)):
            action, own = actions[i], tree.map_structure(lambda x, i=i: x[i], (states, fetches))
            output = ActionConnectorDataType(episode.key, AGENT, item.raw_dict, (action, *own))
            for_env, state, extras = policy.action_connectors(output).output
            choice = turn.logged
            if choice is None:
                choice = Choice(
                    self.scale.to_env(for_env),
                    Chooser.POLICY,
                    self._true_logp(extras),
                    policy.num_grad_updates,
                )
            else:
                action = self._in_place_of(action, choice.action)
                extras = self._rescored(extras, item.sample_batch, action, choice)
            episode.proposed = ActionConnectorDataType(
                episode.key, AGENT, item.raw_dict, (action, state, extras)
            )
            choices.append(choice)
        return choices

    def conclude(self, end: End) -> None:
        if end.completed is not None:
            self._observe(end)

    def confirm(self, events: Sequence[Turn | End]) -> None:
        episodes = [self._live[event.episode] for event in events]
        for event, episode in zip(events, episodes, strict=True):
            episode.confirm(event, keep=self.keeps(event.episode))
            if isinstance(event, End):
                self._policy.agent_connectors.reset(episode.key)
                if not (self.keeps(event.episode) and event.summary.length):
                    del self._live[event.episode]
        for event, episode in zip(events, episodes, strict=True):
            if event.completed is not None:
                self._call_back("on_episode_step", episode)
            if isinstance(event, End) and event.summary.length:
                if not self.keeps(event.episode):
                    self._untrained.append(event.summary)
                self._call_back("on_episode_end", episode)

    def retract(self, event: Turn | End) -> None:
        # Later turns need nothing: a row is stored only once it is confirmed.
        if isinstance(event, Turn) and event.completed is None and event.episode in self._live:
            self._policy.agent_connectors.reset(self._live.pop(event.episode).key)

    def _observe(self, event: Turn | End) -> Any:
        """Passes an observation, with the step that led to it, through the agent connectors."""
        connectors = self._agent_connectors()
        row: dict[str, Any] = {SampleBatch.ENV_ID: 0, SampleBatch.AGENT_INDEX: 0}
        if (step := event.completed) is None:
            assert isinstance(event, Turn)
            episode = PolicyEpisode(self._worker, self._ids.getrandbits(62))
            self._live[event.episode] = episode
            connectors.reset(episode.key)  # A restored checkpoint brings old episodes' states.
            self._call_back("on_episode_created", episode)
            self._call_back("on_episode_start", episode)
            observation, t, reward, info = event.observation, -1, 0.0, {}
        else:
            episode = self._live[event.episode]
            # Told only now, so that the connectors hear of no action that was not executed.
            connectors.on_policy_output(episode.executed)
            observation, t, reward, info = step.next_observation, step.index, step.reward, step.info
        row |= {
            SampleBatch.T: t,
            SampleBatch.NEXT_OBS: observation,
            SampleBatch.REWARDS: reward,
            SampleBatch.INFOS: info,
            SampleBatch.TERMINATEDS: step is not None and step.terminated,
            SampleBatch.TRUNCATEDS: step is not None and step.truncated,
        }
        (processed,) = connectors([AgentConnectorDataType(episode.key, AGENT, row)])
        episode.observed = processed.data.raw_dict
        return processed.data

    def _agent_connectors(self) -> Any:
        connectors = self._policy.agent_connectors
        if connectors is not self._relaxed_connectors:  # Restoring a policy replaces them.
            for connector in connectors[ObsPreprocessorConnector]:
                _skip_bounds_check(connector._preprocessor)
            self._relaxed_connectors = connectors
        return connectors

    def _true_logp(self, extras: dict[str, Any]) -> float | None:
        """Epsilon-greedy and the noise explorations report a probability of 1 for everything."""
        exploration = getattr(self._policy, "exploration", None)
        is_true = (
            exploration is None
            or not self._config.explore
            or (isinstance(exploration, StochasticSampling) and not exploration.random_timesteps)
        )
        logp = extras.get(SampleBatch.ACTION_LOGP)
        return float(logp) if is_true and logp is not None else None

    def _rescored(
        self, extras: dict[str, Any], inputs: SampleBatch, action: Any, choice: Choice
    ) -> dict[str, Any]:
        """Replaces the probability of the discarded sample with that of the logged action."""
        if not extras.keys() & {SampleBatch.ACTION_LOGP, SampleBatch.ACTION_PROB}:
            return extras
        possible = self.scale.policy_could_choose(choice.action)
        logp = np.float32(self._logp(inputs, action) if possible else -math.inf)
        scores = {SampleBatch.ACTION_LOGP: logp, SampleBatch.ACTION_PROB: np.exp(logp)}
        return {name: scores.get(name, value) for name, value in extras.items()}

    def _logp(self, inputs: SampleBatch, action: Any) -> float:
        try:
            logps = self._policy.compute_log_likelihoods(
                batch([action]),
                inputs[SampleBatch.OBS],
                state_batches=[inputs[name] for name in inputs if name.startswith("state_in")],
                prev_action_batch=inputs.get(SampleBatch.PREV_ACTIONS),
                prev_reward_batch=inputs.get(SampleBatch.PREV_REWARDS),
            )
        except NotImplementedError:
            return math.nan
        return float(convert_to_numpy(logps)[0])

    def _hand_over(self, chunk: Chunk) -> SampleBatch | None:
        episode = self._live[chunk.episode]
        steps = episode.build(chunk.steps) if chunk.steps else None
        if chunk.summary is not None:
            del self._live[chunk.episode]
            self._metrics.append(self._with_untrained(episode.metrics()))
        return steps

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
        worker, policy = self._worker, self._policy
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


def _skip_bounds_check(preprocessor: Any) -> None:
    """A preprocessor raises on one in a hundred out-of-bounds observations, which we keep."""
    preprocessor.check_shape = lambda observation: None
    for child in getattr(preprocessor, "preprocessors", ()):
        _skip_bounds_check(child)
