"""What is measured."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

OURS = ("in-process", "remote", "local")
REFERENCES = ("stock", "bare", "uncrowded")
PEERS = ("2.38 in-process", "2.38 remote", "2.38 local")
PEER_RAY = "2.38.0"
_USUAL = (*OURS, "stock", "bare")


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    """In one iteration."""
    episodes: int = 1
    """Stepped together. Over the network, they are shared out among the client processes."""
    clients: int = 1
    idle_episodes: int = 0
    """Open besides, for every back end but ``uncrowded``, which is otherwise ``in-process``."""
    has_images: bool = False
    hiddens: tuple[int, ...] = (256, 256)
    backends: tuple[str, ...] = _USUAL

    def make_env(self) -> gym.Env[Any, Any]:
        return _Images() if self.has_images else gym.make("CartPole-v1")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("cartpole-1", 2000, backends=(*_USUAL, *PEERS)),
        Workload("cartpole-8", 4000, 8),
        Workload("cartpole-64", 12_800, 64),
        Workload("cartpole-512", 51_200, 512),
        Workload(
            "10000-open", 12_800, 64, idle_episodes=9936, backends=("in-process", "uncrowded")
        ),
        Workload("16-clients", 6400, 16, 16, backends=("remote", "local", "2.38 remote")),
        Workload("images", 400, 8, has_images=True),
        Workload("large-policy", 1600, 16, 16, hiddens=(2048,) * 3, backends=OURS),
    )
}


class _Images(gym.Env[Any, Any]):
    """Four stacked 84x84 frames, which cost next to nothing to make."""

    observation_space = gym.spaces.Box(0, 1, (84, 84, 4), np.float32)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, config: Any = None) -> None:
        self._t = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t = 0
        return np.zeros((84, 84, 4), np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._t += 1
        return np.full((84, 84, 4), self._t / 50, np.float32), 1.0, self._t >= 50, False, {}
