"""Says of every setting that RLlib's own runners read whether ours honour it or refuse it."""

from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from external_env.errors import ConfigurationError

_NOT_STEPPED = "the trainer does not step an env that runs its own loop"
_ONE_COPY = (
    "the trainer cannot copy an env that runs its own loop. Set it to 1, and either open several "
    "episodes in one env (see MultiServing) or raise num_env_runners"
)
_OWN_PROCESS = f"{_NOT_STEPPED}. To run it in other processes, use num_env_runners or PolicyServer"

REFUSED = {
    "new": {
        "num_envs_per_env_runner": _ONE_COPY,
        "gym_env_vectorize_mode": _OWN_PROCESS,
        "remote_worker_envs": _OWN_PROCESS,
        "output": "our runner writes no files itself. Build the env with record_to=FOLDER instead",
    },
    "old": {
        "num_envs_per_env_runner": _ONE_COPY,
        "remote_worker_envs": _OWN_PROCESS,
        "remote_env_batch_wait_ms": _OWN_PROCESS,
        "render_env": f"{_NOT_STEPPED}. Render it in that loop",
        "sampler_perf_stats_ema_coef": f"{_NOT_STEPPED}, and so has no such timings to smooth",
        "fake_sampler": "every step is trained on once. To repeat steps, use ReplayServing",
        "observation_fn": "change the observations in the env's own loop instead",
        "sample_collector": "our worker collects the steps itself",
    },
}
"""By API stack, the settings that must keep their defaults, each with the reason."""

_HONOURED_ON_BOTH = """
    action_space batch_mode broadcast_env_runner_states callbacks_class count_steps_by
    create_env_on_local_worker create_local_env_runner custom_resources_per_env_runner
    enable_env_runner_and_connector_v2 enable_tf1_exec_eagerly env env_config env_runner_cls
    env_runner_health_probe_timeout_s framework_str ignore_env_runner_failures in_evaluation input_
    local_tf_session_args max_num_env_runner_restarts max_requests_in_flight_per_env_runner
    merge_env_runner_states num_cpus_per_env_runner num_env_runners num_gpus_per_env_runner
    observation_space policy_mapping_fn restart_failed_env_runners restart_failed_sub_environments
    seed stats_cls_lookup sync_filters_on_rollout_workers_timeout_s tf_session_args
    update_worker_filter_stats use_worker_filter_stats validate_env_runners_after_construction
"""
HONOURED = {
    "new": f"""{_HONOURED_ON_BOTH}
        callbacks_on_environment_created callbacks_on_sample_end disable_env_checking
        episode_lookback_horizon episodes_to_numpy explore metrics_num_episodes_for_smoothing
        use_env_runner_state_server
    """.split(),
    "old": f"""{_HONOURED_ON_BOTH}
        _disable_preprocessor_api _fake_gpus checkpoint_trainable_policies_only clip_actions
        clip_rewards compress_observations extra_python_environs_for_driver
        extra_python_environs_for_worker input_config log_level model normalize_actions num_gpus
        offline_sampling output output_compress_columns output_max_file_size policy_map_capacity
        policy_states_are_swappable preprocessor_pref shuffle_buffer_size
    """.split(),
}
"""By API stack. A test fails when a release of RLlib reads a setting that is in neither list."""


def refuse_unsupported(config: Any, stack: str, episode_horizon: int | None) -> None:
    if episode_horizon is not None:
        raise ConfigurationError(
            f"episode_horizon={episode_horizon}: the trainer cannot cut the episodes of an env "
            "that runs its own loop. Count the steps in the loop, and call "
            "end_episode(..., truncated=True)."
        )
    defaults = AlgorithmConfig()
    for name, reason in REFUSED[stack].items():
        value = getattr(config, name, None)
        if value and _spelling(value) != _spelling(getattr(defaults, name, None)):
            raise ConfigurationError(f"{name}={value!r}: {reason}.")


def _spelling(value: object) -> str:
    """A vectorize mode may be a member of an enum, or its name in either case."""
    return str(getattr(value, "value", value)).lower()
