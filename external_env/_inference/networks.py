"""A policy's network: a multilayer perceptron in NumPy, or any other as an ONNX graph."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from external_env._spaces.layout import Batch, join

Network = Callable[[np.ndarray, Batch], tuple[np.ndarray, Batch]]
"""Takes the inputs and the recurrent state, if any. Returns the outputs and the next state."""

Activation = Literal["linear", "tanh", "relu", "swish"]

_ZERO = np.float32(0)


class Dense(Struct):
    """One layer. ``weight`` has a row for each input, and ``bias`` has one row."""

    weight: np.ndarray
    bias: np.ndarray
    activation: Activation = "linear"


class Mlp(Struct, tag=True):
    """For a few rows, NumPy runs this in a third of the time that torch takes."""

    layers: list[Dense]
    log_deviation_limit: float | None = None
    """Clips the second half of the outputs."""
    masked_value: float | None = None
    """If set, the inputs begin with an action mask, and the actions that it rules out get this."""

    def __call__(self, inputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
        values = inputs
        for layer in self.layers:
            values = values.dot(layer.weight)
            values += layer.bias
            if layer.activation == "tanh":
                np.tanh(values, values)
            elif layer.activation == "relu":
                np.maximum(values, _ZERO, out=values)
            elif layer.activation == "swish":
                values *= 0.5 + 0.5 * np.tanh(values / 2)
        if (limit := self.log_deviation_limit) is not None:
            second_half = values[:, values.shape[1] // 2 :]
            np.minimum(np.maximum(second_half, -limit), limit, out=second_half)
        if self.masked_value is not None:
            values[inputs[:, : values.shape[1]] == 0] = self.masked_value
        return values, state


class Onnx(Struct, tag=True):
    """A graph whose inputs are ``obs``, then the recurrent state, and then the weights."""

    graph: bytes
    weights: dict[str, np.ndarray]
    initial_state: list[np.ndarray] = []
    is_for_one_row: bool = False

    def __call__(self, inputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
        arrays = [inputs, *state]
        if self.is_for_one_row:
            rows = [[each[i : i + 1] for each in arrays] for i in range(len(inputs))]
            outputs, *state = join([self._run(row) for row in rows])
        else:
            outputs, *state = self._run(arrays)
        return outputs, state

    def _run(self, arrays: Batch) -> Batch:
        session, names = session_of(self.graph)
        given = self.weights | dict(zip(input_names(len(arrays) - 1), arrays, strict=True))
        outputs: Batch = session.run(None, {name: given[name] for name in names})
        return outputs


def input_names(num_states: int) -> list[str]:
    return ["obs", *(f"state_in_{i}" for i in range(num_states))]


@functools.lru_cache(maxsize=32)
def session_of(graph: bytes) -> tuple[Any, list[str]]:
    """New weights come with the same graph, and so keep their session."""
    import onnxruntime  # Only now, since a plain network needs none.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return session, [each.name for each in session.get_inputs()]
