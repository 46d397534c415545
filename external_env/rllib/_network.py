"""A default module's network as a function of arrays, and a draw from its logits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns

from external_env.rllib._plain import stock_name

Network = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[type, Network] = {
    torch.nn.Tanh: np.tanh,
    torch.nn.ReLU: functools.partial(np.maximum, np.float32(0)),
}


def network_of(module: Any) -> Network:
    """From observations to distribution inputs. It sees changes of the weights made in place.

    A plain MLP runs in NumPy, on torch's own memory: for one row, that takes a third of the time.
    """
    encoder = getattr(module.encoder, "actor_encoder", None) or module.encoder
    encoder = getattr(encoder, "encoder", encoder)
    names = stock_name(encoder), stock_name(module.pi)
    if names != ("TorchMLPEncoder", "TorchMLPHead") or getattr(module.pi, "clip_log_std", False):
        return functools.partial(_in_torch, module)
    layers = [layer for part in (encoder, module.pi) for layer in part.net.mlp]
    if not {type(layer) for layer in layers} <= {torch.nn.Linear, *_ACTIVATIONS}:
        return functools.partial(_in_torch, module)
    functions = [_ACTIVATIONS.get(type(layer)) or _linear(layer) for layer in layers]

    def forward(values: np.ndarray) -> np.ndarray:
        for function in functions:
            values = function(values)
        return values

    return forward


def draw_categorical(logits: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """The race that ``torch.multinomial`` runs, on the same random numbers; and each logp."""
    drawn = (logits - np.log(torch.empty(logits.shape).exponential_().numpy())).argmax(1)
    totals = np.logaddexp.reduce(logits, 1)
    rows = zip(logits.tolist(), drawn.tolist(), totals.tolist(), strict=True)
    logps = [row[i] - total for row, i, total in rows]
    if math.isnan(sum(logps)):
        raise ValueError("the network's output holds NaN")
    return drawn, logps


def _linear(layer: torch.nn.Linear) -> Network:
    weight = layer.weight.detach().numpy().T
    bias = np.float32(0) if layer.bias is None else layer.bias.detach().numpy()
    return lambda values: values.dot(weight) + bias


def _in_torch(module: Any, observations: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        outputs = module._forward({Columns.OBS: torch.from_numpy(observations)})
    return np.asarray(outputs[Columns.ACTION_DIST_INPUTS].numpy())
