"""Runs RLlib's default modules in NumPy, which is several times as fast as torch on a few rows.

The arrays are torch's own, so they follow every update of the weights.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from external_env._inference.networks import Mlp, Network
from external_env._spaces.layout import Batch
from external_env.rllib.runners.dense import array_of, dense_layers
from external_env.rllib.runners.new_stack.default_modules import (
    TorchNetwork,
    is_default,
    scale_of,
    stock_name,
)


def network_of(module: Any) -> Network:
    """Returns the fastest form of a module. It takes observations that are not yet scaled."""
    network, scale = mlp_of(module) or _recurrent_network_of(module), scale_of(module)
    if network is None:
        return TorchNetwork(module).in_numpy
    return scale.before(network) if scale else network


def mlp_of(module: Any) -> Mlp | None:
    """Returns a default module's network if it is a simple MLP. It takes scaled observations."""
    encoders = _encoders_of(module)
    if not encoders or stock_name(encoders[0]) != "TorchMLPEncoder":
        return None
    return _with_head(module, encoders[0].net.mlp, getattr(module, "masked_value", None))


@dataclass(frozen=True)
class _Lstm:
    """An encoder. Its two states have an axis for the rows, and then one for the layers."""

    tokenizer: Mlp
    layers: list[list[np.ndarray]]

    def __call__(
        self, inputs: np.ndarray, cells: np.ndarray, hidden: np.ndarray
    ) -> tuple[np.ndarray, Batch]:
        values, _ = self.tokenizer(inputs, [])
        next_cells, next_hidden = np.empty_like(cells), np.empty_like(hidden)
        size = cells.shape[2]
        for i, (of_inputs, of_hidden, *biases) in enumerate(self.layers):
            sums = values.dot(of_inputs.T) + hidden[:, i].dot(of_hidden.T)
            for bias in biases:
                sums += bias
            # torch's order is the input gate, the forget gate, the new values and the output gate.
            gates = 0.5 + 0.5 * np.tanh(0.5 * sums)
            new = gates[:, :size] * np.tanh(sums[:, 2 * size : 3 * size])
            next_cells[:, i] = cell = gates[:, size : 2 * size] * cells[:, i] + new
            next_hidden[:, i] = values = gates[:, 3 * size :] * np.tanh(cell)
        return values, [next_cells, next_hidden]


@dataclass(frozen=True)
class _RecurrentNetwork:
    """The first encoder is the actor's. A critic's runs too, since the learner needs its state."""

    encoders: list[_Lstm]
    head: Mlp

    def __call__(self, inputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
        results = [each(inputs, *state[2 * i : 2 * i + 2]) for i, each in enumerate(self.encoders)]
        return self.head(results[0][0], [part for _, own in results for part in own])


def _recurrent_network_of(module: Any) -> Network | None:
    encoders = list(map(_lstm_of, _encoders_of(module)))
    if not encoders or hasattr(module, "masked_value") or (head := _with_head(module, ())) is None:
        return None
    return None if None in encoders else _RecurrentNetwork(list(filter(None, encoders)), head)


def _lstm_of(encoder: Any) -> _Lstm | None:
    if stock_name(encoder) != "TorchLSTMEncoder" or not encoder.lstm.batch_first:
        return None
    tokenizer = encoder.tokenizer
    if tokenizer is not None and stock_name(tokenizer) != "TorchMLPEncoder":
        return None
    if (layers := dense_layers(() if tokenizer is None else tokenizer.net.mlp)) is None:
        return None
    return _Lstm(Mlp(layers), [list(map(array_of, each)) for each in encoder.lstm.all_weights])


def _encoders_of(module: Any) -> list[Any]:
    """Returns the actor's encoder and then perhaps the critic's, or none for an unknown module."""
    if not is_default(module) or getattr(module, "num_atoms", 1) > 1:
        return []
    encoder = _first_of(module, "pi_encoder", "encoder", "_encoder")
    parts = [getattr(encoder, n, None) for n in ("encoder", "actor_encoder", "critic_encoder")]
    return [each for each in parts if each is not None] or [encoder]


def _with_head(
    module: Any, before: Iterable[torch.nn.Module], masked_value: float | None = None
) -> Mlp | None:
    # DQN's advantages rank the actions just as its action values do.
    head = _first_of(module, "af", "pi", "_pi_head")
    if stock_name(head) != "TorchMLPHead":
        return None
    if (layers := dense_layers([*before, *head.net.mlp])) is None:
        return None
    limit = float(head.log_std_clip_param_const) if head.clip_log_std else None
    return Mlp(layers, limit, masked_value)


def _first_of(owner: Any, *names: str) -> Any:
    return next((each for name in names if (each := getattr(owner, name, None)) is not None), None)
