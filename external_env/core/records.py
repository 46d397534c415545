"""What the core hands to its consumers. Nothing here refers to a caller's own objects."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

ONLY_AGENT = "agent"


class Chooser(enum.Enum):
    POLICY = "policy"
    CALLER = "caller"


class Ending(enum.Enum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    """One episode. Compared by identity, because a caller may use an ``id`` again."""

    id: Hashable
    training_enabled: bool


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """An action as executed, on the env's scale, and where it came from."""

    action: Any
    chooser: Chooser
    logp: float | None = None
    """The chooser's own log-probability of the action; ``None`` if unknown."""
    weights_version: int | None = None
    """``None`` unless the policy chose."""


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One transition. It exists once the observation after its action has arrived."""

    episode: Episode
    index: int
    observation: Any
    choice: Choice
    reward: float
    info: dict[Any, Any]
    next_observation: Any
    ending: Ending | None = None
    agent: Hashable = ONLY_AGENT

    @property
    def terminated(self) -> bool:
        return self.ending is Ending.TERMINATED

    @property
    def truncated(self) -> bool:
        return self.ending is Ending.TRUNCATED


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """An observation that an action follows: the policy's, unless one was ``logged``."""

    episode: Episode
    observation: Any
    completed: Step | None
    """The step that this observation completes; ``None`` on an episode's first turn."""
    logged: Choice | None = None


@dataclass(frozen=True, slots=True)
class Summary:
    """A whole episode in numbers."""

    length: int
    total_reward: float
    seconds: float
    ending: Ending


@dataclass(frozen=True, slots=True, eq=False)
class End:
    """The last event of an episode that had at least one turn."""

    episode: Episode
    completed: Step | None
    """``None`` if the episode was abandoned: its last action never got a next observation."""
    summary: Summary


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """Consecutive steps of one episode, as cut for one batch."""

    episode: Episode
    steps: tuple[Step, ...]
    """Empty if the episode was abandoned after its last step had gone in an earlier batch."""
    summary: Summary | None
    """Set on the episode's last chunk."""
