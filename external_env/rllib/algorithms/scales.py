"""Running statistics that make learning independent of the user's units.

They are buffers of the network. So whatever carries weights carries them too: a sync with a runner,
a checkpoint, an exported file. And only a policy that is being trained has them changed.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from external_env._inference.networks import Network
from external_env._inference.preprocessing import Normalize

CLIP = 10.0
"""A scaled observation is clipped to so many standard deviations."""

# A deviation below this share of the mean is float32's rounding, not a signal.
_ROUNDING = 1e-6
_SMALLEST_DEVIATION = 1e-30
# Values change as the policy improves, so their scale follows about so many of the latest steps.
_VALUE_MEMORY = 10_000


class Scale(torch.nn.Module):
    """The mean and the standard deviation of each entry along the last axis."""

    count: torch.Tensor
    mean: torch.Tensor
    deviation: torch.Tensor
    factor: torch.Tensor
    """One over the deviation, or 0 for an entry that has never varied and so has taught nothing."""

    def __init__(self, size: int, memory: float = math.inf) -> None:
        super().__init__()
        self._memory = memory
        self.register_buffer("count", torch.zeros(1))
        for name in "mean", "deviation", "factor":
            self.register_buffer(name, torch.zeros(size))

    @torch.no_grad()
    def update(self, values: torch.Tensor) -> None:
        rows = values.reshape(-1, len(self.mean)).double()
        if len(rows):
            variance, mean = torch.var_mean(rows, 0, correction=0)
            self.merge(len(rows), mean.to(self.mean.device), variance.to(self.mean.device))

    @torch.no_grad()
    def merge(self, count: int, mean: torch.Tensor, variance: torch.Tensor) -> None:
        """Takes in the statistics of more rows."""
        total = min(self.count.item(), self._memory) + count
        share, shift = count / total, mean - self.mean
        own = self.deviation.double() ** 2
        self.deviation.copy_(torch.lerp(own + share * shift**2, variance, share).sqrt())
        self.mean.copy_(self.mean + share * shift)
        self.count.fill_(total)
        has_varied = self.deviation > _ROUNDING * self.mean.abs() + _SMALLEST_DEVIATION
        self.factor.copy_(torch.where(has_varied, 1 / self.deviation, 0))


class ObservationScale(Scale):
    """A network's first layer. An image has statistics for each channel, not for each pixel.

    Until the first update, it only clips. A reading that begins to vary late is faded in, because
    the weights that it meets have never been trained.

    Args:
        mask_size: So many leading entries are an action mask, whose zeros must stay zeros.
    """

    varied_count: torch.Tensor
    """For each entry, how many rows have come since it first varied."""

    def __init__(self, size: int, mask_size: int = 0) -> None:
        super().__init__(size)
        self.register_buffer("varied_count", torch.zeros(size))
        self._mask_size = mask_size
        self.factor.fill_(1)

    @classmethod
    def for_network(cls, network: Any, observation_space: Any) -> "ObservationScale | None":
        """Returns ``None`` unless the network takes one array."""
        if not (isinstance(observation_space, spaces.Box) and observation_space.shape):
            return None
        mask_size = int(network.action_space.n) if hasattr(network, "masked_value") else 0
        return cls(observation_space.shape[-1], mask_size)

    def merge(self, count: int, mean: torch.Tensor, variance: torch.Tensor) -> None:
        super().merge(count, mean, variance)
        self.varied_count += count * (self.factor > 0)
        self.factor *= self.varied_count / self.count
        self.mean[: self._mask_size], self.factor[: self._mask_size] = 0, 1

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        device = observations.device
        scaled = (observations - self.mean.to(device)) * self.factor.to(device)
        return scaled.clamp(-CLIP, CLIP).float()

    def before(self, network: Network) -> Network:
        """Returns a network in NumPy that scales its inputs first. It follows later updates."""
        mean, factor = self.mean.numpy(), self.factor.numpy()
        return lambda inputs, state: network(
            np.minimum(np.maximum((inputs - mean) * factor, -CLIP), CLIP), state
        )

    def as_step(self) -> Normalize:
        """Returns the present scale as a step of an exported policy."""
        return Normalize(self.mean.cpu().numpy().copy(), (1 / self.factor).cpu().numpy(), CLIP)


class ValueScale(Scale):
    """A critic's last layer, which turns standard scores into values in the rewards' own unit."""

    def __init__(self) -> None:
        super().__init__(1, _VALUE_MEMORY)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        # A copy, since V-trace updates the scale before the gradient is taken.
        return scores * self.deviation.to(scores.device, copy=True) + self.mean.to(scores.device)


class RewardScale(Scale):
    """Divides rewards by their typical size, for algorithms that learn action values.

    Nothing is subtracted, since that would reward or punish the end of an episode.

    Args:
        size: The root mean square that the rewards get. Zeros are left out of it, or a rare reward
            would become huge.
    """

    def __init__(self, size: float = 1.0) -> None:
        super().__init__(1)
        self._size = size

    @property
    def unit(self) -> float:
        """What the rewards are divided by."""
        return math.hypot(self.mean.item(), self.deviation.item()) / self._size or 1.0

    def forward(self, rewards: torch.Tensor) -> torch.Tensor:
        """Learns from the rewards, and returns them scaled."""
        self.update(rewards[rewards != 0])
        return rewards / self.unit
