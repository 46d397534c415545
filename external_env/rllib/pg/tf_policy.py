"""PG's policy on the old API stack, with ``framework("tf2")``."""

from typing import Any

import tensorflow as tf
from ray.rllib.policy.eager_tf_policy_v2 import EagerTFPolicyV2
from ray.rllib.policy.sample_batch import SampleBatch

from external_env.rllib.pg.objective import RETURNS, returns_to_go


class PGTF2Policy(EagerTFPolicyV2):
    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        self.enable_eager_execution_if_necessary()
        super().__init__(observation_space, action_space, config)
        self.maybe_initialize_optimizer_and_loss()

    def postprocess_trajectory(
        self, sample_batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
    ) -> SampleBatch:
        rewards = sample_batch[SampleBatch.REWARDS]
        sample_batch[RETURNS] = returns_to_go(rewards, self.config["gamma"])
        return sample_batch

    def loss(self, model: Any, dist_class: Any, train_batch: SampleBatch) -> Any:
        logits, state = model(train_batch)
        logps = dist_class(logits, model).logp(train_batch[SampleBatch.ACTIONS])
        returns = train_batch[RETURNS]
        if state:  # Sequences for a recurrent model are padded.
            lengths = train_batch[SampleBatch.SEQ_LENS]
            longest = tf.shape(logps)[0] // tf.shape(lengths)[0]
            real = tf.reshape(tf.sequence_mask(lengths, longest), [-1])
            logps, returns = tf.boolean_mask(logps, real), tf.boolean_mask(returns, real)
        if self.config["standardize_returns"]:
            returns = (returns - tf.reduce_mean(returns)) / (tf.math.reduce_std(returns) + 1e-6)
        self._policy_loss = -tf.reduce_mean(logps * returns)
        return self._policy_loss

    def apply_gradients_fn(self, optimizer: Any, grads: list[tuple[Any, Any]]) -> None:
        # The model has a value head, which gets no gradient.
        gradients, variables = zip(*((g, v) for g, v in grads if g is not None), strict=True)
        if self.config["grad_clip"] is not None:
            gradients, _ = tf.clip_by_global_norm(gradients, self.config["grad_clip"])
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def stats_fn(self, train_batch: SampleBatch) -> dict[str, Any]:
        return {"policy_loss": self._policy_loss}
