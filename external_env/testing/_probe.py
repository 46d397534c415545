"""The instrumented env that ``check_adapter`` hands to an adapter."""

import copy
import itertools
import threading
from typing import Any

import gymnasium as gym
import numpy as np

from external_env.testing._call_log import Entry, Halt, callers_location, show
from mock_envs import Transition

_LENGTHS = (4, 3, 1, 7, 2)
# The flags terminated and truncated of an episode's last step.
_ENDINGS = ((True, False), (False, True), (True, True))

Position = tuple[int, int]
"""An episode's number, and a step's."""


class _Phrase(str):
    def __repr__(self) -> str:
        return str(self)


class Probes:
    """Makes envs whose episodes are numbered together, and notes all that they do."""

    def __init__(self, action_space: gym.Space[Any] | None) -> None:
        self.episodes: list[list[Transition]] = []
        self.resets: list[Entry] = []
        self.step_entries: dict[Position, Entry] = {}
        self.env_of_episode: dict[int, int] = {}
        """Holds the episodes that have had a step."""
        self.action_space = gym.spaces.Discrete(3) if action_space is None else action_space
        self._are_retired = False
        self._noting = threading.Lock()
        self._numbers = itertools.count()

    def make(self) -> gym.Env[Any, Any]:
        return _Probe(self, next(self._numbers))

    def note_reset(self, entry: Entry) -> int:
        """Returns the new episode's number."""
        with self._noting:
            self.halt_if_retired()
            self.episodes.append([])
            self.resets.append(entry)
            return len(self.episodes) - 1

    def note_step(self, env_number: int, episode: int, step: Transition, entry: Entry) -> None:
        with self._noting:
            self.halt_if_retired()
            self.step_entries[episode, len(self.episodes[episode])] = entry
            self.episodes[episode].append(step)
            self.env_of_episode[episode] = env_number

    def retire(self) -> None:
        """Holds the notes still, so that they can be read beside a loop that has not ended."""
        with self._noting:
            self._are_retired = True

    def halt_if_retired(self) -> None:
        if self._are_retired:
            raise Halt  # A loop that never calls in has heard nothing of close().

    def position(self, observation: Any) -> Position | None:
        """Returns where the envs made this observation, if they did."""
        episode, t = map(int, np.abs(np.asarray(observation, float)))
        is_known = episode < len(self.episodes) and t <= len(self.episodes[episode])
        is_same = is_known and np.array_equal(observation, _observation(episode, t))
        return (episode, t) if is_same else None


def _signed(episode: int, number: float | np.ndarray) -> Any:
    """Half the episodes have negative fractions, which a cast, a clip or abs() would change."""
    return number if episode % 4 < 2 else -(number + 0.25)


def _observation(episode: int, t: int) -> np.ndarray:
    return np.asarray(_signed(episode, np.array([episode, t])), np.float32)


class _Probe(gym.Env[Any, Any]):
    """Observes ``[episode number, step number]``, and pays a reward that is made of both."""

    def __init__(self, probes: Probes, number: int) -> None:
        self.action_space = copy.deepcopy(probes.action_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self._probes, self._number = probes, number
        self._plans = zip(itertools.cycle(_LENGTHS), itertools.cycle(_ENDINGS), strict=False)
        self._t = self._length = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        (self._length, self._ending), self._t = next(self._plans), 0
        entry = Entry("env.reset", {"seed": seed}, location=callers_location())
        self._episode = self._probes.note_reset(entry)
        return _observation(self._episode, 0), {}

    def step(self, action: Any) -> Any:
        self._probes.halt_if_retired()
        if self._t == self._length:
            raise gym.error.ResetNeeded("step() was called outside an episode; call reset().")
        episode, t = self._episode, self._t
        self._t += 1
        terminated, truncated = self._ending if self._t == self._length else (False, False)
        before, after = _observation(episode, t), _observation(episode, t + 1)
        reward, info = _signed(episode, 1000.0 * episode + t + 1), {"position": (episode, t)}
        step = Transition(before, copy.deepcopy(action), reward, after, terminated, truncated, info)
        ending = ", terminated" * terminated + ", truncated" * truncated
        outcome = _Phrase(f"{show(after)}, reward {reward:g}{ending}")
        entry = Entry("env.step", {"action": _Phrase(show(action))}, outcome)
        entry.location = callers_location()
        self._probes.note_step(self._number, episode, step, entry)
        return after.copy(), reward, terminated, truncated, dict(info)

    def __deepcopy__(self, memo: dict[int, Any]) -> gym.Env[Any, Any]:
        """An adapter that needs more envs may copy this one. The copies are watched too."""
        return self._probes.make()
