"""The twins of ``mock_envs.policies`` for RLlib's new API stack. None of them learns."""

from typing import Any

import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.spaces import space_utils

from mock_envs._choosing import FAILURE, random_actions, scripted_logps


class MockRLModule(TorchRLModule):
    """Acts at random, in any action space."""

    def setup(self) -> None:
        self._random = random_actions(self.action_space)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        size = len(tree.flatten(batch[Columns.OBS])[0])
        return {Columns.ACTIONS: space_utils.batch([self._random.sample() for _ in range(size)])}


class BadRLModule(MockRLModule):
    """Raises ``RuntimeError`` whenever it is asked to act."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        raise RuntimeError(FAILURE)


class ScriptedRLModule(TorchRLModule):
    """Chooses as ``ScriptedPolicy`` does."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logps = scripted_logps(batch[Columns.OBS].numpy(), self.action_space.n)
        return {Columns.ACTION_DIST_INPUTS: torch.from_numpy(logps)}
