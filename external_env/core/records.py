"""What the core hands to its consumers. Nothing here refers to a caller's own objects.

No record is ever changed. The three that every step makes are not declared frozen, because that
makes them four times as slow to build.
"""

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

Agent = str | int | None

ONLY_AGENT: Agent = None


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


@dataclass(slots=True, eq=False)
class Choice:
    """An action as executed, on the env's scale, and where it came from."""

    action: Any
    chooser: Chooser
    logp: float | None = None
    """The chooser's own log-probability of the action; ``None`` if unknown."""
    weights_version: int | None = None
    """``None`` unless the policy chose."""
    unclipped: Any = None
    """What the policy drew, on the env's scale, if that lay outside the space."""
    note: Any = None
    """Whatever the consumer that chose wants to find here again."""


@dataclass(slots=True, eq=False)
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
    agent: Agent = ONLY_AGENT
    counts: bool = True
    """Agents that act together make one env step. It is counted with the last of their steps."""
    env_t: int = 0
    """The env step in which the action was taken."""
    is_amended: bool = False
    """Whether a late reward has been added since the step was completed."""

    @property
    def terminated(self) -> bool:
        return self.ending is Ending.TERMINATED

    @property
    def truncated(self) -> bool:
        return self.ending is Ending.TRUNCATED


@dataclass(slots=True, eq=False)
class Turn:
    """An observation that an action follows: the policy's, unless one was ``logged``."""

    episode: Episode
    agent: Agent
    observation: Any
    completed: Step | None
    """The step that this observation completes; ``None`` on an agent's first turn."""
    released: tuple[Step, ...]
    """The steps that can no longer change: ``completed``, unless there is a reward window."""
    logged: Choice | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Exit:
    """The last event of an agent that had at least one turn."""

    episode: Episode
    agent: Agent
    completed: Step | None
    """``None`` if it was abandoned: its last action never got a next observation."""
    released: tuple[Step, ...]
    ending: Ending


@dataclass(frozen=True, slots=True)
class Tally:
    """One agent's steps in numbers."""

    length: int
    total_reward: float


@dataclass(frozen=True, slots=True)
class Summary:
    """A whole episode in numbers."""

    length: int
    """In env steps."""
    total_reward: float
    seconds: float
    ending: Ending
    agents: Mapping[Agent, Tally] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class End:
    """The last event of an episode that had at least one turn. Every agent has exited."""

    episode: Episode
    summary: Summary


Event = Turn | Exit | End


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """Consecutive steps of one episode, as cut for one batch."""

    episode: Episode
    steps: tuple[Step, ...]
    """Empty if the episode ended after its last step had gone in an earlier batch."""
    summary: Summary | None
    """Set on the episode's last chunk."""

    @property
    def length(self) -> int:
        """In env steps."""
        return sum(step.counts for step in self.steps)

    def by_agent(self) -> dict[Agent, list[Step]]:
        steps: dict[Agent, list[Step]] = {}
        for step in self.steps:
            steps.setdefault(step.agent, []).append(step)
        return steps
