"""Joins episodes' steps into a worker's batch, and tells the worker of the episodes."""

import random
from collections.abc import Callable, Iterable
from typing import Any

from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.policy.sample_batch import (
    DEFAULT_POLICY_ID,
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
)

from external_env._core.records import EpisodePart
from external_env.rllib.runners.old_stack.acting import ActingPolicies
from external_env.rllib.runners.old_stack.episode import PolicyEpisode
from external_env.rllib.runners.sampling import POLICY_LAG, TRAINING_DISABLED, Sampling


class OneAgentBatch(MultiAgentBatch):
    """A batch by policy that also gives its one policy's columns, as in ``batch["actions"]``."""

    def __getitem__(self, key: str) -> Any:
        if key in self.policy_batches or DEFAULT_POLICY_ID not in self.policy_batches:
            return self.policy_batches[key]
        return self.policy_batches[DEFAULT_POLICY_ID][key]

    def __contains__(self, key: str) -> bool:
        return key in self.policy_batches or key in self.policy_batches.get(DEFAULT_POLICY_ID, ())


class WorkerLink:
    """What a worker's policy needs of the worker, with connectors or without."""

    def __init__(
        self,
        worker: Any,
        sampling: Sampling,
        acting: ActingPolicies,
        report: Callable[[RolloutMetrics], None],
    ) -> None:
        self.worker, self.sampling, self.acting, self._on_metrics = worker, sampling, acting, report
        # RLlib draws ids from the global generator, which the user's loop may reseed.
        self._ids = random.Random(random.getrandbits(64))

    def new_id(self) -> int:
        return self._ids.getrandbits(62)

    def networks(self) -> list[Any]:
        return [getattr(each, "model", None) for each in self.worker.policy_map.cache.values()]

    def batch(
        self,
        parts: list[EpisodePart],
        episodes: list[PolicyEpisode],
        steps: Iterable[list[SampleBatch]],
    ) -> MultiAgentBatch:
        """``steps`` has, for each part, its fragments' batches before post-processing."""
        by_policy: dict[str, list[SampleBatch]] = {}
        counted = set(self.sampling.ended(parts))
        for part, episode, raw in zip(parts, episodes, steps, strict=True):
            for policy_id, processed in episode.postprocess(part.fragments, raw):
                by_policy.setdefault(policy_id, []).append(processed)
            if part in counted:
                self._report(episode)
        joined = {policy_id: concat_samples(each) for policy_id, each in by_policy.items()}
        for policy_id, own in joined.items():
            own.num_grad_updates = self.worker.policy_map[policy_id].num_grad_updates
        kind = MultiAgentBatch if self.sampling.spaces.is_multi_agent else OneAgentBatch
        return kind(joined, sum(part.length for part in parts))

    def call_back(self, name: str, episode: PolicyEpisode) -> None:
        worker = self.worker
        for policy in map(self.acting.__getitem__, list(worker.policy_map.cache)):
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

    def _report(self, episode: PolicyEpisode) -> None:
        """This stack counts every report as an episode, so untrained ones ride on a trained one."""
        if self.sampling.state.max_policy_lag:
            episode.custom_metrics[POLICY_LAG] = self.sampling.policy_lag
        metrics = episode.metrics()
        if results := self.sampling.take_untrained()[1]:
            histories = {
                f"{TRAINING_DISABLED}_episode_return": [total for _, total in results],
                f"{TRAINING_DISABLED}_episode_len": [length for length, _ in results],
            }
            metrics = metrics._replace(hist_data=metrics.hist_data | histories)
        self._on_metrics(metrics)
