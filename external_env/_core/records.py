"""The few kinds of object that pass between the parts of the core, and to a policy."""

import enum
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._spaces.layout import Batch, join
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts

Info = dict[Any, Any]

REMEMBERED_AGENTS = 1024
"""An episode remembers so many finished agents. In an endless one, they would fill the memory."""

NO_VERSION = -1
"""The weights version of an action that the caller chose."""


class Ending(enum.Enum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"


class EpisodeState:
    """One episode. It is compared by identity, because a caller may use an ``id`` again.

    ``length``, ``total_reward``, ``seconds`` and ``ending`` are final once it has ended.
    """

    __slots__ = (
        "deferred_rewards",
        "early_rewards",
        "ending",
        "failure",
        "id",
        "length",
        "num_waiting",
        "policy_notes",
        "seconds",
        "serial",
        "started",
        "state",
        "total_reward",
        "training_enabled",
        "trajectories",
        "weights_epoch",
    )

    def __init__(self, id_: Hashable, training_enabled: bool, serial: int, started: float) -> None:
        self.id, self.training_enabled = id_, training_enabled
        self.serial = serial
        """Numbers the env's episodes in the order that they started."""
        self.started = started
        self.state = "open"
        self.trajectories: dict[Agent, Trajectory] = {}
        self.num_waiting = 0
        """How many of its calls are blocked. The episode cannot time out meanwhile."""
        self.deferred_rewards: Sequence[tuple[Trajectory, float, Info | None]] = ()
        """Rewards that came while an action was awaited. They go to the action that follows."""
        self.early_rewards: dict[Agent, float] | None = None
        """By agent, rewards from before its first action. They count in returns, but in no step."""
        self.weights_epoch: int | None = None
        """How often the weights had been replaced when the policy first acted in it."""
        self.failure: str | None = None
        """Why the policy could not follow this episode, which is then not trained on."""
        self.policy_notes: Any = None
        """Whatever the policy keeps for as long as the episode exists."""
        self.length = 0
        self.total_reward = self.seconds = 0.0
        self.ending: Ending | None = None

    def add_early_reward(self, agent: Agent, reward: float) -> None:
        self.total_reward += reward
        early = self.early_rewards = self.early_rewards or {}
        if reward and (agent in early or len(early) < REMEMBERED_AGENTS):
            early[agent] = early.get(agent, 0.0) + reward

    def returns_by_agent(self) -> dict[Agent, float]:
        """Once it has ended, returns the sum of rewards of each agent that acted or was paid."""
        returns = dict(self.early_rewards or {})
        for agent, each in self.trajectories.items():
            if each.length:
                returns[agent] = returns.get(agent, 0.0) + each.total_reward
        return returns


class Trajectory:
    """One agent's steps in one episode. Step ``t`` is row ``rows[t - first]`` of the buffer.

    A step is complete when the observation after it has arrived. It is final when no late reward
    can reach it any more, and ready when the policy has seen it too.
    """

    __slots__ = (
        "__weakref__",
        "agent",
        "amended",
        "completes_env_step",
        "ending",
        "env_step",
        "episode",
        "first",
        "infos",
        "is_all_ready",
        "layouts",
        "length",
        "num_actions",
        "num_ready",
        "num_recorded",
        "num_sampled",
        "policy_notes",
        "rewards",
        "rows",
        "total_reward",
    )

    def __init__(self, episode: EpisodeState, agent: Agent, layouts: Layouts) -> None:
        self.episode, self.agent, self.layouts = episode, agent, layouts
        # The episode table keeps these.
        self.num_actions = 0
        self.ending: Ending | None = None
        self.length = 0
        """The number of its complete steps, once it has an ``ending``."""
        self.env_step = 0
        """With many agents, the env step in which it last acted."""
        self.completes_env_step = True
        """Whether its latest complete step was the last of that env step to be completed."""
        # The buffer keeps these.
        self.first = 0
        self.rows: list[int] = []
        self.rewards: list[float] = []
        self.infos: dict[int, Info] = {}
        self.amended: frozenset[int] = frozenset()
        """The steps that have had a late reward since the policy last heard of this agent."""
        self.total_reward = 0.0
        """The summed reward of the steps before ``first``, or of all once it has an ``ending``."""
        self.num_recorded = 0
        # The batcher keeps these.
        self.num_ready = self.num_sampled = 0
        self.is_all_ready = False
        self.policy_notes: Any = None
        """Whatever the policy keeps for as long as the trajectory exists."""

    @property
    def is_abandoned(self) -> bool:
        """Whether it has ended without an observation after its last action."""
        return self.ending is not None and self.length < self.num_actions


@dataclass(slots=True)
class PolicyOutput:
    """Actions as they were executed, on the env's scale, and where they came from."""

    actions: Batch
    logp: np.ndarray | float = math.nan
    """The log-probability that the chooser gave each action, or NaN if that is unknown."""
    version: int = NO_VERSION
    """The version of the weights that chose them."""
    unclipped: Batch | None = None
    """What the policy drew, if that may differ from ``actions`` by having been clipped."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """More columns, which the policy wants back with the batch. One row may have a number."""

    @classmethod
    def join(cls, rows: Sequence["PolicyOutput"]) -> "PolicyOutput":
        """Joins outputs that have one row each, the same version and no ``extras``."""
        if len(rows) == 1:
            return rows[0]
        unclipped = join([each.unclipped or each.actions for each in rows])
        logp = np.array([each.logp for each in rows], float).ravel()
        return cls(join([each.actions for each in rows]), logp, rows[0].version, unclipped)

    def rows(self, start: int, stop: int) -> "PolicyOutput":
        if (start, stop) == (0, len(self.actions[0])):  # One row may have numbers, not arrays.
            return self
        part = slice(start, stop)
        return PolicyOutput(
            [leaf[part] for leaf in self.actions],
            self.logp[part] if isinstance(self.logp, np.ndarray) else self.logp,
            self.version,
            self.unclipped and [leaf[part] for leaf in self.unclipped],
            {name: column[part] for name, column in self.extras.items()},
        )


@dataclass(slots=True, eq=False)
class Event:
    """One observation of one agent, with the reward and the info of the step that led to it.

    A stateless policy may also get consecutive logged steps as one event, with a row for each.
    """

    trajectory: Trajectory
    t: int
    """How many actions the agent took before this observation."""
    observation: Batch | None
    """``None`` if the agent was abandoned, so that its last action makes no step."""
    reward: float
    info: Info
    logged: PolicyOutput | None = None
    ending: Ending | None = None
    """Set if this is the agent's last event."""
    # The buffer sets these once the event has happened.
    rows: list[int] = field(default_factory=list)
    num_final: int = 0
    completes_env_step: bool = False
    amended: Sequence[tuple[int, float, Info]] = ()
    """Earlier steps that have had a late reward, with their whole reward and info."""
    # A policy may set this, to have more columns stored in the event's rows.
    extras: Mapping[str, Any] | None = None
    all_steps: "Fragment | None" = None
    """For a policy that needs whole episodes, this is set when it commits an agent's last event."""

    @property
    def completes_step(self) -> bool:
        return self.t > 0 and self.observation is not None


@dataclass(slots=True, eq=False)
class Observations:
    """What one agent observes in one or more episodes, with a row for each episode."""

    episode_ids: Sequence[Hashable]
    layouts: Layouts
    values: Batch
    agent: Agent = ONLY_AGENT
    output: PolicyOutput | None = None
    """The actions that follow: logged ones from the start, or the policy's once it has chosen."""
    trajectories: Sequence[Trajectory] = ()
    """The episode table fills this in."""
    events: Sequence[Event] = ()
    """The collector fills this in for a stateful policy."""


@dataclass(slots=True, eq=False)
class Call:
    """A call that brings observations. Its values have been checked and copied."""

    name: str
    episode_ids: Sequence[Hashable]
    observations: list[Observations]
    """The episode table removes those that no action follows."""
    # The episode table fills these in.
    episodes: Sequence[EpisodeState] = ()
    finished: Sequence[tuple[Trajectory, Batch | None]] = ()
    """The trajectories that this call ends, each with its last observation if it gave one."""
    ignored: Sequence[Observations] = ()
    """What the call said about agents that had finished already."""
    merged: Sequence[Observations] = ()
    """The sampler may join neighbouring entries, which are then served and stored together."""
    # The collector sets these for a call that waits for the policy.
    is_done: bool = False
    error: BaseException | None = None
    on_done: Callable[[], object] | None = None
    is_provisional: bool = False
    """The policy chooses, but nothing is stored. The actions count only if they are logged."""


@dataclass(slots=True)
class RecordingStatus:
    """What a recorder reports of its work."""

    is_optional: bool = False
    """Whether calls are accepted while steps cannot be written."""
    policy_name: str | None = None
    """What the recording calls the policy that acts."""
    problem: str | None = None
    steps_written: int = 0
    steps_dropped: int = 0


@dataclass(slots=True, eq=False)
class Fragment:
    """The steps of one trajectory from ``start`` up to ``stop``.

    Once it has been gathered, its rows are ``columns[...][offset : offset + size + 1]``. The
    first ``lookback`` of them precede ``start``, and the last one holds only an observation.
    """

    trajectory: Trajectory
    start: int
    stop: int
    ending: Ending | None
    """Set if its last step is the trajectory's last."""
    columns: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    offset: int = 0
    lookback: int = 0
    infos: Mapping[int, Info] = field(default_factory=dict)
    """The infos by step number. It may hold that of the step before the fragment's first."""

    @property
    def size(self) -> int:
        return self.lookback + self.stop - self.start


@dataclass(slots=True, eq=False)
class EpisodePart:
    """What one batch holds of one episode: a fragment for each agent that has steps in it."""

    episode: EpisodeState
    fragments: list[Fragment]
    length: int
    """The episode's length in env steps."""
    is_last: bool
    """Whether the episode ends here. Its last step may have gone in an earlier batch."""
