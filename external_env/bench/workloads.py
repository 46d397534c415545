"""The workloads that the benchmark measures."""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np

OURS = ("in-process", "rollout-worker", "remote", "local", "recorded")
REFERENCES = ("stock", "bare", "bare-numpy", "least-server", "uncrowded")
PEERS = ("2.38 in-process", "2.38 remote", "2.38 local")
PEER_RAY = "2.38.0"
_SERVED = ("in-process", "remote", "local")
_USUAL = (*_SERVED, "stock", "bare")
_IN_PROCESS = ("in-process", "stock", "bare")


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    """The number of steps in one iteration."""
    episodes: int = 1
    """Stepped together. Over the network, they are shared out among the client processes."""
    clients: int = 1
    idle_episodes: int = 0
    """Open besides, for every back end but ``uncrowded``, which is otherwise ``in-process``."""
    task: Literal["cartpole", "dict", "images", "free", "agents"] = "cartpole"
    agents: int = 0
    variant: Literal["plain", "callback", "lstm"] = "plain"
    algo: Literal["ppo", "dqn"] = "ppo"
    hiddens: tuple[int, ...] = (256, 256)
    backends: tuple[str, ...] = _USUAL

    def make_env(self) -> Any:
        if self.task == "dict":
            return _InParts(gym.make("CartPole-v1"))
        if self.task == "agents":
            return _Crowd(self.agents)
        return {"images": _Images, "free": _Free}.get(self.task, _cartpole)()


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "cartpole-1", 2000, backends=(*_USUAL, "bare-numpy", "least-server", "recorded", *PEERS)
        ),
        Workload("cartpole-8", 4000, 8),
        Workload("cartpole-64", 12_800, 64, backends=(*_USUAL, "recorded")),
        Workload("cartpole-512", 51_200, 512),
        Workload(
            "10000-open", 12_800, 64, idle_episodes=9936, backends=("in-process", "uncrowded")
        ),
        Workload(
            "16-clients", 6400, 16, 16, backends=("remote", "local", "least-server", "2.38 remote")
        ),
        Workload("dqn", 2000, algo="dqn", backends=("in-process", "stock")),
        Workload("dict", 2000, task="dict", backends=("in-process", "stock")),
        Workload("4-agents", 1000, task="agents", agents=4),
        Workload("100-agents", 200, task="agents", agents=100, backends=("in-process", "bare")),
        Workload("free", 2000, task="free", backends=(*_IN_PROCESS, "rollout-worker")),
        Workload("callback", 2000, task="free", variant="callback", backends=_IN_PROCESS),
        Workload("lstm", 1000, task="free", variant="lstm", backends=_IN_PROCESS),
        Workload("images", 800, 8, task="images", backends=(*_USUAL, "recorded")),
        Workload("large-policy", 1600, 16, 16, hiddens=(2048,) * 3, backends=_SERVED),
    )
}


def _cartpole() -> gym.Env[Any, Any]:
    return gym.make("CartPole-v1")


class _InParts(gym.ObservationWrapper):
    """CartPole's observation as a Dict, with a Discrete part."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        pair = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(cart=pair, pole=pair, side=gym.spaces.Discrete(2))

    def observation(self, observation: np.ndarray) -> dict[str, Any]:
        return {"cart": observation[:2], "pole": observation[2:], "side": int(observation[0] > 0)}


class _Free(gym.Env[Any, Any]):
    """Episodes of 25 steps, which cost next to nothing."""

    observation_space = gym.spaces.Box(-1, 1, (4,), np.float32)
    action_space: gym.Space[Any] = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t = 0
        return self._for_all(np.zeros(4, np.float32)), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._t += 1
        observation = np.full(4, self._t / 25, np.float32)
        return self._for_all(observation), self._for_all(1.0), self._t >= 25, False, {}

    def _for_all(self, value: Any) -> Any:
        return value


class _Crowd(_Free):
    """Every agent acts on every step."""

    def __init__(self, count: int) -> None:
        self.agents = [f"agent {number}" for number in range(count)]

    def _for_all(self, value: Any) -> Any:
        return dict.fromkeys(self.agents, value)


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
