"""Recognises the policies whose behaviour is known exactly, and runs their models alone."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values
from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.threading import with_lock

from external_env._inference.distributions import Head
from external_env._inference.networks import Mlp, Network
from external_env._inference.preprocessing import Convert, ObservationFormat, Step
from external_env._spaces.layout import Batch
from external_env.rllib import internals
from external_env.rllib.runners.dense import dense_layers
from external_env.rllib.runners.formats import is_stock
from external_env.rllib.runners.tracing import (
    refusal,
)

PLAIN_CONNECTORS = {
    *("ObsPreprocessorConnector", "StateBufferConnector", "ViewRequirementAgentConnector"),
    *("ConvertToNumpyConnector", "NormalizeActionsConnector", "ClipActionsConnector"),
    "ImmutableActionsConnector",
}
"""RLlib's connectors that neither filter observations nor change rewards."""


class PolicyNetwork(torch.nn.Module):
    """A policy's model as a function of tensors, from inputs and state to outputs and state."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.model = policy.model
        self._policy = policy

    def forward(self, inputs: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, lengths = {SampleBatch.OBS: inputs}, torch.ones_like(inputs.flatten(1)[:, 0]).int()
        if hasattr(self.model, "get_q_value_distributions"):
            return (compute_q_values(self._policy, self.model, given)[0],)
        outputs, next_state = self.model(given, list(state), lengths if state else None)
        if isinstance(self.model, SACTorchModel):
            outputs, _ = self.model.get_action_model_outputs(outputs)
        return outputs, *next_state


def network_of(policy: Any) -> Network:
    """Returns the fastest form of a model without memory. It follows changes of the weights."""
    model, module = policy.model, PolicyNetwork(policy)

    @torch.no_grad()
    def in_torch(inputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
        return module.forward(torch.from_numpy(inputs))[0].numpy(), state

    network: Network = in_torch
    if (mlp := _mlp_of(model)) is not None:
        scale = getattr(model, "observation_scale", None)
        network = scale.before(mlp) if scale else mlp
    # A learner's thread may be using the model, which keeps its last features on itself.
    return functools.partial(with_lock(lambda _, *given: network(*given)), policy)


@with_lock
@torch.no_grad()
def state_values(policy: Any, observations: np.ndarray) -> np.ndarray:
    policy.model({SampleBatch.OBS: torch.from_numpy(observations)})
    values: np.ndarray = policy.model.value_function().numpy()
    return values


def _mlp_of(model: Any) -> Mlp | None:
    """Leaves out DQN, whose batches hold the action values and not only their order."""
    if hasattr(model, "get_q_value_distributions") or len(model.obs_space.shape or ()) != 1:
        return None
    network = model.action_model if isinstance(model, SACTorchModel) else model
    if not isinstance(network, FullyConnectedNetwork) or network.free_log_std:
        return None
    parts = [each for part in internals.actor_layers(network) for each in part.modules()]
    layers = dense_layers(each for each in parts if not list(each.children()))
    return Mlp(layers, None, getattr(model, "masked_value", None)) if layers else None


def head_of(policy: Any) -> Head:
    """Returns what a model's outputs mean, or raises ``CannotExport``."""
    if not (is_stock(type(policy)) and isinstance(getattr(policy, "model", None), torch.nn.Module)):
        raise refusal("it is not one of the built-in torch policies")
    exploration, config = policy.exploration, policy.config
    name = type(exploration).__name__ if is_stock(type(exploration)) else None
    if hasattr(policy.model, "get_q_value_distributions"):
        if name != "EpsilonGreedy" or config["noisy"]:
            raise refusal("it does not explore by epsilon-greedy alone")
        return "q_values"
    if name != "StochasticSampling" or exploration.random_timesteps:
        raise refusal(f"it explores by {type(exploration).__name__}, or at random to begin with")
    if config["model"].get("custom_action_dist") or config.get("_use_beta_distribution"):
        raise refusal("its actions do not come from one of RLlib's default distributions")
    is_squashed = isinstance(policy.model, SACTorchModel) and config["normalize_actions"]
    return "squashed_mean" if is_squashed else "default"


def preprocessing(shown_as: ObservationFormat, connectors: Any) -> list[Step]:
    """Returns steps that do what the preprocessors do, as has been seen on a sample."""
    steps, layout = list(shown_as.steps), shown_as.converted
    preprocessors = list(map(internals.preprocessor_of, connectors[ObsPreprocessorConnector]))
    if layout.is_nested or layout.leaves[0].is_categorical:
        steps.append(
            Convert.of(
                layout.leaves, [["from_zero"] * leaf.is_categorical for leaf in layout.leaves]
            )
        )
        steps.append(shown_as.flatten_step(is_sorted=False))
    space = copy.deepcopy(shown_as.layout.space)
    space.seed(0)
    row = shown_as.layout.batch(space.sample())
    ours = functools.reduce(lambda batch, step: step(batch), steps, row)[0][0]
    theirs = functools.reduce(
        lambda value, p: p.transform(value), preprocessors, shown_as.value(row)
    )
    if np.shape(theirs) != ours.shape or not np.allclose(ours, theirs):
        raise refusal("RLlib preprocesses an observation of this shape as if it came from Atari")
    return steps
