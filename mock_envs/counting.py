"""An env whose every observation and reward is unique, and that writes down all it does."""

import copy
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from mock_envs.known_answer import StepResult


@dataclass(frozen=True)
class Transition:
    """One step, as the env saw it."""

    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Ledger:
    """What one or more ``CountingEnv``s really did: ``episodes[n][t]`` is a ``Transition``.

    An env creator that RLlib pickles takes a copy of its ledger with it; read the ledger from the
    runner's env then.
    """

    def __init__(self) -> None:
        self.episodes: list[list[Transition]] = []

    def open_episode(self) -> int:
        with _NUMBERING:
            self.episodes.append([])
            return len(self.episodes) - 1


# Not an attribute of the ledger, which must stay picklable.
_NUMBERING = threading.Lock()


class CountingEnv(gym.Env[Any, Any]):
    """Observes its position ``[episode number, step number]``, and pays a reward made of both.

    Args:
        episode_lengths: The lengths of its episodes, over and over.
        truncate: Whether each episode is truncated rather than terminated, over and over.
        action_space: By default ``Discrete(3)``. Actions are written down and have no effect.
        payload_space: If given, observations are ``{"payload": a sample, "position": ...}``.
        ledger: Share one between envs, so that their episodes are numbered together.
        reuse_buffer: Refill one array with each position, as simulators often do.
    """

    def __init__(
        self,
        episode_lengths: Sequence[int] = (5,),
        *,
        truncate: Sequence[bool] = (False,),
        action_space: gym.Space[Any] | None = None,
        payload_space: gym.Space[Any] | None = None,
        ledger: Ledger | None = None,
        reuse_buffer: bool = False,
    ) -> None:
        self.action_space = gym.spaces.Discrete(3) if action_space is None else action_space
        self.observation_space = gym.spaces.Box(0.0, np.inf, (2,), np.float32)
        self._payloads = copy.deepcopy(payload_space)
        if self._payloads is not None:
            self._payloads.seed(0)
            # Another copy, because gymnasium and RLlib reseed and sample an env's spaces.
            self.observation_space = gym.spaces.Dict(
                payload=copy.deepcopy(self._payloads), position=self.observation_space
            )
        self.ledger = Ledger() if ledger is None else ledger
        self._plans = zip(itertools.cycle(episode_lengths), itertools.cycle(truncate), strict=False)
        self._buffer = np.zeros(2, np.float32) if reuse_buffer else None
        self._over = True

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._length, self._truncate = next(self._plans)
        self._episode, self._t, self._over = self.ledger.open_episode(), 0, False
        return self._observe(), {}

    def step(self, action: Any) -> StepResult:
        if self._over:
            raise gym.error.ResetNeeded("step() was called outside an episode; call reset().")
        before, t = self._observed, self._t
        self._t += 1
        self._over = self._t >= self._length
        truncated = self._over and self._truncate
        terminated = self._over and not truncated
        # Exact in float32, and unique for 16,000 episodes of up to 1,000 steps.
        reward = float(1000 * self._episode + t + 1)
        info = {"position": (self._episode, t)}
        observation = self._observe()
        self.ledger.episodes[self._episode].append(
            Transition(
                before, copy.deepcopy(action), reward, self._observed, terminated, truncated, info
            )
        )
        return observation, reward, terminated, truncated, dict(info)

    def _observe(self) -> Any:
        position = np.empty(2, np.float32) if self._buffer is None else self._buffer
        position[:] = self._episode, self._t
        observation: Any = position
        if self._payloads is not None:
            observation = {"payload": self._payloads.sample(), "position": position}
        self._observed = copy.deepcopy(observation)
        return observation
