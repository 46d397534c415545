"""One episode on RLlib's old API stack: what callbacks see of it, and its training data."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.rllib.env.base_env import _DUMMY_AGENT_ID
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch

from external_env.core.records import End, Ending, Step, Turn
from external_env.rllib._bridge import choice_columns

AGENT = _DUMMY_AGENT_ID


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
        self.agent_index(AGENT)
        # Connectors keep their state under an env id, and here each episode needs its own.
        self.key = episode_id
        # The connectors' latest row and the policy's latest output, until they are confirmed.
        self.observed: dict[str, Any] = {}
        self.proposed: Any = None
        self.executed: Any = None
        self._rows: deque[dict[str, Any]] = deque()
        self._collector: AgentCollector | None = None

    def confirm(self, event: Turn | End, *, keep: bool) -> None:
        self.executed = self.proposed
        if isinstance(event, End):
            self._last_terminateds[AGENT] = event.summary.ending is Ending.TERMINATED
            self._last_truncateds[AGENT] = event.summary.ending is Ending.TRUNCATED
            if event.completed is None:
                return
        self.step()
        if keep:
            self._rows.append(self.observed)
        if event.completed is not None:
            self.total_agent_steps += 1
            self.total_reward += event.completed.reward
            self.agent_rewards[AGENT, DEFAULT_POLICY_ID] = self.total_reward
            self.set_last_info(AGENT, event.completed.info)

    def build(self, steps: Sequence[Step]) -> SampleBatch:
        """The post-processed batch of the oldest steps that are not built yet."""
        policy = self.policy_map[DEFAULT_POLICY_ID]
        if self._collector is None:
            self._collector = self._start_collector(policy, self._rows.popleft())
        for step in steps:
            # An abandoned episode is truncated after its last row was made.
            row = self._rows.popleft() | {SampleBatch.TRUNCATEDS: step.truncated}
            self._collector.add_action_reward_next_obs(row)
        raw = self._collector.build_for_training(policy.view_requirements)
        # RLlib puts an info in the row after its step's, and so loses the last one.
        raw[SampleBatch.INFOS] = np.array([step.info for step in steps])
        choices = [choice_columns(step.choice) for step in steps]
        for name in choices[0]:
            raw[name] = np.array([columns[name] for columns in choices])
        return self._postprocess(policy, raw)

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

    def _start_collector(self, policy: Any, first_row: dict[str, Any]) -> AgentCollector:
        collector = AgentCollector(
            policy.view_requirements,
            max_seq_len=policy.config["model"]["max_seq_len"],
            disable_action_flattening=policy.config.get("_disable_action_flattening", False),
            is_policy_recurrent=policy.is_recurrent(),
            intial_states=policy.get_initial_state(),  # RLlib's spelling.
        )
        collector.add_init_obs(self.episode_id, 0, 0, first_row[SampleBatch.NEXT_OBS])
        return collector

    def _postprocess(self, policy: Any, raw: SampleBatch) -> SampleBatch:
        if getattr(policy, "exploration", None) is not None:
            policy.exploration.postprocess_trajectory(policy, raw, policy.get_session())
        raw.set_get_interceptor(None)
        processed = policy.postprocess_trajectory(raw, {}, self)
        self.callbacks.on_postprocess_trajectory(
            worker=self.worker,
            episode=self,
            agent_id=AGENT,
            policy_id=DEFAULT_POLICY_ID,
            policies=self.policy_map,
            postprocessed_batch=processed,
            original_batches={AGENT: (DEFAULT_POLICY_ID, policy, raw)},
        )
        for name, requirement in policy.view_requirements.items():
            if not requirement.used_for_training and name in processed:
                del processed[name]
        return processed
