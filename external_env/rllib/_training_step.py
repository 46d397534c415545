"""The two halves of a training step on the new API stack, for the algorithms that we define."""

from typing import Any

from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from external_env.rllib import _compat


def sample_episodes(algo: Any) -> list[Any]:
    episodes, results = synchronous_parallel_sample(
        worker_set=algo.env_runner_group,
        max_env_steps=algo.config.total_train_batch_size,
        sample_timeout_s=algo.config.sample_timeout_s,
        _uses_new_env_runners=True,
        _return_metrics=True,
    )
    if episodes:
        _compat.merge_metrics(algo.metrics, results, ENV_RUNNER_RESULTS)
    return list(episodes)


def update_on_episodes(algo: Any, episodes: list[Any], **options: Any) -> None:
    """Updates the learners, and gives the runners the new weights."""
    if not episodes:
        return
    lifetime = algo.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME))
    results = algo.learner_group.update(
        episodes=episodes, timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: lifetime}, **options
    )
    _compat.merge_metrics(algo.metrics, results, LEARNER_RESULTS)
    algo.env_runner_group.sync_weights(
        from_worker_or_learner_group=algo.learner_group, inference_only=True
    )
