"""Exports a runner's modules and preprocessing, for clients with local inference."""

import copy
import threading
from typing import Any

import msgspec
from gymnasium import spaces

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.networks import Mlp, Onnx
from external_env._spaces.spaces import Agent
from external_env.rllib import internals
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.new_stack import default_modules
from external_env.rllib.runners.new_stack.numpy_networks import mlp_of
from external_env.rllib.runners.sampling import Sampling
from external_env.rllib.runners.tracing import (
    export_by_agent,
    fixed_policy_of,
    normalize_step,
    refusal,
    trace,
    weights_of,
)


class Exporter:
    """Any thread may use it. Each module is traced once, so a new version costs only a copy."""

    def __init__(self, runner: Any, exploration: Exploration) -> None:
        self.changing_weights = threading.Lock()
        self._runner, self._exploration = runner, exploration
        self._graphs: dict[str | None, Onnx] = {}

    def export(self, sampling: Sampling) -> ExportedPolicy:
        found = default_modules.known_preprocessors(self._runner)
        if isinstance(found, str):
            raise refusal(found)
        module_ids = {agent: self._module_id(agent) for agent in sampling.spaces.layouts}
        for module_id in set(module_ids.values()):
            self._trace_if_needed(module_id)
        with self.changing_weights:
            return export_by_agent(
                sampling.spaces,
                internals.weights_version(self._runner),
                lambda agent: (module_ids[agent], agent if "MeanStdFilter" in found else None),
                lambda agent: self._actor(sampling, agent, module_ids[agent], found),
            )

    def _module_id(self, agent: Agent) -> str | None:
        config = self._runner.config
        if not config.is_multi_agent:
            return None
        return fixed_policy_of(agent, lambda: config.policy_mapping_fn(agent, None))

    def _module(self, module_id: str | None) -> Any:
        return self._runner.module if module_id is None else self._runner.module[module_id]

    def _trace_if_needed(self, module_id: str | None) -> None:
        module = self._module(module_id)
        if default_modules.head_of(module) is None:
            raise refusal(default_modules.UNKNOWN_DISTRIBUTION)
        if module_id in self._graphs or mlp_of(module) is not None:
            return
        if not isinstance(module.observation_space, spaces.Box):
            raise refusal("its module takes nested or discrete observations")
        with self.changing_weights:
            network = default_modules.TorchNetwork(copy.deepcopy(module))
        self._graphs[module_id] = trace(
            network, module.observation_space.shape, network.initial_state()
        )

    def _actor(
        self, sampling: Sampling, agent: Agent, module_id: str | None, found: dict[str, Any]
    ) -> ExportedActor:
        module, formats = self._module(module_id), sampling.formats[sampling.spaces.layouts[agent]]
        steps = list(formats.observation.steps)
        if "FlattenObservations" in found:
            steps.append(formats.observation.flatten_step(is_sorted=True))
        if "MeanStdFilter" in found:
            steps.append(normalize_step(internals.filter_of(found["MeanStdFilter"], agent)))
        network: Mlp | Onnx | None
        if (graph := self._graphs.get(module_id)) is None:
            network = copy.deepcopy(mlp_of(module))
            if (observation_scale := default_modules.scale_of(module)) is not None:
                steps.append(observation_scale.as_step())
        else:
            weights = weights_of(default_modules.TorchNetwork(module))
            network = msgspec.structs.replace(graph, weights=weights)
        head, scale = default_modules.head_of(module), formats.action
        assert network is not None
        assert head is not None
        return ExportedActor(
            steps,
            network,
            head,
            scale.forms,
            bool(scale.normalize),
            bool(scale.clip),
            bool(self._exploration.is_on),
            default_modules.epsilon_of(module, self._exploration.timestep),
            internals.weights_version(self._runner),
        )
