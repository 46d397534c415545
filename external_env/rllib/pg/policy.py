"""PG's policy on the old API stack."""

from typing import Any

import torch
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2
from ray.rllib.utils.torch_utils import apply_grad_clipping, sequence_mask

from external_env.rllib.pg.objective import RETURNS, policy_loss, returns_to_go


class PGTorchPolicy(TorchPolicyV2):
    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        max_seq_len = config["model"]["max_seq_len"]
        super().__init__(observation_space, action_space, config, max_seq_len=max_seq_len)
        self._initialize_loss_from_dummy_batch()

    def postprocess_trajectory(
        self, sample_batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
    ) -> SampleBatch:
        rewards = sample_batch[SampleBatch.REWARDS]
        sample_batch[RETURNS] = returns_to_go(rewards, self.config["gamma"])
        return sample_batch

    def loss(self, model: Any, dist_class: Any, train_batch: SampleBatch) -> torch.Tensor:
        logits, state = model(train_batch)
        logps = dist_class(logits, model).logp(train_batch[SampleBatch.ACTIONS])
        returns = train_batch[RETURNS]
        if state:  # Sequences for a recurrent model are padded.
            lengths = train_batch[SampleBatch.SEQ_LENS]
            real = sequence_mask(lengths, len(logps) // len(lengths)).reshape(-1)
            logps, returns = logps[real], returns[real]
        loss = policy_loss(logps, returns, standardize=self.config["standardize_returns"])
        model.tower_stats["policy_loss"] = loss
        return loss

    def extra_grad_process(self, optimizer: Any, loss: torch.Tensor) -> dict[str, Any]:
        return apply_grad_clipping(self, optimizer, loss)

    def stats_fn(self, train_batch: SampleBatch) -> dict[str, float]:
        return {"policy_loss": torch.stack(self.get_tower_stats("policy_loss")).mean().item()}
