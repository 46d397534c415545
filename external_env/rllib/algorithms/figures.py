"""What diagnosis needs to know of an algorithm, on either API stack."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tree
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from external_env._diagnosis.findings import Learner
from external_env.rllib import internals
from external_env.rllib.algorithms.objective import DIVERGENCE, MEAN_VALUE

_BY_RLLIBS_NAME = {
    "vf_explained_var": "explained_variance",
    "policy_loss": "loss",
    DIVERGENCE: "divergence",
    **dict.fromkeys([MEAN_VALUE, "qf_mean", "mean_q"], "value"),
}


def learner_statistics(result: Mapping[str, Any]) -> Iterator[tuple[str, list[str], float]]:
    """Yields each number that the learner has reported, with its policy and its path."""
    by_policy = result.get("learners") or result.get("info", {}).get("learner", {})
    for (policy, *path), value in tree.flatten_with_path(dict(by_policy)):
        is_number = isinstance(value, int | float | np.number) or np.shape(value) == ()
        if path and is_number and not str(policy).startswith("__"):
            try:
                finite = math.isfinite(value := float(value))
            except (TypeError, ValueError):
                continue
            if finite:
                yield str(policy), [str(name) for name in path if name != "learner_stats"], value


def learner_figures(algo: Any, result: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the learner's fields of a ``Measurement``."""
    found: dict[str, list[float]] = {}
    networks = _networks(algo)
    for policy, path, value in learner_statistics(result):
        if name := _BY_RLLIBS_NAME.get(path[-1]):
            scale = getattr(networks.get(policy), "reward_scale", None)
            unit = scale.unit if scale is not None and name == "value" else 1.0
            found.setdefault(name, []).append(value * unit)
    return {
        name: min(values) if name == "explained_variance" else max(values, key=abs)
        for name, values in found.items()
    }


def learner_of(algo: Any, *, is_warm_started: bool) -> Learner:
    config, networks = algo.config, _networks(algo).values()

    def all_have(*names: str) -> bool:
        return all(any(getattr(n, name, None) is not None for name in names) for n in networks)

    # A connector or a filter of RLlib's, or of the user's, may do the scaling instead.
    has_filter = config.observation_filter != "NoFilter"
    if config.enable_rl_module_and_learner:
        connectors = internals.env_to_module(algo.env_runner).connectors
        has_filter = any(not type(each).__module__.startswith("ray.") for each in connectors)
        has_filter |= bool(internals.learning_filters(connectors))
    return Learner(
        config.gamma,
        not config.get("replay_buffer_config"),
        has_filter or all_have("observation_scale"),
        all_have("value_scale", "reward_scale"),
        is_warm_started,
    )


def _networks(algo: Any) -> dict[str, Any]:
    """Returns the modules, or on the old API stack the policies, of the trainer's own runner."""
    runner = algo.env_runner
    if not algo.config.enable_rl_module_and_learner:
        return dict(runner.policy_map.cache)
    is_many = isinstance(runner.module, MultiRLModule)
    return {
        name: runner.module[name] if is_many else runner.module for name in algo.config.policies
    }
