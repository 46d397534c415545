"""PG's policy on the old API stack, with ``framework("tf2")``."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.policy.eager_tf_policy_v2 import EagerTFPolicyV2
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.tf_mixins import ValueNetworkMixin

from external_env.rllib._old_stack.fragments import mark_fragment, steps_of
from external_env.rllib.algorithms.adam import USUAL_MOMENTUM
from external_env.rllib.algorithms.objective import OWN_SHARE, Objective
from external_env.rllib.algorithms.targets import (
    ADVANTAGES,
    TRAINS_CRITIC,
    TRAINS_POLICY,
    VALUE_TARGETS,
)


class PGTF2Policy(ValueNetworkMixin, EagerTFPolicyV2):
    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        self.enable_eager_execution_if_necessary()
        self._objective = Objective.of(config)
        EagerTFPolicyV2.__init__(self, observation_space, action_space, config)
        ValueNetworkMixin.__init__(self, {**config, "use_gae": True})
        self.maybe_initialize_optimizer_and_loss()

    def optimizer(self) -> Any:
        momentum = self.config.get("adam_beta1", USUAL_MOMENTUM)
        return tf.keras.optimizers.Adam(self.config["lr"], momentum)

    def on_global_var_update(self, global_vars: dict[str, Any]) -> None:
        """RLlib's mixin for a schedule fails with Keras 3."""
        super().on_global_var_update(global_vars)
        if schedule := self.config.get("lr_schedule"):
            steps, rates = zip(*schedule, strict=True)
            self._optimizer.learning_rate.assign(np.interp(global_vars["timestep"], steps, rates))

    def postprocess_trajectory(self, sample_batch: SampleBatch, *_: Any, **__: Any) -> SampleBatch:
        """The targets are made again for the whole batch. RLlib must see their columns here."""
        self.add_targets(fragment := mark_fragment(self, sample_batch))
        return fragment

    def add_targets(self, batch: SampleBatch) -> None:
        for name, column in self._objective.targets(steps_of(batch), None).items():
            batch[name] = np.asarray(column)

    def loss(self, model: Any, dist_class: Any, train_batch: SampleBatch) -> Any:
        logps = dist_class(model(train_batch)[0], model).logp(train_batch[SampleBatch.ACTIONS])
        is_own, is_valued = train_batch[TRAINS_POLICY], train_batch[TRAINS_CRITIC]
        targets = train_batch[VALUE_TARGETS]
        critic_loss = _mean((model.value_function() - targets) ** 2, is_valued)
        if self._objective.is_critic_relative:
            critic_loss = tf.math.divide_no_nan(critic_loss, _mean(targets**2, is_valued))
        self._terms = {
            "policy_loss": -_mean(logps * train_batch[ADVANTAGES], is_own),
            "vf_loss": critic_loss,
            OWN_SHARE: tf.reduce_mean(is_own),
        }
        return self._terms["policy_loss"] + self._objective.critic_weight * critic_loss

    def apply_gradients_fn(self, optimizer: Any, grads: list[tuple[Any, Any]]) -> None:
        gradients, variables = zip(*((g, v) for g, v in grads if g is not None), strict=True)
        if self.config["grad_clip"] is not None:
            gradients, _ = tf.clip_by_global_norm(gradients, self.config["grad_clip"])
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def stats_fn(self, train_batch: SampleBatch) -> dict[str, Any]:
        return self._terms


def _mean(values: Any, weights: Any) -> Any:
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))
