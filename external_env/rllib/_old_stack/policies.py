"""Our algorithms' torch policies on the old API stack. Checkpoints name them, so they stay here.

RLlib stores a policy that has the name of one of its own as that one, so these names differ.
"""

import functools
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.appo.appo_torch_policy import APPOTorchPolicy
from ray.rllib.algorithms.dqn.dqn_torch_policy import DQNTorchPolicy
from ray.rllib.algorithms.impala.impala_torch_policy import ImpalaTorchPolicy
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.sac.sac_torch_policy import SACTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.threading import with_lock
from ray.rllib.utils.torch_utils import sequence_mask

from external_env.rllib._old_stack.fragments import mark_fragment, steps_of
from external_env.rllib._old_stack.scaling import ScalingPolicy, shallow_copy
from external_env.rllib.algorithms.adam import set_momentum
from external_env.rllib.algorithms.bounds import squared_excess
from external_env.rllib.algorithms.entropy import discrete_target_entropy
from external_env.rllib.algorithms.objective import Objective, Outputs, appo_reference, ratio_of
from external_env.rllib.algorithms.pause import thread_unpaused
from external_env.rllib.algorithms.targets import ADVANTAGES


class _ActionValuePolicy(ScalingPolicy):
    """Scales rewards as it trains on them, so that a replay buffer keeps the user's own."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loss = functools.partial(self._scaled_loss, self._loss)
        self.update_target(tau=1.0)  # The biases have been drawn anew.

    def _scaled_loss(self, loss: Any, policy: Any, model: Any, kind: Any, batch: Any) -> Any:
        self.learn_scale(batch)
        if self.reward_scale is not None:
            batch = shallow_copy(batch)
            batch[SampleBatch.REWARDS] = self.reward_scale(batch[SampleBatch.REWARDS])
        return loss(policy, model, kind, batch)


class DQNPolicy(_ActionValuePolicy, DQNTorchPolicy):
    pass


class SACPolicy(_ActionValuePolicy, SACTorchPolicy):
    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        if (target := discrete_target_entropy(config, action_space)) is not None:
            config = {**config, "target_entropy": target}
        super().__init__(observation_space, action_space, config)


class ActorCriticPolicy(ScalingPolicy):
    scales_values = True

    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        self._objective = Objective.of(config)
        super().__init__(observation_space, action_space, config)

    def optimizer(self: Any) -> Any:
        optimizers = super().optimizer()  # type: ignore[misc]
        set_momentum(tree.flatten(optimizers), self.config)
        return optimizers

    def set_state(self: Any, state: dict[str, Any]) -> None:
        config = self.config  # RLlib replaces it by the stored one.
        super().set_state(state)
        set_momentum(self._optimizers, config)

    @with_lock  # The learner's thread uses the model too, which keeps its last features on itself.
    @torch.no_grad()
    def postprocess_trajectory(self, sample_batch: SampleBatch, *_: Any, **__: Any) -> SampleBatch:
        return mark_fragment(self, sample_batch)

    def add_targets(self, batch: SampleBatch) -> None:
        """For steps that come from the present weights."""
        batch.update(self._objective.targets(steps_of(batch), self.value_scale))

    def loss(self: Any, model: Any, dist_class: Any, train_batch: SampleBatch) -> torch.Tensor:
        is_real = self._real_rows(train_batch)
        self.learn_scale(train_batch, is_real)
        policy = dist_class(model(train_batch)[0], model)
        logps, entropies = policy.logp(train_batch[SampleBatch.ACTIONS]), policy.entropy()
        excesses = squared_excess(
            policy.deterministic_sample, entropies, self.action_space, self.config
        )
        outputs = Outputs(logps, entropies, model.value_function(), excesses)
        outputs, ratios = self.complete(model, train_batch, policy, outputs)
        targets = train_batch
        if ratios is not None or ADVANTAGES not in train_batch:
            steps = steps_of(train_batch, outputs.values, is_real)
            ratios = 1.0 if ratios is None else convert_to_numpy(ratios)
            columns = self._objective.targets(steps, self.value_scale, ratios)
            targets = {name: torch.from_numpy(v).to(logps.device) for name, v in columns.items()}
        loss, terms = self._objective.loss(
            outputs,
            targets,
            self.value_scale,
            entropy_weight=getattr(self, "entropy_coeff", 0.0),
            divergence_weight=getattr(self, "kl_coeff", 0.0),
        )
        model.tower_stats["terms"] = terms | {"total_loss": loss.detach()}
        return loss

    def complete(
        self, model: Any, batch: SampleBatch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, torch.Tensor | None]:
        """Returns the outputs with the algorithm's reference policy, and V-trace's ratios."""
        return outputs, None

    def stats_fn(self: Any, train_batch: SampleBatch) -> dict[str, float]:
        towers = self.get_tower_stats("terms")
        stats = {name: float(np.mean([t[name].item() for t in towers])) for name in towers[0]}
        stats["kl"] = stats.pop("mean_kl_loss")
        if hasattr(self, "kl_coeff"):
            stats["cur_kl_coeff"] = self.kl_coeff
        return stats | {"cur_lr": self.cur_lr, "entropy_coeff": getattr(self, "entropy_coeff", 0.0)}

    def get_batch_divisibility_req(self) -> int:
        return 1

    def _real_rows(self: Any, batch: SampleBatch) -> torch.Tensor:
        rewards = batch[SampleBatch.REWARDS]
        if not self.is_recurrent():
            return torch.ones_like(rewards, dtype=torch.bool)
        lengths = batch[SampleBatch.SEQ_LENS]
        return torch.reshape(sequence_mask(lengths, len(rewards) // len(lengths)), [-1])


class PPOPolicy(ActorCriticPolicy, PPOTorchPolicy):
    def complete(
        self, model: Any, batch: SampleBatch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, None]:
        drawn_from = self.dist_class(batch[SampleBatch.ACTION_DIST_INPUTS], model)
        is_penalized = self.config["use_kl_loss"] and self.config["kl_coeff"]
        divergences = drawn_from.kl(policy) if is_penalized else None
        return outputs.near(batch[SampleBatch.ACTION_LOGP], divergences), None


class _ThreadedPolicy(ActorCriticPolicy):
    """RLlib's two kinds of learner thread each call one of these."""

    def learn_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with thread_unpaused():
            return super().learn_on_batch(*args, **kwargs)  # type: ignore[misc]

    def learn_on_loaded_batch(self, *args: Any, **kwargs: Any) -> Any:
        with thread_unpaused():
            return super().learn_on_loaded_batch(*args, **kwargs)  # type: ignore[misc]


class IMPALAPolicy(_ThreadedPolicy, ImpalaTorchPolicy):
    def complete(
        self, model: Any, batch: SampleBatch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, torch.Tensor]:
        return outputs, ratio_of(outputs.logps, batch[SampleBatch.ACTION_LOGP])


class APPOPolicy(_ThreadedPolicy, APPOTorchPolicy):
    def complete(
        self, model: Any, batch: SampleBatch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, torch.Tensor]:
        actions, inputs = batch[SampleBatch.ACTIONS], batch[SampleBatch.ACTION_DIST_INPUTS]
        with torch.no_grad():
            target = self.dist_class(self.target_models[model](batch)[0], model)
            logps, drawn_logps = target.logp(actions), self.dist_class(inputs, model).logp(actions)
        outputs = outputs.near(
            appo_reference(logps, drawn_logps, self.config["target_worker_clipping"]),
            target.kl(policy) if self.config["use_kl_loss"] else None,
        )
        return outputs, ratio_of(logps, drawn_logps)
