"""Keeps the learner's last finite weights, so that a failed update can be undone."""

import copy
from typing import Any

import numpy as np
import ray
import torch
import tree
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE

from external_env.rllib import internals
from external_env.rllib.learners import VARIABLES


def is_finite(weights: Any) -> bool:
    """Whether a nest of arrays and tensors, or Ray's reference to one, has no NaN or infinity."""
    for leaf in tree.flatten(ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights):
        if isinstance(leaf, torch.Tensor) and not leaf.isfinite().all():
            return False
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            return False
    return True


class LastGood:
    """A copy of an algorithm's weights, with its optimizers' state, on either API stack."""

    def __init__(self, algo: Any) -> None:
        self._algo = algo
        self._is_new_stack = algo.config.enable_rl_module_and_learner
        self._state = self._read()

    def update(self) -> bool:
        """Takes the present state, unless its weights are not finite. Returns whether it did."""
        state = self._read()
        if is_good := is_finite(state[COMPONENT_RL_MODULE]):
            self._state = state
        return is_good

    def are_weights_broken(self) -> bool:
        """Whether the algorithm's present weights hold NaN or infinity."""
        return not is_finite(self._read()[COMPONENT_RL_MODULE])

    def restore(self) -> None:
        algo, state = self._algo, copy.deepcopy(self._state)
        if self._is_new_stack:
            algo.learner_group.set_state({COMPONENT_LEARNER: state})
            return
        algo.set_weights(state[COMPONENT_RL_MODULE])
        for part, stored in zip(self._old_parts(), state[COMPONENT_OPTIMIZER], strict=True):
            part.load_state_dict(stored)

    def _read(self) -> dict[str, Any]:
        names = COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER
        if self._is_new_stack:
            components = [f"{COMPONENT_LEARNER}/{name}" for name in names]
            state = self._algo.learner_group.get_state(components=components)[COMPONENT_LEARNER]
            return copy.deepcopy({name: state[name] for name in state.keys() & {*names, VARIABLES}})
        weights = self._algo.env_runner.get_weights()
        parts = [part.state_dict() for part in self._old_parts()]
        return copy.deepcopy({COMPONENT_RL_MODULE: weights, COMPONENT_OPTIMIZER: parts})

    def _old_parts(self) -> list[Any]:
        policies = self._algo.env_runner.policy_map.values()
        return [part for policy in policies for part in internals.training_parts(policy)]
