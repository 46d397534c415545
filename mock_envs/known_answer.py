"""Envs whose returns and best actions can be worked out on paper."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


class MockEnv(gym.Env[Any, Any]):
    """A constant observation, two actions, and a reward of 1 for each of ``episode_length`` steps.

    With ``truncate=True`` the episode is cut off instead of terminated, so the true value of its
    one state is ``1 / (1 - gamma)`` whatever the length.
    """

    def __init__(self, episode_length: int, *, truncate: bool = False) -> None:
        self.observation_space = gym.spaces.Box(0.0, 1.0, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._episode_length = episode_length
        self._truncate = truncate
        self._t = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> StepResult:
        self._t += 1
        over = self._t >= self._episode_length
        truncated = over and self._truncate
        return np.ones(1, np.float32), 1.0, over and not truncated, truncated, {}


class BanditEnv(MockEnv):
    """One step, in which action ``i`` earns ``rewards[i]``."""

    def __init__(self, rewards: Sequence[float]) -> None:
        super().__init__(episode_length=1)
        self.action_space = gym.spaces.Discrete(len(rewards))
        self._rewards = tuple(rewards)

    def step(self, action: Any) -> StepResult:
        return np.ones(1, np.float32), self._rewards[int(action)], True, False, {}
