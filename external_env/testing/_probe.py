"""The instrumented env that ``check_adapter`` hands to an adapter."""

import itertools
import threading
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
        self._are_retired = False
        self._noting = threading.Lock()
        self._action_space = action_space
        self._numbers = itertools.count()

    def make(self) -> gym.Env[Any, Any]:
        env = CountingEnv(
            _LENGTHS, truncate=_TRUNCATE, action_space=self._action_space, ledger=self.ledger
        )
        return _Probe(env, self, next(self._numbers))

    def note_step(self, env_number: int, position: Position, entry: Entry) -> None:
        with self._noting:
            self.halt_if_retired()
            self.step_entries[position] = entry
            self.env_of_episode[position[0]] = env_number

    def retire(self) -> None:
        """Holds the notes still, so that they can be read beside a loop that has not ended."""
        with self._noting:
            self._are_retired = True

    def halt_if_retired(self) -> None:
        if self._are_retired:
            raise Halt  # A loop that never calls in has heard nothing of close().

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
        self._probes.halt_if_retired()
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        ending = ", terminated" * terminated + ", truncated" * truncated
        outcome = _Phrase(f"{show(observation)}, reward {float(reward):g}{ending}")
        entry = Entry("env.step", {"action": _Phrase(show(action))}, outcome)
        self._probes.note_step(self._number, info["position"], entry)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> gym.Env[Any, Any]:
        """An adapter that needs more envs may copy this one; the copies are watched too."""
        return self._probes.make()
