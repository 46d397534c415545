"""Views torch's dense layers as NumPy's."""

from collections.abc import Iterable

import numpy as np
import torch

from external_env._inference.networks import Activation, Dense

_ACTIVATIONS: dict[type, Activation] = {
    torch.nn.Tanh: "tanh",
    torch.nn.ReLU: "relu",
    torch.nn.SiLU: "swish",
}


def dense_layers(modules: Iterable[torch.nn.Module]) -> list[Dense] | None:
    """Returns ``None`` unless all are linear layers, each with at most one known activation."""
    layers: list[Dense] = []
    for each in modules:
        if type(each) is torch.nn.Linear and each.weight.dtype == torch.float32:
            bias = torch.zeros(each.out_features) if each.bias is None else each.bias
            layers.append(Dense(array_of(each.weight).T, array_of(bias)[None]))
        elif type(each) in _ACTIVATIONS and layers and layers[-1].activation == "linear":
            layers[-1].activation = _ACTIVATIONS[type(each)]
        else:
            return None
    return layers


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """On the CPU, the array shares the tensor's memory."""
    return tensor.detach().cpu().numpy()
