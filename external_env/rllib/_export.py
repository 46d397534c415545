"""Exports a runner's module and preprocessing, for clients with local inference."""

import copy
import inspect
import io
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import SMALL_NUMBER

from external_env.core import values
from external_env.core.runner import ExportedPolicy, Normalise
from external_env.errors import CannotExport
from external_env.rllib._plain import added_connectors, stock_name

_Head = Literal["categorical", "gaussian", "q_values"]
_HEADS: dict[str, _Head] = {"TorchCategorical": "categorical", "TorchDiagGaussian": "gaussian"}


class _Network(torch.nn.Module):
    def __init__(self, module: Any, head: _Head) -> None:
        super().__init__()
        self.module, self._head = module, head

    def forward(self, obs: torch.Tensor) -> Any:
        if stock_name(self.module) == "DefaultDQNTorchRLModule" and self.module.num_atoms == 1:
            # The advantages rank the actions alike, and ONNX lacks the mean that duelling takes.
            return self.module.af(self.module.encoder({Columns.OBS: obs})["encoder_out"])
        if self._head == "q_values":
            return self.module.compute_q_values({Columns.OBS: obs})["qf_preds"]
        outputs = self.module._forward_exploration({Columns.OBS: obs})
        if Columns.ACTIONS in outputs:
            raise refusal("its module chooses actions by itself")
        return outputs[Columns.ACTION_DIST_INPUTS]


class Exporter:
    """The graph is traced once. It takes the weights as inputs, so a new version costs a copy."""

    def __init__(self, runner: Any, observation_space: Any) -> None:
        self._runner, module = runner, runner.module
        if module.is_stateful():
            raise refusal("it is recurrent")
        if added := added_connectors(runner._module_to_env):
            raise refusal(f"the connector {type(added[0]).__name__} changes its actions")
        if any(np.any(getattr(leaf, "start", 0)) for leaf in values.leaves(observation_space)):
            raise refusal("a discrete observation does not count from 0")
        self._head = _head_of(module)
        self.graph = b""

    def trace(self, module: Any) -> None:
        """``module`` is a copy that nobody else is using."""
        space = module.observation_space
        file: Any = io.BytesIO()
        # The newer exporter takes many seconds, and another package.
        choice = (
            {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
        )
        options: dict[str, Any] = {"export_params": False, "do_constant_folding": False, **choice}
        try:
            example = torch.zeros(1, *space.shape)
            torch.onnx.export(
                _Network(module.cpu(), self._head),
                (example,),
                file,
                input_names=["obs"],
                **options,
            )
        except CannotExport:
            raise
        except Exception as error:
            hint = ' (the server needs the extra "local")' if "onnx is not" in str(error) else ""
            raise refusal(f"tracing it raised {type(error).__name__}: {error}{hint}") from error
        self.graph = file.getvalue()

    def snapshot(self, explore: bool) -> ExportedPolicy:
        runner, module = self._runner, self._runner.module
        epsilon = 0.0
        if self._head == "q_values":
            schedule = copy.deepcopy(module.epsilon_schedule)
            schedule.update(runner._lifetime_steps)
            epsilon = float(schedule.get_current_value())
        return ExportedPolicy(
            version=int(runner._weights_seq_no),
            graph=self.graph,
            weights={f"module.{n}": w.cpu().numpy().copy() for n, w in module.state_dict().items()},
            preprocessing=list(_preprocessing(runner._env_to_module)),
            head=self._head,
            explore=bool(explore),
            epsilon=epsilon,
            normalize_actions=bool(runner.config.normalize_actions),
            clip_actions=bool(runner.config.clip_actions),
        )


def refusal(reason: str) -> CannotExport:
    return CannotExport(
        f'The policy cannot run in a client, because {reason}. Use inference_mode="remote".'
    )


def _head_of(module: Any) -> _Head:
    if hasattr(module, "epsilon_schedule"):
        return "q_values"
    try:
        distribution = module.get_exploration_action_dist_cls().__name__
    except ValueError:
        raise refusal("its module has no action distribution") from None
    if distribution not in _HEADS:
        raise refusal(f"its actions come from a {distribution}")
    return _HEADS[distribution]


def _preprocessing(pipeline: Any) -> Iterator[Literal["flatten"] | Normalise]:
    for connector in added_connectors(pipeline):
        name = stock_name(connector)
        if name == "FlattenObservations" and not getattr(connector, "_keys_to_remove", None):
            yield "flatten"
        elif name == "MeanStdFilter" and isinstance(connector.input_observation_space, spaces.Box):
            stats = connector._filters[None].running_stats if connector._filters else None
            yield Normalise(
                np.array(stats.mean if stats and connector.de_mean_to_zero else 0.0),
                np.array(stats.std + SMALL_NUMBER if stats and connector.de_std_to_one else 1.0),
                connector.clip_by_value,
            )
        else:
            raise refusal(f"the connector {type(connector).__name__} prepares its observations")
