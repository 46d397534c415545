"""Reads a timeline as the episodes and steps that the loop has told of."""

from collections.abc import Hashable, Iterator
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
    start: Entry
    steps: list[ToldStep] = field(default_factory=list)
    early_rewards: list[Entry] = field(default_factory=list)
    end: Entry | None = None

    @property
    def is_trained_on(self) -> bool:
        return bool(self.start.arguments.get("training_enabled", True))

    @property
    def complete_steps(self) -> list[ToldStep]:
        return [step for step in self.steps if step.is_complete]

    def hear(self, entry: Entry, observation: Any, action: Any) -> None:
        if entry.name == "log_returns":
            if self.steps:
                self.steps[-1].reward += float(entry.arguments["reward"])
                self.steps[-1].entries.append(entry)
            else:
                self.early_rewards.append(entry)
            return
        if self.steps:
            self.steps[-1].next_observation = observation
            self.steps[-1].entries.append(entry)
        if entry.name == "end_episode":
            self.end = entry
        else:
            self.steps.append(ToldStep(observation, action, [entry]))


def told_episodes(entries: list[Entry]) -> list[ToldEpisode]:
    """In the order that they started. Calls that raised have changed nothing."""
    episodes: list[ToldEpisode] = []
    latest: dict[Hashable, ToldEpisode] = {}
    for entry in entries:
        if entry.error is not None:
            continue
        if entry.name == "start_episode":
            episodes.append(ToldEpisode(entry))
            latest[entry.result] = episodes[-1]
            continue
        for episode_id, observation, action in addressed(entry):
            if episode_id in latest:
                latest[episode_id].hear(entry, observation, action)
    return episodes


def addressed(entry: Entry) -> Iterator[tuple[Any, Any, Any]]:
    """(episode id, observation, action) for each episode in a call; ``None`` where it has none."""
    arguments = entry.arguments
    if entry.name == "start_episode":
        yield arguments.get("episode_id", entry.result), None, None
    elif entry.name != "get_actions":
        action = arguments.get("action", entry.result)
        yield arguments["episode_id"], arguments.get("observation"), action
    elif hasattr(arguments["observations"], "items"):
        for episode_id, observation in arguments["observations"].items():
            yield episode_id, observation, (entry.result or {}).get(episode_id)
