"""Reads a timeline as the episodes and steps that the loop has told of."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from external_env.testing._timeline import Entry


@dataclass
class ToldStep:
    """An action, and what was told about it. Values are as the loop passed them."""

    observation: Any
    action: Any
    entries: list[Entry]
    """The action's call, its rewards and, once complete, the call with the next observation."""
    reward: float = 0.0
    next_observation: Any = None

    @property
    def is_complete(self) -> bool:
        return self.next_observation is not None

    @property
    def is_logged(self) -> bool:
        return self.entries[0].name == "log_action"

    @property
    def is_last(self) -> bool:
        return self.entries[-1].name == "end_episode"

    @property
    def is_truncated(self) -> bool:
        return bool(self.entries[-1].arguments.get("truncated"))


@dataclass
class ToldEpisode:
    """With many agents, one agent's part in an episode."""

    start: Entry
    agent: Any = None
    steps: list[ToldStep] = field(default_factory=list)
    early_rewards: list[Entry] = field(default_factory=list)
    end: Entry | None = None
    is_marked_done: bool = False
    has_left: bool = False

    @property
    def is_trained_on(self) -> bool:
        return bool(self.start.arguments.get("training_enabled", True))

    @property
    def complete_steps(self) -> list[ToldStep]:
        return [step for step in self.steps if step.is_complete]

    def earn(self, entry: Entry, reward: Any) -> None:
        if self.steps:
            step = self.steps[-1 if (late := entry.arguments.get("step")) is None else late]
            step.reward += float(reward)
            # Before the call that completed the step, which must stay last.
            step.entries.insert(len(step.entries) - step.is_complete, entry)
        elif reward or not entry.has_many_agents:
            self.early_rewards.append(entry)

    def observe(self, entry: Entry, observation: Any, action: Any) -> None:
        """``observation`` is ``None`` if the call is about other agents."""
        is_last = self.is_marked_done or entry.name == "end_episode"
        if self.has_left or (observation is None and not is_last):
            return
        if self.steps:
            latest = self.steps[-1]
            latest.next_observation = latest.observation if observation is None else observation
            latest.entries.append(entry)
        if is_last:
            self.has_left = True
        else:
            self.steps.append(ToldStep(observation, action, [entry]))


def told_episodes(entries: list[Entry]) -> list[ToldEpisode]:
    """In the order that they started. Calls that raised have changed nothing."""
    episodes: list[dict[Any, ToldEpisode]] = []
    latest: dict[Hashable, dict[Any, ToldEpisode]] = {}
    for entry in entries:
        if entry.error is not None:
            continue
        if entry.name == "start_episode":
            episodes.append({None: ToldEpisode(entry)})
            latest[entry.result] = episodes[-1]
            continue
        for episode_id, observation, action in addressed(entry):
            if episode_id in latest:
                _hear(latest[episode_id], entry, observation, action)
    return [part for parts in episodes for part in parts.values()]


def _hear(parts: dict[Any, ToldEpisode], entry: Entry, observation: Any, action: Any) -> None:
    arguments = entry.arguments
    is_reward = entry.name == "log_returns"
    given = by_agent(entry, arguments.get("reward") if is_reward else observation)
    for agent in given:
        parts.setdefault(agent, ToldEpisode(parts[None].start, agent))
    flags = [arguments.get(name) or {} for name in ("multiagent_done_dict", "truncated_dict")]
    for agent, part in parts.items():
        if not is_reward:
            part.observe(entry, given.get(agent), by_agent(entry, action).get(agent))
        elif agent in given:
            part.earn(entry, given[agent])
        part.is_marked_done |= any(each.get(agent) or each.get("__all__") for each in flags)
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
