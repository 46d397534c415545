"""What exporting a policy takes on either API stack: ONNX graphs, and a policy for each agent."""

import inspect
import io
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from ray.rllib.utils.numpy import SMALL_NUMBER

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.networks import Onnx, input_names
from external_env._inference.preprocessing import Normalize
from external_env._messages import describe
from external_env._spaces.layout import Batch
from external_env._spaces.spaces import Agent, Spaces
from external_env.errors import CannotExport

# A policy_mapping_fn is asked so many times, to see whether it gives one answer.
_MAPPING_TRIALS = 20


def refusal(reason: str) -> CannotExport:
    return CannotExport(
        f"The policy cannot run outside RLlib, because {reason}. "
        'Use inference_mode="remote" in a client, or evaluate and serve the checkpoint itself.'
    )


def export_by_agent(
    spaces: Spaces,
    version: int,
    key_of: Callable[[Agent], Hashable],
    export: Callable[[Agent], ExportedActor],
) -> ExportedPolicy:
    """Exports one actor for all agents that have the same spaces and the same key."""
    places: dict[Hashable, int] = {}
    policy = ExportedPolicy(version, [], [])
    for agent, layouts in spaces.layouts.items():
        place = places.setdefault((layouts, key_of(agent)), len(places))
        if place == len(policy.actors):
            policy.actors.append(export(agent))
        policy.actor_of_agent.append(place)
    return policy


def fixed_policy_of(agent: Agent, choose: Callable[[], str]) -> str:
    """Returns an agent's policy, if ``policy_mapping_fn`` picks it without an episode."""
    try:
        chosen = {choose() for _ in range(_MAPPING_TRIALS)}
    except Exception as error:
        raise refusal(f"policy_mapping_fn needs the episode ({describe(error)})") from error
    if len(chosen) > 1:
        raise refusal(f"policy_mapping_fn gives agent {agent!r} different policies")
    return chosen.pop()


def normalize_step(mean_std_filter: Any) -> Normalize:
    """Copies the present statistics of RLlib's filter."""
    stats = mean_std_filter.running_stats
    if not hasattr(stats, "mean"):
        raise refusal("a MeanStdFilter works on its nested observations")
    return Normalize(
        np.array(stats.mean if mean_std_filter.demean else 0.0),
        np.array(stats.std + SMALL_NUMBER if mean_std_filter.destd else 1.0),
        mean_std_filter.clip,
    )


def weights_of(network: torch.nn.Module) -> dict[str, np.ndarray]:
    return {name: each.cpu().numpy().copy() for name, each in network.state_dict().items()}


def trace(network: torch.nn.Module, input_shape: tuple[int, ...], initial_state: Batch) -> Onnx:
    """Returns a graph that has been seen to compute what the network does.

    Args:
        network: A copy that nobody else uses. It takes inputs and states, and returns a tuple.
    """
    network = network.cpu().eval()
    problem: Exception | None = None
    # A network may fix its batch size while it is traced. Clients then run it row by row.
    for is_for_one_row in False, True:
        try:
            graph = _trace(network, _example(input_shape, initial_state, 1), is_for_one_row)
            traced = Onnx(graph, weights_of(network), initial_state, is_for_one_row)
            _require_agreement(network, traced, _example(input_shape, initial_state, 3))
        except CannotExport:
            raise
        except Exception as error:
            problem = error
        else:
            return traced
    assert problem is not None
    raise refusal(f"tracing it raised {describe(problem)[:300]}") from problem


def _example(input_shape: tuple[int, ...], initial_state: Batch, rows: int) -> Batch:
    rng = np.random.default_rng(0)
    shapes = [input_shape, *(state.shape[1:] for state in initial_state)]
    return [rng.uniform(-1, 1, (rows, *shape)).astype(np.float32) for shape in shapes]


def _trace(network: torch.nn.Module, example: Batch, is_for_one_row: bool) -> bytes:
    names = input_names(len(example) - 1)
    # The newer exporter takes many seconds, and another package.
    has_newer = "dynamo" in inspect.signature(torch.onnx.export).parameters
    options: dict[str, Any] = {"dynamo": False} if has_newer else {}
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The comparison afterwards finds what they warn of.
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, example)),
            file,
            input_names=names,
            dynamic_axes={} if is_for_one_row else {name: {0: "rows"} for name in names},
            # The weights are inputs, so that a new version costs only a copy.
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,  # Or torch merges weights that are equal for now.
            **options,
        )
    return bytes(file.getvalue())


def _require_agreement(network: torch.nn.Module, traced: Onnx, example: Batch) -> None:
    outputs, state = traced(example[0], example[1:])
    with torch.no_grad():
        expected = network(*map(torch.from_numpy, example))
    for ours, theirs in zip([outputs, *state], expected, strict=True):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-3, equal_nan=True):
            raise ValueError("the graph computes other outputs than the network")
