"""The twins of ``mock_envs.policies`` for RLlib's new API stack. None of them learns."""

from typing import Any

import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.spaces import space_utils

from mock_envs._choosing import FAILURE, random_actions, scripted_logps


class MockRLModule(TorchRLModule):
    """Acts at random, in any action space."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An algorithm's config passes its catalog, which refuses many spaces.
        super().__init__(*args, **kwargs | {"catalog_class": None})

    def setup(self) -> None:
        self._random = random_actions(self.action_space)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        size = len(tree.flatten(batch[Columns.OBS])[0])
        return {Columns.ACTIONS: space_utils.batch([self._random.sample() for _ in range(size)])}


class BadRLModule(MockRLModule):
    """Raises ``RuntimeError`` whenever it is asked to act."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        raise RuntimeError(FAILURE)


class ScriptedRLModule(MockRLModule):
    """Chooses as ``ScriptedPolicy`` does."""

    def setup(self) -> None:
        self.action_dist_cls = Catalog._get_dist_cls_from_action_space(
            self.action_space, framework="torch"
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logps = scripted_logps(batch[Columns.OBS].numpy(), self.action_space.n)
        return {Columns.ACTION_DIST_INPUTS: torch.from_numpy(logps)}
