"""PG's network and learner on the new API stack."""

from typing import Any

import torch
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate
from ray.rllib.core import COMPONENT_OPTIMIZER
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI

from external_env.rllib.learners import ActorCriticLearner, ForEachTrainedModule
from external_env.rllib.modules import Batch, ScaledRLModule

CRITIC_WEIGHT = 0.5


class PGCatalog(PPOCatalog):
    """PPO's two heads, on a plain encoder."""

    build_encoder = Catalog.build_encoder


class PGTorchRLModule(ScaledRLModule, InferenceOnlyAPI):
    """One encoder from RLlib's catalog, with a policy head and a value head.

    Only the policy trains the encoder, so that the critic cannot change an action.
    """

    def setup(self) -> None:
        self.encoder = self.catalog.build_encoder(framework="torch")
        self.pi = self.catalog.build_pi_head(framework="torch")
        self.vf = self.catalog.build_vf_head(framework="torch")
        self.add_scales(for_values=True)

    def get_initial_state(self) -> Any:
        return getattr(self.encoder, "get_initial_state", dict)()

    def get_non_inference_attributes(self) -> list[str]:
        return ["vf"]

    def compute_values(self, batch: Batch, embeddings: Any = None) -> torch.Tensor:
        if embeddings is None:
            embeddings = self.encoder(self.scaled(batch))[ENCODER_OUT]
        return self.in_reward_units(self.vf(embeddings.detach()).squeeze(-1))

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        outputs = self._forward_train(batch)
        del outputs[Columns.EMBEDDINGS]
        return outputs

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        encoded = self.encoder(self.scaled(batch))
        outputs = {Columns.EMBEDDINGS: encoded[ENCODER_OUT]}
        outputs[Columns.ACTION_DIST_INPUTS] = self.pi(encoded[ENCODER_OUT])
        if Columns.STATE_OUT in encoded:
            outputs[Columns.STATE_OUT] = encoded[Columns.STATE_OUT]
        return outputs


class PGTorchLearner(ActorCriticLearner):
    def build(self) -> None:
        super().build()
        self._learner_connector.prepend(AddOneTsToEpisodesAndTruncate())
        self._learner_connector.append(ForEachTrainedModule(self, self.add_targets))

    def entropy_weight(self, module_id: str) -> float:
        return 0.0

    def set_state(self, state: dict[str, Any]) -> None:
        """A checkpoint of run format 1 or 2 has no value head, whose weights come last."""
        for stored in state.get(COMPONENT_OPTIMIZER, {}).values():
            groups = stored["state"]["param_groups"]
            if len(groups) == 1 and isinstance(self.module[stored["module_id"]], PGTorchRLModule):
                count = len(self.get_parameters(self.module[stored["module_id"]]))
                groups[0]["params"] = list(range(count))
        super().set_state(state)
