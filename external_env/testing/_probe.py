"""The instrumented env that ``check_adapter`` hands to an adapter."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from external_env.testing._timeline import Entry, Halt, show
from mock_envs import CountingEnv, Ledger

# Episodes of one step and of many, each both terminated and truncated in the course of ten.
_LENGTHS = (4, 3, 1, 7, 2)
_TRUNCATE = (False, True)

Position = tuple[int, int]
"""An episode's number, and a step's."""


class _Phrase(str):
    def __repr__(self) -> str:
        return str(self)


class Probes:
    """Makes envs that share one ledger, and notes when each took which step."""

    def __init__(self, action_space: gym.Space[Any] | None) -> None:
        self.ledger = Ledger()
        self.step_entries: dict[Position, Entry] = {}
        self.env_of_episode: dict[int, int] = {}
        self.are_retired = False
        self._action_space = action_space
        self._numbers = itertools.count()

    def make(self) -> gym.Env[Any, Any]:
        env = CountingEnv(
            _LENGTHS, truncate=_TRUNCATE, action_space=self._action_space, ledger=self.ledger
        )
        return _Probe(env, self, next(self._numbers))

    def position(self, observation: Any) -> Position | None:
        """Where the envs made this observation, if they did."""
        episode, t = np.asarray(observation, float)
        episodes = self.ledger.episodes
        known = episode in range(len(episodes)) and t in range(len(episodes[int(episode)]) + 1)
        return (int(episode), int(t)) if known else None


class _Probe(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: CountingEnv, probes: Probes, number: int) -> None:
        super().__init__(env)
        self._probes = probes
        self._number = number

    def step(self, action: Any) -> Any:
        if self._probes.are_retired:
            raise Halt  # A loop that never calls in has heard nothing of close().
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        ending = ", terminated" * terminated + ", truncated" * truncated
        outcome = _Phrase(f"{show(observation)}, reward {float(reward):g}{ending}")
        entry = Entry("env.step", {"action": _Phrase(show(action))}, outcome)
        self._probes.step_entries[info["position"]] = entry
        self._probes.env_of_episode[info["position"][0]] = self._number
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> gym.Env[Any, Any]:
        """An adapter that needs more envs may copy this one; the copies are watched too."""
        return self._probes.make()
