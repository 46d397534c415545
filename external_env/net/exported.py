"""An exported policy on the wire."""

import hashlib
from typing import Any, Literal

import msgspec
import numpy as np

from external_env.core.runner import ExportedPolicy, Normalise


class _Tensor(msgspec.Struct):
    dtype: Literal["float16", "float32", "float64", "int64", "bool"]
    shape: list[int]
    data: bytes

    @classmethod
    def of(cls, value: Any) -> "_Tensor":
        array = np.asarray(value)
        return cls(array.dtype.name, list(array.shape), array.tobytes())  # type: ignore[arg-type]

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()


class _Normalise(msgspec.Struct):
    mean: _Tensor
    deviation: _Tensor
    clip: float | None


class _Policy(msgspec.Struct):
    version: int
    graph: bytes
    weights: dict[str, _Tensor]
    preprocessing: list[Literal["flatten"] | _Normalise]
    head: Literal["categorical", "gaussian", "q_values"]
    explore: bool
    epsilon: float
    normalize_actions: bool
    clip_actions: bool


def graph_hash(graph: bytes) -> str:
    return hashlib.sha256(graph).hexdigest()


def to_wire(policy: ExportedPolicy, known_hash: str) -> Any:
    fields: dict[str, Any] = vars(policy) | {
        "graph": b"" if graph_hash(policy.graph) == known_hash else policy.graph,
        "weights": {name: _Tensor.of(array) for name, array in policy.weights.items()},
        "preprocessing": [
            step
            if isinstance(step, str)
            else _Normalise(_Tensor.of(step.mean), _Tensor.of(step.deviation), step.clip)
            for step in policy.preprocessing
        ],
    }
    return _Policy(**fields)


def from_wire(result: Any, known_graph: bytes) -> ExportedPolicy:
    policy = msgspec.convert(result, _Policy)
    fields: dict[str, Any] = msgspec.structs.asdict(policy) | {
        "graph": policy.graph or known_graph,
        "weights": {name: tensor.array() for name, tensor in policy.weights.items()},
        "preprocessing": [
            step
            if isinstance(step, str)
            else Normalise(step.mean.array(), step.deviation.array(), step.clip)
            for step in policy.preprocessing
        ],
    }
    return ExportedPolicy(**fields)
