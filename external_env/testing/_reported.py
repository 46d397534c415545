"""Reads a call log as the episodes and steps that the loop has reported."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env.errors import InvalidCall
from external_env.testing._call_log import Entry


@dataclass
class ReportedStep:
    """An action, and what was reported about it. Values are as the loop passed them."""

    observation: Any
    action: Any
    entries: list[Entry]
    """The action's call, its rewards and, once complete, the call with the next observation."""
    reward: float = 0.0
    next_observation: Any = None
    action_logp: Any = None

    @property
    def is_complete(self) -> bool:
        return self.next_observation is not None

    @property
    def is_logged(self) -> bool:
        return self.entries[0].name == "log_action"

    @property
    def logp(self) -> float:
        """The ``action_logp`` that came with a logged action, or NaN."""
        return math.nan if self.action_logp is None else float(np.sum(self.action_logp))

    @property
    def is_last(self) -> bool:
        return self.entries[-1].name == "end_episode"

    @property
    def is_truncated(self) -> bool:
        return bool(self.entries[-1].arguments.get("truncated"))


@dataclass
class ReportedEpisode:
    """With many agents, one agent's part in an episode."""

    start: Entry
    agent: Any = None
    steps: list[ReportedStep] = field(default_factory=list)
    early_rewards: list[Entry] = field(default_factory=list)
    late_requests: list[Entry] = field(default_factory=list)
    """Calls that ask for this agent's action after it has left."""
    end: Entry | None = None
    is_marked_done: bool = False
    has_left: bool = False
    is_marked_truncated: bool = False
    serial: int = 0
    """Numbers the episodes in the order that they started."""

    @property
    def is_truncated(self) -> bool:
        """Whether it was cut off. Only for one that ``has_left``."""
        return self.is_marked_truncated if self.is_marked_done else self.steps[-1].is_truncated

    @property
    def is_trained_on(self) -> bool:
        return bool(self.start.arguments.get("training_enabled", True))

    @property
    def complete_steps(self) -> list[ReportedStep]:
        return [step for step in self.steps if step.is_complete]

    def add_reward(self, entry: Entry, reward: Any) -> None:
        if self.steps:
            step = self.steps[-1 if (late := entry.arguments.get("step")) is None else late]
            step.reward += float(np.sum(reward))
            # Before the call that completed the step, which must stay last.
            step.entries.insert(len(step.entries) - step.is_complete, entry)
        elif not entry.has_many_agents:  # In a game, the others' moves may pay an agent first.
            self.early_rewards.append(entry)

    def observe(self, entry: Entry, observation: Any, action: Any) -> None:
        """``observation`` is ``None`` if the call is about other agents."""
        is_last = self.is_marked_done or entry.name == "end_episode"
        waits = self.is_marked_truncated and entry.name != "end_episode"
        if self.has_left and observation is not None and entry.name != "end_episode":
            self.late_requests.append(entry)
        if self.has_left or (observation is None and (waits or not is_last)):
            return
        if self.steps:
            latest = self.steps[-1]
            latest.next_observation = latest.observation if observation is None else observation
            latest.entries.append(entry)
        if is_last:
            self.has_left = True
        else:
            logp = by_agent(entry, entry.arguments.get("action_logp")).get(self.agent)
            self.steps.append(ReportedStep(observation, action, [entry], action_logp=logp))


def reported_episodes(entries: list[Entry]) -> list[ReportedEpisode]:
    """Returns the episodes in the order that they started, leaving out calls that raised."""
    episodes: list[dict[Any, ReportedEpisode]] = []
    latest: dict[Hashable, dict[Any, ReportedEpisode]] = {}
    for entry in entries:
        is_waiting = entry.name in ("get_action", "get_actions") and entry.result is None
        if is_waiting and not isinstance(entry.error, InvalidCall):
            for episode_id, observation, _ in addressed(entry):
                _hear_last_observations(latest.get(episode_id, {}), entry, observation)
        if entry.error is not None or is_waiting:
            continue
        if entry.name == "start_episode":
            episodes.append({None: ReportedEpisode(entry, serial=len(episodes))})
            latest[entry.result] = episodes[-1]
            continue
        for episode_id, observation, action in addressed(entry):
            if episode_id in latest:
                _hear(latest[episode_id], entry, observation, action)
    return [part for parts in episodes for part in parts.values()]


def _hear_last_observations(parts: dict[Any, ReportedEpisode], entry: Entry, given: Any) -> None:
    """A request ends the agents that were marked as done, even if it then gets no actions."""
    for agent, part in parts.items():
        if part.is_marked_done and not part.has_left:
            part.observe(entry, by_agent(entry, given).get(agent), None)


def _hear(parts: dict[Any, ReportedEpisode], entry: Entry, observation: Any, action: Any) -> None:
    arguments = entry.arguments
    is_reward = entry.name == "log_returns"
    given = by_agent(entry, arguments.get("reward") if is_reward else observation)
    for agent in given:
        parts.setdefault(
            agent, ReportedEpisode(parts[None].start, agent, serial=parts[None].serial)
        )
    flags = [arguments.get(name) or {} for name in ("multiagent_done_dict", "truncated_dict")]
    for agent, part in parts.items():
        if not is_reward:
            part.observe(entry, given.get(agent), by_agent(entry, action).get(agent))
        elif agent in given:
            part.add_reward(entry, given[agent])
        is_done, is_cut = (bool(each.get(agent) or each.get("__all__")) for each in flags)
        if (is_done or is_cut) and not part.is_marked_done:
            part.is_marked_done, part.is_marked_truncated = True, is_cut
        if entry.name == "end_episode":
            part.end = entry


def by_agent(entry: Entry, value: Any) -> dict[Any, Any]:
    if not entry.has_many_agents:
        return {None: value}
    return dict(value) if isinstance(value, Mapping) else {}


def addressed(entry: Entry) -> Iterator[tuple[Any, Any, Any]]:
    """(episode id, observation, action) for each episode in a call; ``None`` where it has none."""
    arguments = entry.arguments
    if entry.name == "start_episode":
        given = arguments["episode_id"]
        yield entry.result if given is None else given, None, None
    elif entry.name != "get_actions":
        action = arguments.get("action", entry.result)
        yield arguments["episode_id"], arguments.get("observation"), action
    elif hasattr(arguments["observations"], "items"):
        for episode_id, observation in arguments["observations"].items():
            yield episode_id, observation, (entry.result or {}).get(episode_id)
