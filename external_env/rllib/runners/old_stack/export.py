"""Exports a worker's policies and preprocessing, for clients with local inference."""

import copy
import functools
from typing import Any

import msgspec
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values
from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.distributions import Head
from external_env._inference.networks import Onnx
from external_env._inference.preprocessing import Convert, ObservationFormat, Step
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env.rllib import internals
from external_env.rllib.runners.formats import is_stock
from external_env.rllib.runners.old_stack.acting import ActingPolicies, new_instance
from external_env.rllib.runners.sampling import Sampling
from external_env.rllib.runners.tracing import (
    export_by_agent,
    fixed_policy_of,
    normalize_step,
    refusal,
    trace,
    weights_of,
)

# With these, a model takes more than an observation and its own last state.
_NOT_EXPORTED = ("use_attention", "lstm_use_prev_action", "lstm_use_prev_reward")
_KNOWN_CONNECTORS = {
    *("ClipRewardAgentConnector", "ObsPreprocessorConnector", "StateBufferConnector"),
    *("ViewRequirementAgentConnector", "MeanStdObservationFilterAgentConnector"),
    *("ConcurrentMeanStdObservationFilterAgentConnector", "ConvertToNumpyConnector"),
    *("NormalizeActionsConnector", "ClipActionsConnector", "ImmutableActionsConnector"),
}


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


class WorkerExporter:
    """Any thread may use it. Each policy is traced once, so a new version costs only a copy."""

    def __init__(self, worker: Any, sampling: Sampling, acting: ActingPolicies) -> None:
        self._worker, self._sampling, self._acting = worker, sampling, acting
        self._graphs: dict[str, Onnx] = {}

    def export(self) -> ExportedPolicy:
        policy_ids = {agent: self._policy_id(agent) for agent in self._sampling.spaces.layouts}
        for policy_id in set(policy_ids.values()) - self._graphs.keys():
            self._graphs[policy_id] = self._trace(policy_id)
        with self._acting.changing_weights:
            return export_by_agent(
                self._sampling.spaces,
                self._acting.version(),
                policy_ids.__getitem__,
                lambda agent: self._actor(agent, policy_ids[agent]),
            )

    def _policy_id(self, agent: Agent) -> str:
        if agent is ONLY_AGENT:
            return str(DEFAULT_POLICY_ID)
        worker = self._worker
        return fixed_policy_of(agent, lambda: worker.policy_mapping_fn(agent, None, worker=worker))

    def _trace(self, policy_id: str) -> Onnx:
        policy = self._worker.policy_map[policy_id]
        _head_of(policy)
        for connector in *policy.agent_connectors.connectors, *policy.action_connectors.connectors:
            if not (is_stock(type(connector)) and type(connector).__name__ in _KNOWN_CONNECTORS):
                raise refusal(f"it has the connector {type(connector).__name__}")
        model = policy.config["model"]
        for name in filter(model.get, _NOT_EXPORTED):
            raise refusal(f"its model has {name}, and only a plain LSTM's memory can be exported")
        if not isinstance(policy.observation_space, spaces.Box | spaces.MultiBinary):
            raise refusal("its model takes more than one flat observation")
        state = [np.array(each, np.float32)[None] for each in policy.get_initial_state()]
        return trace(PolicyNetwork(new_instance(policy)), policy.observation_space.shape, state)

    def _actor(self, agent: Agent, policy_id: str) -> ExportedActor:
        policy, config = self._acting[policy_id], self._sampling.config
        formats = self._sampling.formats[self._sampling.spaces.layouts[agent]]
        connectors = self._worker.policy_map[policy_id].agent_connectors
        steps = _preprocessing(formats.observation, connectors)
        steps += [normalize_step(c.filter) for c in connectors.connectors if hasattr(c, "filter")]
        schedule = getattr(policy.exploration, "epsilon_schedule", lambda _: 0)
        return ExportedActor(
            steps,
            msgspec.structs.replace(
                self._graphs[policy_id], weights=weights_of(PolicyNetwork(policy))
            ),
            _head_of(policy),
            formats.action.forms,
            bool(config.normalize_actions),
            bool(config.clip_actions),
            bool(config.explore),
            float(schedule(policy.global_timestep)),
            int(policy.num_grad_updates),
        )


def _head_of(policy: Any) -> Head:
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


def _preprocessing(shown_as: ObservationFormat, connectors: Any) -> list[Step]:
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
