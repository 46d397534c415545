"""Writes a policy's preprocessing, network and best action as one ONNX graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from gymnasium import spaces
from onnx import compose, helper, numpy_helper

from external_env._inference.action_scale import ActionScale
from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.distributions import Distribution, NumpyNoise
from external_env._inference.networks import Mlp, Onnx, input_names
from external_env._inference.preprocessing import Convert, Flatten, Normalize, resampled
from external_env._spaces.layout import Leaf
from external_env._spaces.spaces import Layouts, Spaces
from external_env.policy.onnx_file import (
    DISTRIBUTION,
    METADATA_KEY,
    leaf_names,
    metadata,
    prefix,
    with_digest,
)

_OPSET, _IR_VERSION = 17, 8


def to_model(spaces_: Spaces, policy: ExportedPolicy) -> bytes:
    graph = _Graph()
    layouts = dict(zip(policy.actor_of_agent, spaces_.layouts.values(), strict=True))
    for number, actor in enumerate(policy.actors):
        _add_policy(graph, prefix(number, len(policy.actors)), actor, layouts[number])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", graph.inputs, graph.outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", graph.opset)],
        ir_version=_IR_VERSION + (graph.opset > 18),
        producer_name="external-env",
    )
    helper.set_model_props(model, {METADATA_KEY: metadata(spaces_, policy)})
    return with_digest(model.SerializeToString())


class _Graph:
    """Collects nodes. A value is its name, and any other argument of an operator is a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.batch = "batch"
        """The name of the first dimension.

        Each policy has its own, since their sizes may differ.
        """
        self.opset, self._numbers = _OPSET, itertools.count()

    def name(self) -> str:
        return f"value_{next(self._numbers)}"

    def constant(self, value: Any, name: str | None = None) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name or self.name()))
        return str(self.constants[-1].name)

    def op(self, kind: str, *arguments: Any, result: str | None = None, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in arguments]
        self.nodes.append(helper.make_node(kind, names, [result or self.name()], **attributes))
        return str(self.nodes[-1].output[0])

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.op("Slice", value, *np.array([[start], [stop], [1]], np.int64))

    def clip(self, value: str, low: Any, high: Any) -> str:
        return self.op("Min", self.op("Max", value, low), high)

    def add_input(self, name: str, dtype: Any, shape: Sequence[int]) -> str:
        self.inputs.append(_described(name, dtype, [self.batch, *shape]))
        return name

    def add_output(self, name: str, value: str, dtype: Any, shape: Sequence[int | None]) -> None:
        self.op("Identity", value, result=name)
        self.outputs.append(_described(name, dtype, [self.batch, *shape]))


def _described(name: str, dtype: Any, shape: Sequence[Any] | None) -> Any:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def _add_policy(graph: _Graph, start: str, actor: ExportedActor, layouts: Layouts) -> None:
    leaves, graph.batch = layouts.observation.leaves, f"{start}batch"
    values = [
        graph.add_input(start + name, leaf.dtype, leaf.shape)
        for name, leaf in zip(leaf_names(layouts.observation), leaves, strict=True)
    ]
    flaw = _flaw(graph, values, leaves)
    for step in actor.preprocessing:
        if isinstance(step, Convert):
            values = list(
                map(
                    _convert,
                    [graph] * len(values),
                    values,
                    leaves,
                    step.operations,
                    step.starts,
                    step.counts,
                )
            )
        else:
            values = [
                _flatten(graph, step, values)
                if isinstance(step, Flatten)
                else _normalize(graph, step, values[0])
            ]
    inputs = graph.cast(values[0], np.float32)
    states = [
        graph.add_input(f"{start}state_in_{i}", np.float32, each.shape[1:])
        for i, each in enumerate(actor.initial_state)
    ]
    if isinstance(actor.network, Mlp):
        outputs = _mlp(graph, actor.network, inputs)
    else:
        outputs, *states = _traced(graph, actor.network, [inputs, *states])
    scale = actor.build(layouts.action, NumpyNoise(0)).scale
    spans = Distribution(scale, "default").spans()
    for i, (name, leaf) in enumerate(
        zip(leaf_names(layouts.action), layouts.action.leaves, strict=True)
    ):
        best = _best(graph, graph.columns(outputs, spans[i].start, spans[i].stop), scale, i, actor)
        best = best if flaw is None else _spoiled(graph, best, flaw, leaf)
        graph.add_output(
            start + name,
            graph.cast(graph.reshape(best, leaf.shape), leaf.dtype),
            leaf.dtype,
            leaf.shape,
        )
    for i, (state, initial) in enumerate(zip(states, actor.initial_state, strict=True)):
        graph.add_output(f"{start}state_out_{i}", state, np.float32, initial.shape[1:])
    outputs = outputs if flaw is None else graph.op("Add", outputs, flaw)
    graph.add_output(start + DISTRIBUTION, outputs, np.float32, [None])


def _flaw(graph: _Graph, values: list[str], leaves: Sequence[Leaf]) -> str | None:
    """Returns a column that is NaN where the observation holds NaN or infinity, and otherwise 0.

    Clipping, Relu and ArgMax would each turn such a row into an ordinary action.
    """
    zeros = [
        graph.cast(graph.reshape(graph.op("Sub", value, value), [-1]), np.float32)
        for value, leaf in zip(values, leaves, strict=True)
        if leaf.is_continuous
    ]
    if not zeros:
        return None
    return graph.op("ReduceSum", graph.op("Concat", *zeros, axis=1), np.array([1], np.int64))


def _spoiled(graph: _Graph, action: str, flaw: str, leaf: Leaf) -> str:
    """In a row with a flaw, the action is NaN, or else the integer below its lowest value."""
    if leaf.is_continuous:
        return graph.op("Add", action, graph.cast(flaw, float))
    if leaf.dtype.kind != "i" or (leaf.low == np.iinfo(leaf.dtype).min).any():
        return action
    below = leaf.low.ravel().astype(np.int64) - 1
    return graph.op("Where", graph.op("IsNaN", flaw), below, graph.cast(action, np.int64))


def _convert(
    graph: _Graph,
    value: str,
    leaf: Leaf,
    operations: Sequence[str],
    start: np.ndarray,
    counts: list[int],
) -> str:
    for operation in operations:
        if operation == "from_zero":
            value = graph.op("Sub", graph.cast(value, np.int64), start.astype(np.int64))
        elif operation == "one_hot":
            value = _flatten(graph, Flatten([0], [counts]), [value])
        elif operation == "resize":
            for axis in 1, 2:
                value = graph.op("Gather", value, resampled(leaf.shape[axis - 1]), axis=axis)
        elif operation == "flat":
            value = graph.reshape(value, [-1])
        else:
            value = graph.cast(value, np.float32)
            value = graph.op("Div", value, np.float32(255)) if operation == "unit" else value
    return value


def _flatten(graph: _Graph, step: Flatten, values: list[str]) -> str:
    parts = []
    for i in step.order:
        rows = graph.reshape(values[i], [-1])
        if not step.counts[i]:
            parts.append(rows)
        for place, count in enumerate(step.counts[i]):
            category = graph.columns(graph.cast(rows, np.int64), place, place + 1)
            wrapped = graph.op("Mod", category, np.int64(count))
            parts.append(graph.op("Equal", wrapped, np.arange(count, dtype=np.int64)))
    return graph.op("Concat", *(graph.cast(part, np.float32) for part in parts), axis=1)


def _normalize(graph: _Graph, step: Normalize, value: str) -> str:
    centred = graph.op("Sub", graph.cast(value, float), step.mean.astype(float))
    scaled = graph.op("Div", centred, step.deviation.astype(float))
    return graph.clip(scaled, -float(step.clip), float(step.clip)) if step.clip else scaled


def _mlp(graph: _Graph, network: Mlp, inputs: str) -> str:
    values = inputs
    for layer in network.layers:
        values = graph.op("Add", graph.op("MatMul", values, layer.weight), layer.bias)
        if layer.activation == "swish":
            values = graph.op("Mul", values, graph.op("Sigmoid", values))
        elif layer.activation != "linear":
            values = graph.op(layer.activation.capitalize(), values)
    width = network.layers[-1].bias.size
    if network.log_deviation_limit is not None:
        limits = np.where(np.arange(width) < width // 2, np.inf, network.log_deviation_limit)
        values = graph.clip(values, -limits.astype(np.float32), limits.astype(np.float32))
    if network.masked_value is not None:
        is_ruled_out = graph.op("Equal", graph.columns(inputs, 0, width), np.float32(0))
        values = graph.op("Where", is_ruled_out, np.float32(network.masked_value), values)
    return values


def _traced(graph: _Graph, network: Onnx, arguments: list[str]) -> list[str]:
    """Puts in a graph that torch has traced. One for a single row is run for each row in turn."""
    start = f"{graph.name()}/"
    model = compose.add_prefix(onnx.load_from_string(network.graph), start)
    graph.opset = max(each.version for each in model.opset_import if not each.domain)
    used = {each.name for each in model.graph.input}
    for name, weights in network.weights.items():
        if start + name in used:
            graph.constant(weights, start + name)
    graph.constants += model.graph.initializer
    inputs = [start + name for name in input_names(len(arguments) - 1)]
    outputs = [each.name for each in model.graph.output]
    if not network.is_for_one_row:
        for argument, name in zip(arguments, inputs, strict=True):
            graph.op("Identity", argument, result=name)
        graph.nodes += model.graph.node
        return outputs
    first_axis = graph.constant(np.zeros(1, np.int64))
    rows, results, stacked = ([graph.name() for _ in each] for each in (inputs, outputs, outputs))
    nodes = [
        *(
            helper.make_node("Unsqueeze", [a, first_axis], [b])
            for a, b in zip(rows, inputs, strict=True)
        ),
        *model.graph.node,
        *(
            helper.make_node("Squeeze", [a, first_axis], [b])
            for a, b in zip(outputs, results, strict=True)
        ),
    ]
    given, returned = (
        [_described(name, np.float32, None) for name in each] for each in (rows, results)
    )
    body = helper.make_graph(nodes, "one row", given, returned)
    graph.nodes.append(
        helper.make_node("Scan", arguments, stacked, body=body, num_scan_inputs=len(rows))
    )
    return stacked


def _best(
    graph: _Graph, outputs: str, scale: ActionScale, number: int, actor: ExportedActor
) -> str:
    """Returns one leaf of the best action, on the env's scale, as a row of float64 or int64."""
    leaf, space = scale.layout.leaves[number], scale.policy_leaves[number]
    if not isinstance(space, spaces.Box):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        ends = itertools.pairwise([0, *counts.cumsum()])
        picks = [graph.op("ArgMax", graph.columns(outputs, *span), axis=1) for span in ends]
        return graph.op(
            "Add", graph.op("Concat", *picks, axis=1), leaf.low.ravel().astype(np.int64)
        )
    mean = graph.columns(outputs, 0, leaf.size)
    mean = graph.cast(graph.op("Tanh", mean) if actor.head == "squashed_mean" else mean, float)
    zero, one = (
        scale.unsquash([np.full((1, *each.shape), at) for each in scale.policy_leaves])[
            number
        ].ravel()
        for at in (0.0, 1.0)
    )
    action = graph.op("Add", graph.op("Mul", mean, one - zero), zero)
    action = action if leaf.is_continuous else graph.op("Round", action)
    if scale.normalize or scale.clip or not leaf.is_continuous:
        action = graph.clip(
            action, *(bound.ravel().astype(float) for bound in (leaf.low, leaf.high))
        )
    return action
