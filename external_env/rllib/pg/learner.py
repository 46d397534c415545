"""PG's network and loss on the new API stack."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.torch import TorchRLModule

from external_env.rllib.pg.objective import RETURNS, policy_loss, returns_to_go


class PGCatalog(PPOCatalog):
    """PPO's policy head, on a plain encoder."""

    build_encoder = Catalog.build_encoder


class PGTorchRLModule(TorchRLModule):
    """An encoder and a policy head from RLlib's catalog, and no critic."""

    def setup(self) -> None:
        self.encoder = self.catalog.build_encoder(framework="torch")
        self.pi = self.catalog.build_pi_head(framework="torch")

    def get_initial_state(self) -> Any:
        return getattr(self.encoder, "get_initial_state", dict)()

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        encoded = self.encoder(batch)
        outputs = {Columns.ACTION_DIST_INPUTS: self.pi(encoded[ENCODER_OUT])}
        if Columns.STATE_OUT in encoded:
            outputs[Columns.STATE_OUT] = encoded[Columns.STATE_OUT]
        return outputs


class AddReturnsToGo(ConnectorV2):
    def __init__(self, *args: Any, gamma: float, **kwargs: Any) -> None:
        super().__init__(*args, gamma=gamma, **kwargs)
        self._gamma = gamma

    def __call__(self, *, batch: dict[str, Any], episodes: list[Any], **kwargs: Any) -> Any:
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            returns = returns_to_go(np.asarray(episode.get_rewards()), self._gamma)
            self.add_n_batch_items(batch, RETURNS, returns, len(episode), episode)
        return batch


class PGTorchLearner(TorchLearner):
    def build(self) -> None:
        super().build()
        self._learner_connector.insert_after(
            "AddColumnsFromEpisodesToTrainBatch", AddReturnsToGo(gamma=self.config.gamma)
        )

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> torch.Tensor:
        distribution = self.module[module_id].unwrapped().get_train_action_dist_cls()
        logps = distribution.from_logits(fwd_out[Columns.ACTION_DIST_INPUTS]).logp(
            batch[Columns.ACTIONS]
        )
        returns = batch[RETURNS]
        if Columns.LOSS_MASK in batch:  # Sequences for a recurrent module are padded.
            logps, returns = logps[batch[Columns.LOSS_MASK]], returns[batch[Columns.LOSS_MASK]]
        return policy_loss(logps, returns, standardize=config.standardize_returns)
