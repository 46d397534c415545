"""Our algorithms' learners on the new API stack. Checkpoints name them, so they stay here."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import COMPONENT_OPTIMIZER
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME, WEIGHTS_SEQ_NO

from external_env.rllib import internals
from external_env.rllib.algorithms.adam import set_momentum, step_quickly
from external_env.rllib.algorithms.bounds import squared_excess
from external_env.rllib.algorithms.entropy import discrete_target_entropy
from external_env.rllib.algorithms.objective import Objective, Outputs, appo_reference, ratio_of
from external_env.rllib.algorithms.pause import Pause
from external_env.rllib.algorithms.targets import BatchSteps
from external_env.rllib.modules import Batch
from external_env.rllib.runners.actions import ACTION_LOGGED

VARIABLES = "external_env_variables"
"""The key of a learner's state for what it has learned beside its networks."""


class ScalingLearner(TorchLearner):
    """Keeps its modules' observation scales up to date, and saves all that it has learned."""

    variables: tuple[str, ...] = ()
    """The attributes that hold a tensor for each module, and that RLlib's checkpoints lack."""

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*args, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            state[VARIABLES] = {
                name: {key: each.tolist() for key, each in getattr(self, name).items()}
                for name in self.variables
            }
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        # Learners, runners and clients all ignore weights whose version is not later than theirs.
        if version := internals.weights_version(self):
            state = state | {WEIGHTS_SEQ_NO: max(state.get(WEIGHTS_SEQ_NO, 0), version + 1)}
        super().set_state(state)
        for name, by_module in state.get(VARIABLES, {}).items():
            for module_id, value in by_module.items():
                # In place, since an optimizer may hold the tensor.
                getattr(self, name)[module_id].data.copy_(torch.tensor(value))

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        """With small networks, RLlib's checks and torch's usual Adam outlast the backward pass."""
        optimizers = internals.plain_optimizers(self)
        gradients = [each.ravel() for each in gradients_dict.values() if each is not None]
        if not (optimizers and gradients and torch.cat(gradients).sum().isfinite()):
            super().apply_gradients(gradients_dict)
            return
        for reference, gradient in gradients_dict.items():
            internals.parameter_of(self, reference).grad = gradient
        for optimizer in optimizers:
            step_quickly(optimizer)

    def part_of(self, module_id: str, name: str) -> Any:
        """Returns ``None`` if the module has no such part, as a user's own module has no scales."""
        return getattr(self.module[module_id].unwrapped(), name, None)

    def scale_rewards(self, module_id: str, batch: Batch) -> None:
        if (scale := self.part_of(module_id, "reward_scale")) is not None:
            batch[Columns.REWARDS] = scale(batch[Columns.REWARDS])

    def _update(self, batch: dict[str, Batch]) -> Any:
        for module_id, own in batch.items():
            if (scale := self.part_of(module_id, "observation_scale")) is not None:
                scale.update(own[Columns.OBS][own.get(Columns.LOSS_MASK, ...)])
        return super()._update(batch)


class ForEachTrainedModule(ConnectorV2):
    """Lets a learner change each module's columns, before they are split into minibatches."""

    def __init__(self, learner: Any, change: Callable[[str, Batch], None]) -> None:
        super().__init__()
        self._is_trained, self._change = learner.should_module_be_updated, change

    def __call__(self, *, batch: dict[str, Batch], **kwargs: Any) -> dict[str, Batch]:
        for module_id, own in batch.items():
            if self._is_trained(module_id, batch):
                self._change(module_id, own)
        return batch


class ActionValueLearner(ScalingLearner):
    """Scales rewards as it trains on them, so that a replay buffer keeps the user's own."""

    def _update(self, batch: dict[str, Any]) -> Any:
        batch = {module_id: own.copy(shallow=True) for module_id, own in batch.items()}
        for module_id, own in batch.items():
            self.scale_rewards(module_id, own)
        return super()._update(batch)


class DQNLearner(ActionValueLearner, DQNTorchLearner):
    pass


class SACLearner(ActionValueLearner, SACTorchLearner):
    variables = ("curr_log_alpha",)

    def _get_target_entropy(self, module_id: str) -> Any:
        config = self.config.get_config_for_module(module_id)
        own = discrete_target_entropy(config, self.module[module_id].unwrapped().action_space)
        return super()._get_target_entropy(module_id) if own is None else own


class ActorCriticLearner(ScalingLearner):
    """Its batches have a row after each fragment, with the observation to bootstrap from."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        self._set_momentum(module_id, config)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for module_id in self.module.keys():  # noqa: SIM118
            self._set_momentum(module_id, self.config.get_config_for_module(module_id))

    def _set_momentum(self, module_id: str, config: Any) -> None:
        set_momentum(dict(self.get_optimizers_for_module(module_id)).values(), config)

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: Batch, fwd_out: Batch
    ) -> torch.Tensor:
        module = self.module[module_id].unwrapped()
        policy = module.get_train_action_dist_cls().from_logits(fwd_out[Columns.ACTION_DIST_INPUTS])
        entropies = policy.entropy()
        outputs = Outputs(
            policy.logp(batch[Columns.ACTIONS]),
            entropies,
            self.values(module_id, batch, fwd_out.get(Columns.EMBEDDINGS)),
            squared_excess(
                lambda: policy.to_deterministic().sample(), entropies, module.action_space, config
            ),
        )
        outputs, targets = self.complete(module_id, config, batch, policy, outputs)
        loss, terms = Objective.of(config).loss(
            outputs,
            targets,
            self.part_of(module_id, "value_scale"),
            entropy_weight=self.entropy_weight(module_id),
            divergence_weight=0.0
            if outputs.divergences is None
            else self.curr_kl_coeffs_per_module[module_id],
        )
        self.metrics.log_dict(terms, key=module_id, window=1)
        return loss

    def complete(
        self, module_id: str, config: Any, batch: Batch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, Batch]:
        """Returns the outputs with the algorithm's reference policy, and the targets."""
        return outputs, batch

    def entropy_weight(self, module_id: str) -> Any:
        return self.entropy_coeff_schedulers_per_module[module_id].get_current_value()

    def values(self, module_id: str, batch: Batch, embeddings: Any = None) -> torch.Tensor:
        compute = self.part_of(module_id, "compute_values")
        if compute is None or not self.config.get("use_critic", True):
            return torch.zeros_like(batch[Columns.REWARDS])
        values: torch.Tensor = compute(batch, embeddings=embeddings)
        return values

    def targets(self, module_id: str, batch: Batch, values: torch.Tensor, ratios: Any = 1.0) -> Any:
        shape, flat_values, is_real = values.shape, _flat(values), _flat(batch[Columns.LOSS_MASK])
        is_real = is_real.astype(bool)
        is_real[-1] = False  # A minibatch may end before the row that this one bootstraps from.
        is_logged = batch.get(ACTION_LOGGED, torch.zeros_like(values))
        steps = BatchSteps(
            observations=np.hstack(
                [_flat(each).reshape(len(is_real), -1) for each in tree.flatten(batch[Columns.OBS])]
            ),
            rewards=_flat(batch[Columns.REWARDS]),
            values=flat_values,
            next_values=np.roll(flat_values, -1),
            is_terminated=_flat(batch[Columns.TERMINATEDS]).astype(bool),
            is_last=~np.roll(is_real, -1),
            is_logged=_flat(is_logged).astype(bool),
            is_real=is_real,
        )
        columns = Objective.of(self.config.get_config_for_module(module_id)).targets(
            steps, self.part_of(module_id, "value_scale"), ratios
        )
        return {
            name: torch.from_numpy(column).reshape(shape).to(values.device)
            for name, column in columns.items()
        }

    @torch.no_grad()
    def add_targets(self, module_id: str, batch: Batch) -> None:
        """For steps that come from the present weights."""
        batch.update(self.targets(module_id, batch, self.values(module_id, batch)))


class PPOLearner(ActorCriticLearner, PPOTorchLearner):
    variables = ("curr_kl_coeffs_per_module",)

    def build(self) -> None:
        super().build()
        self._learner_connector.remove("GeneralAdvantageEstimation")
        self._learner_connector.append(ForEachTrainedModule(self, self.add_targets))

    def before_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """RLlib moves the schedule on only afterwards, so a resumed run would begin it again."""
        super().before_gradient_based_update(timesteps=timesteps)
        for module_id in self.module.keys():  # noqa: SIM118  (It is no dict.)
            schedule = self.entropy_coeff_schedulers_per_module[module_id]
            schedule.update(timestep=timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))

    def complete(
        self, module_id: str, config: Any, batch: Batch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, Batch]:
        divergences = None
        if config.use_kl_loss and config.kl_coeff:
            kind = self.part_of(module_id, "get_exploration_action_dist_cls")()
            divergences = kind.from_logits(batch[Columns.ACTION_DIST_INPUTS]).kl(policy)
        return outputs.near(batch[Columns.ACTION_LOGP], divergences), batch


class _SetOrEnded(threading.Event):
    """An event whose ``wait`` also returns once the thread that should set it has ended."""

    def __init__(self, setter: threading.Thread) -> None:
        super().__init__()
        self._setter = setter

    def wait(self, timeout: float | None = None) -> bool:
        while timeout is None and self._setter.is_alive() and not super().wait(0.5):
            pass
        return super().wait(timeout or 0)


class _ThreadedLearner(ActorCriticLearner):
    """Updates on RLlib's learner thread, which a restore pauses until the next ``update``.

    That thread's errors are raised in the trainer, which would otherwise wait for it for ever.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._error: Exception | None = None
        self._pause, self._is_shut_down = Pause(), False
        super().__init__(*args, **kwargs)

    def build(self) -> None:
        super().build()
        internals.set_update_event(self, _SetOrEnded(internals.learner_thread(self)))

    def restore_from_path(self, *args: Any, **kwargs: Any) -> None:
        self._pause.begin()  # It loads the modules before it calls set_state.
        super().restore_from_path(*args, **kwargs)

    def set_state(self, state: dict[str, Any]) -> None:
        self._pause.begin()
        super().set_state(state)

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._pause.end()
        super().shutdown()

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._pause.end()
        results = super().update(*args, **kwargs)
        error, self._error = self._error, None
        if error is not None:
            raise error
        if not internals.learner_thread(self).is_alive():
            raise RuntimeError("The learner's thread has died. Its traceback is printed above.")
        return results

    def _update(self, batch: dict[str, Batch]) -> Any:
        try:
            with self._pause.unpaused():
                if not self._is_shut_down:
                    return super()._update(batch)
        except Exception as error:
            self._error = error
        return {}, {}, {}


class IMPALALearner(_ThreadedLearner, IMPALATorchLearner):
    def complete(
        self, module_id: str, config: Any, batch: Batch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, Batch]:
        ratios = _flat(ratio_of(outputs.logps, batch[Columns.ACTION_LOGP]))
        return outputs, self.targets(module_id, batch, outputs.values, ratios)


class APPOLearner(_ThreadedLearner, APPOTorchLearner):
    variables = ("curr_kl_coeffs_per_module",)

    def complete(
        self, module_id: str, config: Any, batch: Batch, policy: Any, outputs: Outputs
    ) -> tuple[Outputs, Batch]:
        module, drawn_logps = self.module[module_id].unwrapped(), batch[Columns.ACTION_LOGP]
        with torch.no_grad():
            (inputs,) = module.forward_target(batch).values()
            target = module.get_train_action_dist_cls().from_logits(inputs)
            logps = target.logp(batch[Columns.ACTIONS])
        outputs = outputs.near(
            appo_reference(logps, drawn_logps, config.target_worker_clipping),
            target.kl(policy) if config.use_kl_loss else None,
        )
        ratios = _flat(ratio_of(logps, drawn_logps))
        return outputs, self.targets(module_id, batch, outputs.values, ratios)


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().ravel()
