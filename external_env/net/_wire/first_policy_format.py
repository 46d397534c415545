"""The format in which the first release sent a policy. Its clients and servers still speak it."""

import hashlib
from typing import Any, Literal

import msgspec
from gymnasium import spaces

from external_env._inference.actor import ExportedActor, ExportedPolicy, Tensor
from external_env._inference.networks import Onnx
from external_env._inference.preprocessing import Flatten, Normalize
from external_env._spaces.layout import Leaf
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env.errors import CannotExport


class _Normalise(msgspec.Struct):
    mean: Tensor
    deviation: Tensor
    clip: float | None


class _Policy(msgspec.Struct):
    version: int
    graph: bytes
    """ONNX for a batch of one. It is empty if the client has it already."""
    weights: dict[str, Tensor]
    preprocessing: list[Literal["flatten"] | _Normalise]
    head: Literal["categorical", "gaussian", "q_values"]
    explore: bool
    epsilon: float
    normalize_actions: bool
    clip_actions: bool


def to_wire(policy: ExportedPolicy, described: Spaces, known_hash: str) -> Any:
    """Takes a policy that was exported ``for_one_row``."""
    actor, layouts = policy.actors[0], next(iter(described.layouts.values()))
    network, action = actor.network, layouts.action.leaves[0]
    flatten = Flatten.of(layouts.observation.leaves, layouts.observation.sorted_order())
    assert isinstance(network, Onnx)
    if (
        described.is_multi_agent
        or network.initial_state
        or actor.head not in ("default", "q_values")
        or layouts.action.is_nested
        or not (isinstance(action.space, spaces.Discrete) or _is_vector(action))
        or any(leaf.is_categorical and leaf.low.any() for leaf in layouts.observation.leaves)
        or not all(isinstance(step, Normalize) or step == flatten for step in actor.preprocessing)
    ):
        raise CannotExport(
            "This policy needs a newer client. Upgrade external-env there, or use "
            'inference_mode="remote".'
        )
    is_unsquashed = actor.normalize_actions and action.is_bounded
    return _Policy(
        policy.version,
        b"" if hashlib.sha256(network.graph).hexdigest() == known_hash else network.graph,
        {name: Tensor.of(array) for name, array in network.weights.items()},
        [
            _Normalise(Tensor.of(step.mean), Tensor.of(step.deviation), step.clip)
            if isinstance(step, Normalize)
            else "flatten"
            for step in actor.preprocessing
        ],
        "q_values"
        if actor.head == "q_values"
        else "gaussian"
        if _is_vector(action)
        else "categorical",
        actor.explore,
        actor.epsilon,
        normalize_actions=is_unsquashed,
        clip_actions=actor.normalize_actions or actor.clip_actions,
    )


def from_wire(result: Any, described: Spaces) -> ExportedPolicy:
    policy, layout = msgspec.convert(result, _Policy), described.layouts[ONLY_AGENT].observation
    weights = {name: tensor.array() for name, tensor in policy.weights.items()}
    actor = ExportedActor(
        [
            Flatten.of(layout.leaves, layout.sorted_order())
            if isinstance(step, str)
            else Normalize(step.mean.array(), step.deviation.array(), step.clip)
            for step in policy.preprocessing
        ],
        Onnx(policy.graph, weights, is_for_one_row=True),
        "q_values" if policy.head == "q_values" else "default",
        ["same"],
        policy.normalize_actions,
        policy.clip_actions,
        policy.explore,
        policy.epsilon,
        policy.version,
    )
    return ExportedPolicy(policy.version, [actor], [0])


def _is_vector(leaf: Leaf) -> bool:
    return leaf.is_continuous and len(leaf.shape) == 1
