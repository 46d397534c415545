"""The parts of a training step, for the algorithms that we define or mend."""

from typing import Any

import numpy as np
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_AGENT_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    TD_ERROR_KEY,
)
from ray.rllib.utils.numpy import convert_to_numpy

from external_env.rllib import _compat, internals


def count_steps(config: Any, parts: list[Any]) -> int:
    """Counts episodes' or batches' steps in the config's unit."""
    by_agent = config.count_steps_by == "agent_steps"
    return sum(each.agent_steps() if by_agent else each.env_steps() for each in parts)


def sample_episodes(algo: Any, least_steps: int | None = None) -> list[Any]:
    """Samples on the new API stack: once from each runner, or until there are so many steps."""
    episodes, results = synchronous_parallel_sample(
        worker_set=algo.env_runner_group,
        max_env_steps=least_steps,
        sample_timeout_s=algo.config.sample_timeout_s,
        _uses_new_env_runners=True,
        _return_metrics=True,
    )
    if episodes:
        _compat.merge_metrics(algo.metrics, results, ENV_RUNNER_RESULTS)
    return list(episodes)


def sample_batches(algo: Any, least_steps: int = 1) -> list[Any]:
    """Samples on the old API stack. RLlib's helper drops what comes after it has enough."""
    group, counters = algo.env_runner_group, internals.counters(algo)
    batches: list[Any] = []
    while count_steps(algo.config, batches) < least_steps:
        sampled = group.foreach_env_runner(
            lambda worker: worker.sample(),
            local_env_runner=group.num_remote_workers() == 0,
            timeout_seconds=algo.config.sample_timeout_s,
        )
        if not sampled:  # Every worker is down, and the next step restores them.
            break
        batches += filter(lambda batch: batch.agent_steps(), sampled)
    counters[NUM_ENV_STEPS_SAMPLED] += sum(batch.env_steps() for batch in batches)
    counters[NUM_AGENT_STEPS_SAMPLED] += sum(batch.agent_steps() for batch in batches)
    return batches


def update(algo: Any, **data_and_options: Any) -> dict[str, np.ndarray]:
    """Updates the new API stack's learners. Returns each module's TD errors, for priorities."""
    lifetime = algo.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME))
    results = algo.learner_group.update(
        timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: lifetime}, **data_and_options
    )
    return merge_learner_results(algo, results)


def merge_learner_results(algo: Any, results: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Takes the TD errors out, since there is one for each step. Priorities get them back."""
    errors: dict[str, list[np.ndarray]] = {}
    has_priorities = algo.config.get("replay_buffer_config", {}).get("alpha")
    for by_module in results:
        for name, metrics in by_module.items():
            if (own := metrics.pop(TD_ERROR_KEY, None)) is not None and has_priorities:
                errors.setdefault(name, []).append(np.ravel(convert_to_numpy(own.peek())))
    _compat.merge_metrics(algo.metrics, results, LEARNER_RESULTS)
    return {name: np.concatenate(parts) for name, parts in errors.items()}


def sync_weights(algo: Any, policies: list[str] | None = None) -> None:
    algo.env_runner_group.sync_weights(
        policies=policies, from_worker_or_learner_group=algo.learner_group, inference_only=True
    )
