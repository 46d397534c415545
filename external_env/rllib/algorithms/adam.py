"""Takes Adam's steps with torch's fused kernel."""

from typing import Any

import torch

_HAS_KERNEL = torch.__version__ >= "2.4"


def step_quickly(optimizer: Any) -> None:
    """The optimizer's settings stay as they were, since checkpoints hold them."""
    groups = [
        group
        for group in optimizer.param_groups
        if _HAS_KERNEL
        and type(optimizer) is torch.optim.Adam
        and (group["fused"], group["foreach"]) == (None, None)
        and group["params"][0].is_cpu
        and type(group["eps"]) is float  # Early releases of RLlib restore settings as tensors.
    ]
    for group in groups:
        group["fused"] = True
    try:
        optimizer.step()
    finally:
        for group in groups:
            group["fused"] = None
