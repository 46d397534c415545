"""Sets Adam's momentum, and takes its steps with torch's fused kernel."""

from collections.abc import Iterable
from typing import Any

import torch

USUAL_MOMENTUM = 0.9
_HAS_KERNEL = torch.__version__ >= "2.4"


def set_momentum(optimizers: Iterable[Any], config: Any) -> None:
    """RLlib has no setting for it. Optimizers of other kinds are left as they are."""
    for group in (group for each in optimizers for group in each.param_groups):
        if "betas" in group:
            group["betas"] = config.get("adam_beta1", USUAL_MOMENTUM), group["betas"][1]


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
