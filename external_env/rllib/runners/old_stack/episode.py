"""One episode on RLlib's old API stack: what callbacks see of it, and its training data."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ray.rllib.connectors.agent.clip_reward import ClipRewardAgentConnector
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.typing import AgentConnectorDataType

from external_env._core.records import REMEMBERED_AGENTS, Ending, EpisodeState, Event, Fragment
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env.rllib import internals
from external_env.rllib.runners.actions import ACTION_LOGGED, BEHAVIOR_LOGP, unknown_policy


@dataclass(slots=True)
class Track:
    """An agent from its first observation until its last step has been sampled."""

    name: Any
    index: int
    policy_id: str
    key: int
    """Connectors keep their state under an env id, and here each track needs its own."""
    # The connectors' latest output and the policy's, until they are committed.
    observed: Any = None
    proposed: Any = None
    executed: Any = None
    proposed_columns: dict[str, Any] = field(default_factory=dict)
    rows: deque[dict[str, Any]] = field(default_factory=deque)
    columns: deque[dict[str, Any]] = field(default_factory=deque)
    """Our own columns for each action that has not been sampled."""
    amended: dict[int, float] = field(default_factory=dict)
    """The whole reward of each such step that has had a late one."""
    collector: AgentCollector | None = None
    has_finished: bool = False

    @property
    def steps_left(self) -> int:
        """Until there is a collector, the first row is the first observation."""
        return len(self.rows) - (self.collector is None)


class PolicyEpisode(EpisodeV2):
    """RLlib's class can only build all the steps that it has, but a batch may end before them.

    So this one keeps up the figures that callbacks read, and queues the rows for ``collect``.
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
        self._finished: deque[Any] = deque()

    def join(self, agent: Agent, key: int) -> Track:
        name = _name(agent)
        policy_id = self.policy_mapping_fn(name, self, worker=self.worker)
        if policy_id not in self.policy_map:
            raise unknown_policy(agent, policy_id, self.policy_map.keys())
        internals.set_policy_of_agent(self, name, policy_id)
        track = self.tracks[agent] = Track(name, self.agent_index(name), policy_id, key)
        return track

    def commit(self, event: Event, *, keep: bool) -> None:
        agent = event.trajectory.agent
        track = self.tracks[agent]
        track.executed = track.proposed
        if keep:
            track.amended.update({t: reward for t, reward, _ in event.amended})
            track.columns.append(track.proposed_columns)
            if event.observation is not None:
                track.rows.append(track.observed.raw_dict)
        if not self.has_started or event.completes_env_step:
            self.has_started = True
            self.step()
        if event.completes_step:
            self.total_agent_steps += 1
            self.total_reward += event.reward
            self.agent_rewards[track.name, track.policy_id] += event.reward
            self.set_last_info(track.name, event.info)
        if event.ending is not None:
            track.has_finished = True
            is_terminated = event.ending is Ending.TERMINATED
            internals.set_ending_of_agent(self, track.name, is_terminated=is_terminated)
            self._forget_if_spent(agent)

    def sum_up(self, episode: EpisodeState) -> None:
        """Takes the episode's final figures, in which the late rewards are counted too."""
        self.total_reward = episode.total_reward
        for agent, total in episode.returns_by_agent().items():
            self.agent_rewards[_name(agent), self.policy_for(_name(agent))] = total

    def skip_to_end(self, last: Event, *, has_steps_left: bool) -> None:
        """Takes an agent's last event, for a policy that has committed none before it."""
        agent = last.trajectory.agent
        track = self.tracks[agent]
        self.total_agent_steps += last.trajectory.length
        self.set_last_info(track.name, last.info)
        is_terminated = last.ending is Ending.TERMINATED
        internals.set_ending_of_agent(self, track.name, is_terminated=is_terminated)
        track.has_finished = not has_steps_left
        self._forget_if_spent(agent)

    def collect(self, fragments: Sequence[Fragment]) -> list[SampleBatch]:
        """Returns each fragment's batch, from the rows that have been committed."""
        return [self._collect(self.tracks[each.trajectory.agent], each) for each in fragments]

    def postprocess(
        self, fragments: Sequence[Fragment], steps: list[SampleBatch]
    ) -> list[tuple[str, SampleBatch]]:
        """Returns for each fragment its policy's id and its post-processed batch."""
        raw = {}
        for fragment, own in zip(fragments, steps, strict=True):
            track = self.tracks[fragment.trajectory.agent]
            raw[track.name] = track.policy_id, self.policy_map[track.policy_id], own
        batches = [(raw[name][0], self._postprocess(name, raw)) for name in raw]
        for fragment in fragments:
            self._forget_if_spent(fragment.trajectory.agent)
        return batches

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

    def _forget_if_spent(self, agent: Agent) -> None:
        if self.tracks[agent].has_finished and self.tracks[agent].steps_left <= 0:
            self._finished.append(self.tracks.pop(agent).name)
            if len(self._finished) > REMEMBERED_AGENTS:
                internals.forget_agent(self, self._finished.popleft())

    def _collect(self, track: Track, fragment: Fragment) -> SampleBatch:
        policy = self.policy_map[track.policy_id]
        if track.collector is None:
            track.collector = self._start_collector(policy, track.index, track.rows.popleft())
        steps = range(fragment.start, fragment.stop)
        for t in steps:
            # An abandoned episode is truncated, and a late reward added, after the row was made.
            is_cut = t == steps[-1] and fragment.ending is Ending.TRUNCATED
            row = track.rows.popleft() | {SampleBatch.TRUNCATEDS: is_cut}
            if t in track.amended:
                row[SampleBatch.REWARDS] = _clipped(policy, track.amended.pop(t))
            track.collector.add_action_reward_next_obs(row)
        raw = track.collector.build_for_training(policy.view_requirements)
        # RLlib puts an info in the row after its step's, and so loses the last one.
        raw[SampleBatch.INFOS] = np.array([fragment.infos.get(t) or {} for t in steps])
        own = [track.columns.popleft() for _ in steps]
        for name in ACTION_LOGGED, BEHAVIOR_LOGP:
            raw[name] = np.array([columns[name] for columns in own])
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
    return internals.ONLY_AGENT_NAME if agent is ONLY_AGENT else agent


def _clipped(policy: Any, reward: float) -> Any:
    item = AgentConnectorDataType(0, 0, {SampleBatch.REWARDS: reward})
    for connector in policy.agent_connectors[ClipRewardAgentConnector]:
        item = connector.transform(item)
    return item.data[SampleBatch.REWARDS]
