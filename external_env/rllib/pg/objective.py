"""The arithmetic of PG, which both API stacks share."""

import numpy as np
import torch

RETURNS = "returns_to_go"


def returns_to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """For each step, the discounted sum of its own and all later rewards."""
    returns, total = np.empty(len(rewards), np.float32), 0.0
    for t in reversed(range(len(rewards))):
        returns[t] = total = float(rewards[t]) + gamma * total
    return returns


def policy_loss(logps: torch.Tensor, returns: torch.Tensor, *, standardize: bool) -> torch.Tensor:
    """Its gradient is minus the policy gradient. Both tensors hold real steps only."""
    if standardize:
        returns = (returns - returns.mean()) / (returns.std(correction=0) + 1e-6)
    return -(logps * returns).mean()
