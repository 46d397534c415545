"""One episode on RLlib's old API stack: what callbacks see of it, and its training data."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ray.rllib.connectors.agent.clip_reward import ClipRewardAgentConnector
from ray.rllib.env.base_env import _DUMMY_AGENT_ID
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.typing import AgentConnectorDataType

from external_env.core.records import (
    ONLY_AGENT,
    Agent,
    End,
    Ending,
    Event,
    Exit,
    Step,
    Summary,
    Turn,
)
from external_env.rllib._bridge import choice_columns, unknown_policy


@dataclass(slots=True)
class Track:
    """An agent from its first turn until its last step has been sampled."""

    name: Any
    index: int
    policy_id: str
    key: int
    """Connectors keep their state under an env id, and here each track needs its own."""
    # The connectors' latest output and the policy's, until they are confirmed.
    observed: Any = None
    proposed: Any = None
    executed: Any = None
    rows: deque[dict[str, Any]] = field(default_factory=deque)
    collector: AgentCollector | None = None
    has_exited: bool = False

    @property
    def steps_left(self) -> int:
        """Until there is a collector, the first row is the first observation."""
        return len(self.rows) - (self.collector is None)


class PolicyEpisode(EpisodeV2):
    """RLlib's class can only build all the steps that it has, but a batch may end before them.

    So this one keeps up the figures that callbacks read, and queues the rows for ``build``.
    """

    def __init__(self, worker: Any, episode_id: int) -> None:
        super().__init__(
            0,
            worker.policy_map,
            worker.policy_mapping_fn,
            worker=worker,
            callbacks=worker.callbacks,
        )
        self.episode_id = episode_id
        self.tracks: dict[Agent, Track] = {}
        self.has_started = False

    def join(self, agent: Agent, key: int) -> Track:
        name = _name(agent)
        policy_id = self.policy_mapping_fn(name, self, worker=self.worker)
        if policy_id not in self.policy_map:
            raise unknown_policy(agent, policy_id, self.policy_map.keys())
        self._agent_to_policy[name] = policy_id
        track = self.tracks[agent] = Track(name, self.agent_index(name), policy_id, key)
        return track

    def confirm(self, event: Event, *, keep: bool) -> None:
        if isinstance(event, End):
            self._sum_up(event.summary)
            return
        track, step = self.tracks[event.agent], event.completed
        track.executed = track.proposed
        if keep and (step is not None or isinstance(event, Turn)):
            track.rows.append(track.observed.raw_dict)
        if not self.has_started or (step is not None and step.counts):
            self.has_started = True
            self.step()
        if step is not None:
            self.total_agent_steps += 1
            self.total_reward += step.reward
            self.agent_rewards[track.name, track.policy_id] += step.reward
            self.set_last_info(track.name, step.info)
        if isinstance(event, Exit):
            track.has_exited = True
            self._last_terminateds[track.name] = event.ending is Ending.TERMINATED
            self._last_truncateds[track.name] = event.ending is Ending.TRUNCATED
            self._forget_if_spent(event.agent)

    def build(self, steps: Mapping[Agent, Sequence[Step]]) -> list[tuple[str, SampleBatch]]:
        """For each agent, its policy's id and the post-processed batch of its oldest steps."""
        raw = {}
        for agent, own in steps.items():
            track = self.tracks[agent]
            policy = self.policy_map[track.policy_id]
            raw[track.name] = track.policy_id, policy, self._collect(track, policy, own)
            self._forget_if_spent(agent)
        return [(raw[name][0], self._postprocess(name, raw)) for name in raw]

    def metrics(self) -> RolloutMetrics:
        return RolloutMetrics(
            episode_length=self.length,
            episode_reward=self.total_reward,
            agent_rewards=dict(self.agent_rewards),
            custom_metrics=self.custom_metrics,
            perf_stats={},
            hist_data=self.hist_data,
            media=self.media,
            connector_metrics={},
        )

    def _sum_up(self, summary: Summary) -> None:
        """Late rewards are in these figures too."""
        self.total_reward = summary.total_reward
        for agent, tally in summary.agents.items():
            self.agent_rewards[_name(agent), self.policy_for(_name(agent))] = tally.total_reward

    def _forget_if_spent(self, agent: Agent) -> None:
        if self.tracks[agent].has_exited and self.tracks[agent].steps_left <= 0:
            del self.tracks[agent]

    def _collect(self, track: Track, policy: Any, steps: Sequence[Step]) -> SampleBatch:
        if track.collector is None:
            track.collector = self._start_collector(policy, track.index, track.rows.popleft())
        for step in steps:
            # An abandoned episode is truncated, and a late reward added, after the row was made.
            row = track.rows.popleft() | {SampleBatch.TRUNCATEDS: step.truncated}
            if step.is_amended:
                row[SampleBatch.REWARDS] = _clipped(policy, step.reward)
            track.collector.add_action_reward_next_obs(row)
        raw = track.collector.build_for_training(policy.view_requirements)
        # RLlib puts an info in the row after its step's, and so loses the last one.
        raw[SampleBatch.INFOS] = np.array([step.info for step in steps])
        choices = [choice_columns(step.choice) for step in steps]
        for name in choices[0]:
            raw[name] = np.array([columns[name] for columns in choices])
        return raw

    def _start_collector(
        self, policy: Any, index: int, first_row: dict[str, Any]
    ) -> AgentCollector:
        collector = AgentCollector(
            policy.view_requirements,
            max_seq_len=policy.config["model"]["max_seq_len"],
            disable_action_flattening=policy.config.get("_disable_action_flattening", False),
            is_policy_recurrent=policy.is_recurrent(),
            intial_states=policy.get_initial_state(),  # RLlib's spelling.
        )
        collector.add_init_obs(self.episode_id, index, 0, first_row[SampleBatch.NEXT_OBS])
        return collector

    def _postprocess(self, agent: Any, originals: dict[Any, Any]) -> SampleBatch:
        policy_id, policy, raw = originals[agent]
        others = {name: original for name, original in originals.items() if name != agent}
        if getattr(policy, "exploration", None) is not None:
            policy.exploration.postprocess_trajectory(policy, raw, policy.get_session())
        raw.set_get_interceptor(None)
        processed = policy.postprocess_trajectory(raw, others, self)
        self.callbacks.on_postprocess_trajectory(
            worker=self.worker,
            episode=self,
            agent_id=agent,
            policy_id=policy_id,
            policies=self.policy_map,
            postprocessed_batch=processed,
            original_batches=originals,
        )
        for name, requirement in policy.view_requirements.items():
            if not requirement.used_for_training and name in processed:
                del processed[name]
        return processed


def _name(agent: Agent) -> Any:
    return _DUMMY_AGENT_ID if agent is ONLY_AGENT else agent


def _clipped(policy: Any, reward: float) -> Any:
    item = AgentConnectorDataType(0, 0, {SampleBatch.REWARDS: reward})
    for connector in policy.agent_connectors[ClipRewardAgentConnector]:
        item = connector.transform(item)
    return item.data[SampleBatch.REWARDS]
