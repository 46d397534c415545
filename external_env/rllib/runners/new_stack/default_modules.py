"""Recognises the modules and connectors whose behaviour is known exactly.

Only these may run outside RLlib's own pipeline. Whatever is not listed here is taken to be unknown.
"""

from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.core.columns import Columns

from external_env._inference.distributions import Head
from external_env._spaces.layout import Batch
from external_env.rllib import internals
from external_env.rllib.algorithms.scales import ObservationScale
from external_env.rllib.masking import Q_VALUES, apply_mask
from external_env.rllib.runners.formats import is_stock
from external_env.rllib.runners.tracing import refusal

UNKNOWN_DISTRIBUTION = "its actions do not come from one of RLlib's own distributions"
_MODULES = (
    *("DefaultPPOTorchRLModule", "DefaultAPPOTorchRLModule", "DefaultBCTorchRLModule"),
    *("DefaultDQNTorchRLModule", "DefaultSACTorchRLModule", "PGTorchRLModule"),
    *("MaskedRLModule", "MaskedAPPORLModule", "MaskedDQNRLModule", "CQLRLModule"),
    *("PPORLModule", "APPORLModule", "DQNRLModule", "SACRLModule", "BCRLModule", "MARWILRLModule"),
)
_TO_MODULE = [
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad"),
    *("AddStatesFromEpisodesToBatch", "BatchIndividualItems", "NumpyToTensor"),
]
_TO_ENV = [
    *("GetActions", "TensorToNumpy", "UnBatchToIndividualItems", "RemoveSingleTsTimeRankFromBatch"),
    *("NormalizeAndClipActions", "ListifyDataForVectorEnv"),
]
_FOR_MANY_AGENTS = ("AgentToModuleMapping", "ModuleToAgentUnmapping")
_DISTRIBUTIONS = (
    "TorchCategorical",
    "TorchMultiCategorical",
    "TorchDiagGaussian",
    "TorchMultiDistribution",
)
_SQUASHED: dict[str | None, Head] = {
    "TorchSquashedGaussian": "squashed",
    "SquashedMeanGaussian": "squashed_mean",
}


def stock_name(thing: object) -> str | None:
    """Returns the name of an object's class, if that class is RLlib's own or ours."""
    return type(thing).__name__ if is_stock(type(thing)) else None


def is_default(module: Any) -> bool:
    """Whether a module is built from RLlib's own parts alone."""
    return (
        stock_name(module) in _MODULES
        and stock_name(module.catalog) is not None
        and all(stock_name(p) or type(p).__module__.startswith("torch.") for p in module.modules())
        and not internals.has_forward_hooks(module)
        and not any(callable(v) and hasattr(type(module), k) for k, v in vars(module).items())
    )


def head_of(module: Any) -> Head | None:
    """Returns what a module's outputs mean, or ``None`` if its distribution is unknown."""
    if hasattr(module, "epsilon_schedule"):
        return "q_values"
    try:
        classes = {module.get_exploration_action_dist_cls(), module.get_inference_action_dist_cls()}
    except ValueError:
        return None
    # A catalog binds the parts of a composite distribution in a subclass, where they are hidden.
    if stock_name(getattr(module, "catalog", None)):
        classes = {c.__base__ if c.__name__.endswith("Partial") else c for c in classes}
    names = {each.__name__ if is_stock(each) else None for each in classes}
    if len(names) > 1 or not names <= {*_DISTRIBUTIONS, *_SQUASHED}:
        return None
    return _SQUASHED.get(names.pop(), "default")


def epsilon_of(module: Any, timestep: int) -> float:
    if not hasattr(module, "epsilon_schedule"):
        return 0.0
    return float(module.epsilon_schedule.update(timestep))


def known_preprocessors(runner: Any) -> dict[str, Any] | str:
    """Returns the runner's ``FlattenObservations`` and ``MeanStdFilter`` by name, if it has them.

    If its connectors do anything else, it returns the reason in words instead.
    """
    to_module, to_env = (
        [each for each in pipeline.connectors if stock_name(each) not in _FOR_MANY_AGENTS]
        for pipeline in (internals.env_to_module(runner), internals.module_to_env(runner))
    )
    found = {}
    if to_module and stock_name(to_module[0]) == "FlattenObservations":
        if not internals.flattens_everything(to_module[0]):
            return "its FlattenObservations leaves out keys or agents"
        found["FlattenObservations"] = to_module.pop(0)
    if to_module and stock_name(to_module[0]) == "MeanStdFilter":
        space = to_module[0].input_observation_space
        listed = space.values() if runner.config.is_multi_agent else [space]
        if not all(isinstance(each, spaces.Box) for each in listed):
            return "a MeanStdFilter works on observations that are not flat"
        found["MeanStdFilter"] = to_module.pop(0)
    for connectors, expected in (to_module, _TO_MODULE), (to_env, _TO_ENV):
        if list(map(stock_name, connectors)) != expected:
            unknown = [
                type(each).__name__ for each in connectors if stock_name(each) not in expected
            ]
            return (
                f"it has the connector {unknown[0]}" if unknown else "it lacks a default connector"
            )
    return found


def scale_of(module: Any) -> ObservationScale | None:
    return getattr(module, "observation_scale", None)


class TorchNetwork(torch.nn.Module):
    """Any module as a function of tensors: from inputs and state, to outputs and the next state."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self._state = module.get_initial_state() if module.is_stateful() else {}

    def initial_state(self) -> Batch:
        return [np.array(each, np.float32)[None] for each in tree.flatten(self._state)]

    def forward(self, inputs: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        batch = {Columns.OBS: inputs}
        if state:  # A recurrent module takes sequences, here of one step.
            batch = {
                Columns.OBS: inputs[:, None],
                Columns.STATE_IN: tree.unflatten_as(self._state, state),
            }
        values, outputs = self._compute(batch)
        if not state:
            return (values,)
        return values[:, 0], *tree.flatten(outputs[Columns.STATE_OUT])

    def in_numpy(self, inputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
        with torch.no_grad():
            outputs = self.forward(*map(torch.from_numpy, [inputs, *state]))
        return outputs[0].numpy(), [each.numpy() for each in outputs[1:]]

    def _compute(self, batch: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        module = self.module
        if not hasattr(module, "epsilon_schedule"):
            outputs = internals.forward_exploration(module, batch)
            if Columns.ACTIONS in outputs:
                raise refusal(UNKNOWN_DISTRIBUTION)
            return outputs[Columns.ACTION_DIST_INPUTS], outputs
        if stock_name(module) is None or module.num_atoms > 1:
            outputs = module.compute_q_values(batch)
            return outputs[Q_VALUES], outputs
        # ONNX lacks the mean that a duelling network takes.
        outputs = module.encoder(module.scaled(batch) if scale_of(module) else batch)
        advantages = module.af(outputs["encoder_out"])
        if hasattr(module, "masked_value"):
            advantages = apply_mask(advantages, batch[Columns.OBS], module.masked_value)
        return advantages, outputs
