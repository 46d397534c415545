"""What RLlib makes of fixed inputs. These assert nothing: the two sides' values are compared."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.sample_batch import convert_ma_batch_to_sample_batch
from ray.rllib.utils.numpy import convert_to_numpy

from external_env.env import ExternalEnv
from external_env.gate.checks import Verdict
from external_env.gate.checks._targets import (
    built,
    config_for,
    fix_weights,
    rig,
    scripted,
    two_actions,
)
from external_env.gate.results import CheckResult, CheckStatus

# RLlib gives this value to a setting that it no longer reads.
DEPRECATED_VALUE = -1
# Each episode's length, and whether it is truncated.
_EPISODES = ((3, False), (4, True), (5, False))
_STEPS = sum(length for length, _ in _EPISODES)
# These name rows, and differ from run to run.
_IDS = {"eps_id", "unroll_id", "batch_indexes", "infos"}

_DATA_DEFAULTS = (
    *("batch_mode", "clip_actions", "clip_rewards", "count_steps_by", "episode_lookback_horizon"),
    *("episodes_to_numpy", "explore", "gamma", "normalize_actions", "observation_filter"),
    *("rollout_fragment_length", "lambda_", "n_step"),
)
_LOSS_DEFAULTS = ("gamma", "grad_clip", "grad_clip_by", "num_epochs", "minibatch_size")
_PLUMBING = re.compile("^_|timeout|queue|thread|flight|gpu|aggregat|exploration|prefetch")
_OTHER_DEFAULTS = (
    *("enable_env_runner_and_connector_v2", "enable_rl_module_and_learner", "framework_str"),
    *("create_env_on_local_worker", "num_env_runners", "num_envs_per_env_runner"),
    *("sample_timeout_s", "evaluation_sample_timeout_s", "metrics_num_episodes_for_smoothing"),
    *(
        "restart_failed_env_runners",
        "delay_between_env_runner_restarts_s",
        "train_batch_size",
        "lr",
    ),
)


def sample(target: str) -> CheckResult:
    """What the runner returns, with a scripted policy that chooses every other action."""
    env = two_actions(lambda env: _loop(env, logs_all=False))
    with rig(env, target, policy="scripted", explore=False, fragment_length=_STEPS) as sampler:
        sampled = sampler.runner.sample()
    if target == "new":
        return _describe(_join([_columns_of(episode) for episode in sampled]))
    return _describe(dict(convert_ma_batch_to_sample_batch(sampled)))


def batch(target: str, algo_name: str) -> CheckResult:
    """What reaches the loss, past connectors, post-processing and replay."""
    seen: list[dict[str, Any]] = []

    def note(columns: Mapping[str, Any]) -> None:
        seen.append({name: convert_to_numpy(columns[name]) for name in columns if name != "infos"})

    class Watch(RLlibCallback):
        def on_learn_on_batch(self, *, train_batch: Any, **kwargs: Any) -> None:
            note(train_batch)

    def watch(learner: Any) -> None:
        compute = learner.compute_loss_for_module

        def note_and_compute(**given: Any) -> Any:
            note(given["batch"])
            return compute(**given)

        learner.compute_loss_for_module = note_and_compute

    config = _one_small_step(target, algo_name)
    with built(config if target == "new" else config.callbacks(Watch)) as algo:
        fix_weights(algo)
        if target == "new":
            algo.learner_group.foreach_learner(watch)
        algo.train()
    if not seen:
        raise Verdict("no batch reached the learner")
    columns = _join(seen)
    # Rows come shuffled and repeated, but no two steps share an observation.
    _, rows = np.unique(columns["obs"], return_index=True)
    return _describe({name: column[rows] for name, column in columns.items()})


def metric_keys(target: str) -> CheckResult:
    with built(_one_small_step(target, "ppo")) as algo:
        result = algo.train()
    keys = [*result, *(f"env_runners/{key}" for key in result["env_runners"])]
    return CheckResult(CheckStatus.PASSED, values=dict.fromkeys(keys, True))


def data_defaults() -> CheckResult:
    return CheckResult(CheckStatus.PASSED, values=dict(_defaults(_DATA_DEFAULTS)))


def loss_defaults() -> CheckResult:
    """Has every setting that an algorithm adds, but for those about processes and queues."""
    common, values = vars(AlgorithmConfig()), {}
    for config in PPOConfig(), DQNConfig(), SACConfig(), APPOConfig(), IMPALAConfig():
        prefix = type(config).__name__.removesuffix("Config").lower()
        settings = {
            name: value
            for name, value in vars(config).items()
            if name in _LOSS_DEFAULTS or not (name in common or _PLUMBING.search(name))
        }
        for path, value in tree.flatten_with_path(settings):
            if value != DEPRECATED_VALUE and isinstance(value, bool | int | float | str | None):
                values[".".join(map(str, (prefix, *path)))] = value
    return CheckResult(CheckStatus.PASSED, values=values)


def other_defaults() -> CheckResult:
    return CheckResult(CheckStatus.PASSED, values=dict(_defaults(_OTHER_DEFAULTS)))


def _loop(env: ExternalEnv, logs_all: bool = True) -> None:
    while True:
        for number, (length, truncated) in enumerate(_EPISODES):
            episode = env.start_episode()
            for t in range(length):
                if logs_all or t % 2:
                    env.log_action(episode, [number + t / 8], (number + t) % 2, action_logp=-0.5)
                else:
                    env.get_action(episode, [number + t / 8])
                env.log_returns(episode, 10 * number + t + 1.5)
            env.end_episode(episode, [number + length / 8], truncated=truncated)


def _one_small_step(target: str, algo_name: str) -> Any:
    config = config_for(target, algo_name).environment(scripted(_loop))
    config.env_runners(rollout_fragment_length=_STEPS)
    config.reporting(min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0)
    if algo_name == "dqn":  # So many draws that they miss no step.
        return config.training(train_batch_size=512, num_steps_sampled_before_learning_starts=0)
    return config.training(train_batch_size=_STEPS, minibatch_size=_STEPS, num_epochs=1)


def _columns_of(episode: Any) -> dict[str, Any]:
    return {name: episode.get_extra_model_outputs(name) for name in episode.extra_model_outputs} | {
        "obs": episode.get_observations(),
        "actions": episode.get_actions(),
        "rewards": episode.get_rewards(),
        "is_terminated": [episode.is_terminated],
        "is_truncated": [episode.is_truncated],
    }


def _join(parts: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _describe(columns: Mapping[str, Any]) -> CheckResult:
    values = {}
    for name, column in columns.items():
        array = np.asarray(column)
        json_safe = array.astype(object)
        json_safe[array != array] = None  # JSON has no NaN.
        rows = None if name in _IDS else json_safe.tolist()
        values[name] = {"dtype": str(array.dtype), "shape": list(array.shape), "values": rows}
    return CheckResult(CheckStatus.PASSED, values=values)


def _defaults(names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for prefix, config in ("ppo", PPOConfig()), ("dqn", DQNConfig()):
        for name in names:
            if name in vars(config):
                yield f"{prefix}.{name}", repr(getattr(config, name))
