"""Envs that go wrong in one known way."""

import time
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from mock_envs.known_answer import MockEnv, StepResult


class _FailsAfter(MockEnv):
    """A ``MockEnv`` whose first ``good_steps`` steps are sound."""

    def __init__(self, episode_length: int, good_steps: int) -> None:
        super().__init__(episode_length)
        self._good_steps_left = good_steps

    def step(self, action: Any) -> StepResult:
        self._good_steps_left -= 1
        result = super().step(action)
        return result if self._good_steps_left >= 0 else self._spoil(result)

    def _spoil(self, result: StepResult) -> StepResult:
        raise NotImplementedError


class CrashingEnv(_FailsAfter):
    """Raises ``RuntimeError`` after ``good_steps`` steps."""

    def _spoil(self, result: StepResult) -> StepResult:
        raise RuntimeError("the simulator crashed")


class NaNRewardEnv(_FailsAfter):
    """Pays NaN after ``good_steps`` steps."""

    def _spoil(self, result: StepResult) -> StepResult:
        return result[0], float("nan"), *result[2:]


class WrongShapeEnv(_FailsAfter):
    """Observes an array that is too long after ``good_steps`` steps."""

    def _spoil(self, result: StepResult) -> StepResult:
        return np.zeros(2, np.float32), *result[1:]


class SlowEnv(MockEnv):
    """A ``MockEnv`` that takes ``seconds`` for each step."""

    def __init__(self, episode_length: int, seconds: float) -> None:
        super().__init__(episode_length)
        self._seconds = seconds

    def step(self, action: Any) -> StepResult:
        time.sleep(self._seconds)
        return super().step(action)


class WithheldRewards(gym.RewardWrapper[Any, Any]):
    """Pays nothing: the negative control for a learning test."""

    def reward(self, reward: SupportsFloat) -> float:
        return 0.0
