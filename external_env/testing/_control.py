"""Chooses the actions of a check's runs, so that a run can be repeated or changed in one place."""

import copy
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from external_env._core.policy import BasePolicy
from external_env._core.records import Observations
from external_env._spaces.layout import Value
from external_env._spaces.sampling import MASK, random_action
from external_env._spaces.spaces import Agent, Layouts, Spaces
from external_env.policy.player import Player
from external_env.testing._call_log import Entry
from external_env.testing._reported import addressed, by_agent


class Place(NamedTuple):
    """Identifies a step in a way that does not depend on the caller's episode ids."""

    episode: int
    agent: Agent
    t: int


Chooser = Callable[[Place, Layouts, Value], Value]
"""Returns the action for a step, given the agent's spaces and its observation."""


@dataclass(frozen=True)
class RandomChooser:
    """A uniformly random action that depends on the seed and the place alone. It obeys a mask.

    Attributes:
        is_alike: Every episode gets the same sequence of actions.
        is_sticky: Actions are repeated for up to 64 steps, which explores further.
    """

    seed: int = 0
    is_alike: bool = False
    is_sticky: bool = False
    mask: str = MASK

    def __call__(self, place: Place, layouts: Layouts, observation: Value) -> Value:
        episode = 0 if self.is_alike else place.episode
        t = place.t >> (episode % 7 if self.is_sticky else 0)
        rng = np.random.default_rng([self.seed, episode, zlib.crc32(repr(place.agent).encode()), t])
        return layouts.action.value(random_action(layouts.action, observation, rng, self.mask))


def following(policy: BasePolicy) -> Chooser:
    """Asks a user's policy. Each run starts its episodes anew."""

    player, acting = Player(policy), threading.Lock()

    def choose(place: Place, layouts: Layouts, observation: Value) -> Value:
        request = Observations((), layouts, layouts.observation.batch(observation), place.agent)
        with acting:
            if not place.t:
                player.end(place[:2])
            return layouts.action.value(player.act(place[:2], [request])[0].actions)

    return choose


class RunControl:
    """Answers a loop's requests for actions, and counts its steps. Any thread may use it.

    Args:
        choose: Its actions replace those of whatever serves the env. ``None`` keeps those.
        is_enough: Is asked before each call whether the run should end.
        score: Is called during each ``end_episode``, on the caller's thread.

    Attributes:
        scores: What ``score`` returned, by the episode's number.
    """

    def __init__(
        self,
        spaces: Spaces,
        choose: Chooser | None,
        is_enough: Callable[["RunControl"], bool],
        score: Callable[[], Any] | None = None,
    ) -> None:
        self.num_steps = self.num_ended = self.longest = self.num_started = 0
        self.steps_at_first_end: int | None = None
        self._spaces, self._choose, self._is_enough = spaces, choose, is_enough
        self._open: dict[Hashable, tuple[int, Counter[Agent]]] = {}
        self._counting = threading.Lock()
        self._score = score
        self.scores: dict[int, Any] = {}

    @property
    def at_once(self) -> int:
        """About how many episodes the loop keeps open."""
        return self.num_started - self.num_ended + 1

    @property
    def has_enough(self) -> bool:
        return self._is_enough(self)

    def follow(self, entry: Entry, result: Any) -> Any:
        with self._counting:
            if entry.name == "start_episode":
                self._open[result] = self.num_started, Counter()
                self.num_started += 1
            elif entry.name == "end_episode":
                serial, _ = self._open.pop(entry.arguments["episode_id"], (-1, None))
                if self._score is not None:
                    self.scores[serial] = copy.copy(self._score())
                self.num_ended += 1
                self.steps_at_first_end = self.steps_at_first_end or self.num_steps
            elif entry.name == "get_actions":
                return {i: self._act(entry, i, seen, result[i]) for i, seen, _ in addressed(entry)}
            elif entry.name != "log_returns":
                ((episode_id, observation, logged),) = addressed(entry)
                if entry.name == "get_action":
                    return self._act(entry, episode_id, observation, result)
                for agent in by_agent(entry, logged):
                    self._next_place(episode_id, agent)
            return result

    def _act(self, entry: Entry, episode_id: Hashable, observation: Value, served: Any) -> Any:
        observations, actions = by_agent(entry, observation), by_agent(entry, served)
        for agent in actions:
            place = self._next_place(episode_id, agent)
            if self._choose is not None:
                layouts = self._spaces.layouts[self._spaces.key(agent)]
                actions[agent] = self._choose(place, layouts, observations[agent])
        return actions if entry.has_many_agents else actions[None]

    def _next_place(self, episode_id: Hashable, agent: Agent) -> Place:
        serial, counts = self._open.setdefault(episode_id, (-1, Counter()))
        counts[agent] += 1
        self.num_steps += 1
        self.longest = max(self.longest, counts[agent])
        return Place(serial, agent, counts[agent] - 1)
