"""``CountingEnv`` for many agents, with the interface of RLlib's ``MultiAgentEnv``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from mock_envs.counting import Ledger, Transition


class Life(NamedTuple):
    """An agent is there from env step ``joins`` until env step ``leaves``, or the end."""

    joins: int = 0
    leaves: int | None = None
    truncated: bool = False
    num_actions: int = 3


@dataclass
class _Agent:
    number: int
    t: int = 0
    action: Any = None
    reward: float = 0.0


class CountingAgentsEnv:
    """Each agent's life is one episode in the ledger, and it observes ``[that number, step]``.

    On every env step, each agent that has ever acted is paid, whether it acted then or not.

    Args:
        lives: By agent. One of them must last from start to end.
        turn_based: One agent acts at a time.
    """

    def __init__(
        self,
        lives: Mapping[Any, Life],
        length: int = 6,
        *,
        turn_based: bool = False,
        truncate: bool = False,
    ) -> None:
        self.possible_agents = list(lives)
        self.action_space = self.observation_space = None
        self.ledger = Ledger()
        self.agent_of: dict[int, Any] = {}
        self._lives, self._length = lives, length
        self._turn_based, self._truncate = turn_based, truncate

    def get_observation_space(self, agent: Any) -> gym.Space[Any]:
        return gym.spaces.Box(0.0, np.inf, (2,), np.float32)

    def get_action_space(self, agent: Any) -> gym.Space[Any]:
        return gym.spaces.Discrete(self._lives[agent].num_actions)

    def reset(self, *, seed: int | None = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self._t = 0
        self._present: dict[Any, _Agent] = {}
        return self._observe_next(), {}

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
        if set(actions) != set(self._to_act):
            raise ValueError(f"Got actions for {list(actions)}, but {self._to_act} were to act.")
        self._t += 1
        rewards = {}
        for name, agent in self._present.items():
            agent.action = actions.get(name, agent.action)
            if agent.action is not None:
                rewards[name] = float(1000 * agent.number + self._t)
                agent.reward += rewards[name]
        is_over = self._t >= self._length
        terminated = {"__all__": is_over and not self._truncate}
        truncated = {"__all__": is_over and self._truncate}
        observations = {}
        for name in list(self._present):
            leaves = self._lives[name].leaves == self._t
            is_cut = self._lives[name].truncated if leaves else self._truncate
            terminated[name], truncated[name] = leaves and not is_cut, leaves and is_cut
            if leaves or is_over:
                observations[name] = self._observe(self._present.pop(name), not is_cut, is_cut)
        if not is_over:
            observations |= self._observe_next()
        return observations, rewards, terminated, truncated, {}

    def close(self) -> None:
        """There is nothing to release."""

    def _observe_next(self) -> dict[Any, Any]:
        for name, life in self._lives.items():
            if life.joins == self._t:
                self._present[name] = _Agent(self.ledger.open_episode())
                self.agent_of[self._present[name].number] = name
        names = list(self._present)
        self._to_act = [names[self._t % len(names)]] if self._turn_based else names
        return {name: self._observe(self._present[name]) for name in self._to_act}

    def _observe(self, agent: _Agent, terminated: bool = False, truncated: bool = False) -> Any:
        before = np.array([agent.number, agent.t], np.float32)
        if agent.action is None:
            return before
        agent.t += 1
        after = np.array([agent.number, agent.t], np.float32)
        self.ledger.episodes[agent.number].append(
            Transition(before, agent.action, agent.reward, after.copy(), terminated, truncated, {})
        )
        agent.reward = 0.0
        return after
