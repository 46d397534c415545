"""Policies for RLlib's old API stack. None of them learns."""

from typing import Any

import numpy as np
import tree
from ray.rllib.policy.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.space_utils import batch

from mock_envs._choosing import FAILURE, random_actions, scripted_logps

_Output = tuple[Any, list[Any], dict[str, Any]]


class MockPolicy(Policy):
    """Acts at random, in any action space."""

    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        self._random = random_actions(action_space)

    def compute_actions(self, obs_batch: Any, *args: Any, **kwargs: Any) -> _Output:
        size = len(tree.flatten(obs_batch)[0])
        return batch([self._random.sample() for _ in range(size)]), [], {}

    def get_weights(self) -> dict[str, Any]:
        return {}

    def set_weights(self, weights: dict[str, Any]) -> None:
        """There are none."""


class BadPolicy(MockPolicy):
    """Raises ``RuntimeError`` whenever it is asked to act."""

    def compute_actions(self, obs_batch: Any, *args: Any, **kwargs: Any) -> _Output:
        raise RuntimeError(FAILURE)


class ScriptedPolicy(MockPolicy):
    """For Box observations and Discrete actions.

    Takes action ``(sum of the observation + 1) % n`` with probability 0.99, or always if it is not
    exploring. The other actions are equally likely.
    """

    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        self.view_requirements[SampleBatch.ACTION_LOGP] = ViewRequirement(
            used_for_compute_actions=False
        )

    def compute_actions(self, obs_batch: Any, *args: Any, **kwargs: Any) -> _Output:
        logps = scripted_logps(obs_batch, self.action_space.n)
        if not self.config["explore"]:
            certain = np.zeros(len(logps), np.float32)
            return logps.argmax(axis=1), [], {SampleBatch.ACTION_LOGP: certain}
        actions = (logps + np.random.gumbel(size=logps.shape)).argmax(axis=1)
        logp = self.compute_log_likelihoods(actions, obs_batch)
        return actions, [], {SampleBatch.ACTION_LOGP: logp}

    def compute_log_likelihoods(
        self, actions: Any, obs_batch: Any, *args: Any, **kwargs: Any
    ) -> np.ndarray:
        return scripted_logps(obs_batch, self.action_space.n)[np.arange(len(actions)), actions]
