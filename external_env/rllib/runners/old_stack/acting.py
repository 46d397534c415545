"""Keeps a policy from acting with a model that is being trained."""

import copy
import logging
import threading
from typing import Any

from external_env.rllib.algorithms.last_good import is_finite

_log = logging.getLogger(__name__)


class ActingPolicies:
    """The policies that choose a worker's actions, by id.

    The local worker's own policies are the ones that the learner trains, and a model keeps its
    last features on itself. So if the env is served during training, copies of them act instead.
    """

    def __init__(self, worker: Any, *, needs_copies: bool) -> None:
        self.changing_weights = threading.Lock()
        self._worker, self._needs_copies = worker, needs_copies
        self._copies: dict[str, Any] = {}

    def __getitem__(self, policy_id: str) -> Any:
        return self._copies.get(policy_id) or self._worker.policy_map[policy_id]

    def version(self) -> int:
        policy_ids = list(self._worker.policy_map.cache)
        return max(int(self[policy_id].num_grad_updates) for policy_id in policy_ids)

    def update(self) -> None:
        """Gives the copies the learner's present weights, if those are finite."""
        if not self._needs_copies:
            return
        with self.changing_weights:
            policies = dict(self._worker.policy_map.cache)
            self._copies = {
                name: self._copies.get(name) or new_instance(policy)
                for name, policy in policies.items()
            }
            for name, acting in self._copies.items():
                if not is_finite(weights := policies[name].get_weights()):
                    _log.error("The new weights are not finite, so the ones before go on acting.")
                    continue
                acting.set_weights(weights)
                acting.num_grad_updates = policies[name].num_grad_updates
                acting.on_global_var_update({"timestep": int(policies[name].global_timestep)})


def new_instance(policy: Any) -> Any:
    """Builds a policy like this one. Its model cannot be copied once it has been run."""
    config = copy.deepcopy(policy.config) | {"num_gpus": min(1, policy.config["num_gpus"])}
    return type(policy)(policy.observation_space, policy.action_space, config)
