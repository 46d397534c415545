"""Exports a worker's policies and preprocessing, for clients with local inference."""

from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.networks import Onnx
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env.rllib.runners.formats import is_stock
from external_env.rllib.runners.old_stack.acting import ActingPolicies, new_instance
from external_env.rllib.runners.old_stack.default_models import (
    PLAIN_CONNECTORS,
    PolicyNetwork,
    head_of,
    preprocessing,
)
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
_KNOWN_CONNECTORS = PLAIN_CONNECTORS | {
    "ClipRewardAgentConnector",
    "MeanStdObservationFilterAgentConnector",
    "ConcurrentMeanStdObservationFilterAgentConnector",
}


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
        head_of(policy)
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
        steps = preprocessing(formats.observation, connectors)
        steps += [normalize_step(c.filter) for c in connectors.connectors if hasattr(c, "filter")]
        schedule = getattr(policy.exploration, "epsilon_schedule", lambda _: 0)
        return ExportedActor(
            steps,
            msgspec.structs.replace(
                self._graphs[policy_id], weights=weights_of(PolicyNetwork(policy))
            ),
            head_of(policy),
            formats.action.forms,
            bool(config.normalize_actions),
            bool(config.clip_actions),
            bool(config.explore),
            float(schedule(policy.global_timestep)),
            int(policy.num_grad_updates),
        )
