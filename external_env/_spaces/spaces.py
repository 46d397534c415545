"""Which agents an env has, and each one's spaces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from external_env._messages import brief
from external_env._spaces.layout import Layout
from external_env.errors import ConfigurationError

Agent = str | int | None

ONLY_AGENT: Agent = None
EVERYONE = "__all__"


class Pair(NamedTuple):
    action: gym.Space[Any]
    observation: gym.Space[Any]


@dataclass(frozen=True, slots=True, eq=False)
class Layouts:
    """An agent's two spaces, flattened. Agents with the same spaces share one such object."""

    action: Layout
    observation: Layout


@dataclass(frozen=True)
class Spaces:
    """Which agents an env has, and each one's action space and observation space."""

    pairs: Mapping[Agent, Pair]
    """By agent. ``ONLY_AGENT`` stands for the one agent, or for any agent that may come."""
    is_multi_agent: bool

    @classmethod
    def single(cls, action: Any, observation: Any) -> "Spaces":
        return cls({ONLY_AGENT: Pair(action, observation)}, is_multi_agent=False)

    @classmethod
    def multi(cls, action: Any, observation: Any, agents: Iterable[Any] | None) -> "Spaces":
        """Each of the two arguments is one space for all agents, or a dict by agent."""
        listed = None if agents is None else list(agents)
        are_dicts = all(isinstance(each, gym.spaces.Dict) for each in (action, observation))
        # RLlib's own multi-agent envs declare their spaces so.
        if are_dicts and set(action) == set(observation) == set(listed or action):
            action, observation = dict(action), dict(observation)
        by_agent = [each for each in (action, observation) if isinstance(each, dict)]
        if listed is None and not by_agent:
            return cls({ONLY_AGENT: Pair(action, observation)}, is_multi_agent=True)
        listed = list(by_agent[0]) if listed is None else listed
        for each in by_agent:
            if set(each) != set(listed):
                raise ConfigurationError(
                    f"There are spaces for {brief(list(each))}, but the agents are {brief(listed)}."
                )
        pairs = [
            [each[agent] if isinstance(each, dict) else each for each in (action, observation)]
            for agent in listed
        ]
        return cls.listed(agents if isinstance(agents, str) else listed, pairs)

    @classmethod
    def listed(cls, agents: Sequence[Any], pairs: Sequence[Sequence[Any]]) -> "Spaces":
        if not agents or isinstance(agents, str) or not all(map(is_agent_id, agents)):
            raise ConfigurationError(
                f"The agents are {brief(agents)}. Name them by strings or integers."
            )
        by_agent = zip(map(builtin_id, agents), pairs, strict=True)
        return cls({agent: Pair(*pair) for agent, pair in by_agent}, is_multi_agent=True)

    def as_declared(self) -> tuple[Any, Any]:
        """Returns the action space and the observation space, or dicts of them by agent."""
        if ONLY_AGENT in self.pairs:
            return self.pairs[ONLY_AGENT]
        return (
            {agent: pair.action for agent, pair in self.pairs.items()},
            {agent: pair.observation for agent, pair in self.pairs.items()},
        )

    @cached_property
    def layouts(self) -> dict[Agent, Layouts]:
        """Has the keys of ``pairs``. Raises ``ConfigurationError`` for an unsupported space."""
        distinct: list[Layouts] = []
        by_agent = {}
        for agent, pair in self.pairs.items():
            own = Layouts(Layout(pair.action, "action"), Layout(pair.observation, "observation"))
            by_agent[agent] = next((each for each in distinct if _are_alike(each, own)), own)
            if by_agent[agent] is own:
                distinct.append(own)
        return by_agent

    @property
    def takes_any_agent(self) -> bool:
        return self.is_multi_agent and ONLY_AGENT in self.pairs

    def key(self, agent: Agent) -> Agent:
        """Returns the key under which ``pairs`` holds this agent's spaces."""
        return agent if agent in self.pairs else ONLY_AGENT


def _are_alike(one: Layouts, other: Layouts) -> bool:
    """Gymnasium's own comparison overlooks the order of keys, and small gaps between bounds."""
    leaves, others = (each.action.leaves + each.observation.leaves for each in (one, other))
    return (
        (one.action.space, one.observation.space) == (other.action.space, other.observation.space)
    ) and all(
        a.path == b.path and np.array_equal(a.low, b.low) and np.array_equal(a.high, b.high)
        for a, b in zip(leaves, others, strict=True)
    )


def is_agent_id(value: Any) -> bool:
    return isinstance(value, str | int | np.integer) and value != EVERYONE


def builtin_id(value: Any) -> Agent:
    """Turns a NumPy string or integer into Python's own."""
    agent: Agent = value.item() if isinstance(value, np.generic) else value
    return agent
