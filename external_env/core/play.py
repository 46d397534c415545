"""What has happened in one episode, agent by agent, and the records that it makes.

One agent is the simple case: its id is ``ONLY_AGENT``. A method that raises has changed nothing.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from external_env.core.intake import Call
from external_env.core.records import (
    Agent,
    Choice,
    End,
    Ending,
    Episode,
    Event,
    Exit,
    Step,
    Summary,
    Tally,
    Turn,
)
from external_env.errors import InvalidAction, InvalidReward, StepGone

EVERYONE = "__all__"

Observations = Mapping[Agent, Any]


@dataclass(slots=True)
class Returns:
    """What one ``log_returns`` says."""

    earned: Mapping[Agent, tuple[float, dict[Any, Any]]]
    """Each agent's reward and info."""
    endings: Mapping[Agent, Ending]
    """The agents that have finished, or ``EVERYONE``."""
    step: int | None = None


@dataclass(slots=True)
class _Round:
    """One env step: actions with no reward between them, and at most one from each agent."""

    number: int
    incomplete_steps: int = 0
    is_open: bool = True


@dataclass(slots=True)
class _Player:
    # The latest action, and what has been logged since.
    observation: Any
    choice: Choice
    round: _Round
    index: int = 0
    reward: float = 0.0
    info: dict[Any, Any] = field(default_factory=dict)
    is_asking: bool = False
    # Complete steps within the reward window.
    held: deque[Step] | None = None
    # Of the released steps.
    length: int = 0
    total_reward: float = 0.0


class Play:
    __slots__ = (
        "_gone",
        "_leaving",
        "_length",
        "_players",
        "_round",
        "_started",
        "_window",
        "episode",
    )

    def __init__(self, episode: Episode, started: float, reward_window: int) -> None:
        self.episode = episode
        self._started = started
        self._window = reward_window
        self._players: dict[Agent, _Player] = {}
        # Agents marked as finished stay until the next call, which may hold their last observation.
        self._leaving: dict[Agent, Ending] = {}
        self._gone: dict[Agent, Tally] = {}
        self._round: _Round | None = None
        self._length = 0

    def see_off(self, observations: Observations) -> list[Exit]:
        """The exits of the agents that have been marked as finished."""
        if not self._leaving:
            return []
        everyone = self._leaving.pop(EVERYONE, None)
        endings = (dict.fromkeys(self._players, everyone) if everyone else {}) | self._leaving
        self._leaving = {EVERYONE: everyone} if everyone else {}
        for agent in endings.keys() - self._players.keys():
            self._gone.setdefault(agent, Tally(0, 0.0))
        return [
            self._exit(agent, ending, observations.get(agent, self._players[agent].observation))
            for agent, ending in endings.items()
            if agent in self._players
        ]

    def observe(
        self, observations: Observations, logged: Mapping[Agent, Choice] | None = None
    ) -> list[Turn]:
        """A turn for each agent that has not finished. ``act`` or ``withdraw`` must follow."""
        turns, may_have_finished = [], self._gone or self._leaving
        for agent, observation in observations.items():
            if may_have_finished and self._has_finished(agent):
                continue
            step = None
            released: tuple[Step, ...] = ()
            if (player := self._players.get(agent)) is not None:
                player.is_asking = True
                step = self._complete(agent, player, observation)
                released = self._hold_back(player, step) if self._window else (step,)
            choice = logged[agent] if logged else None
            turns.append(Turn(self.episode, agent, observation, step, released, choice))
        return turns

    def act(self, decided: Sequence[tuple[Turn, Choice]]) -> None:
        players, round_ = self._players, self._round
        if (
            round_ is None
            or not round_.is_open
            or any(turn.completed and players[turn.agent].round is round_ for turn, _ in decided)
        ):
            round_ = self._round = _Round(round_.number + 1 if round_ else 0)
        round_.incomplete_steps += len(decided)
        for turn, choice in decided:
            if turn.completed is None:
                players[turn.agent] = _Player(turn.observation, choice, round_)
                continue
            player = players[turn.agent]
            player.observation, player.choice, player.round = turn.observation, choice, round_
            player.index += 1
            player.is_asking = False
            self._count(player, turn.released)

    def withdraw(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            if (step := turn.completed) is None:
                continue
            player = self._players[turn.agent]
            if player.held is not None:
                step = player.held.pop()  # A late reward may have reached it meanwhile.
                player.held.extendleft(turn.released)
            player.reward += step.reward
            player.info = step.info | player.info
            player.round.incomplete_steps += 1
            player.is_asking = False

    def log(
        self, call: Call, observations: Observations, choices: Mapping[Agent, Choice]
    ) -> list[Event]:
        for agent in observations.keys() ^ choices.keys():
            if not self._has_finished(agent):
                raise InvalidAction(
                    f"{call.about(agent)}: the agent is in only one of the two dicts. The episode "
                    "is unchanged; pass an observation and an action for each agent that acts."
                )
        exits, turns = self.see_off(observations), self.observe(observations, choices)
        if turns:
            self.act([(turn, choices[turn.agent]) for turn in turns])
        return [*exits, *turns]

    def reward(self, call: Call, returns: Returns) -> list[Agent]:
        """Returns the agents whose reward is left out, because they have not acted yet."""
        earned, endings, step = returns.earned, returns.endings, returns.step
        if self._gone or step is not None:
            for agent, (reward, _) in earned.items():
                self._require_reachable(call.about(agent), reward, step)
        too_early = []
        for agent, (reward, info) in earned.items():
            player = self._players.get(agent)
            if player is None:
                too_early += [] if agent in self._gone else [agent]
            elif step is None or (step == player.index and not player.is_asking):
                player.reward += reward
                player.info.update(info)
            else:
                _amend(player, step, reward, info)
        if self._round is not None and (step is None or endings):
            self._round.is_open = False
        if endings:
            self._leaving = {**endings, **self._leaving}
        return too_early

    def end(self, observations: Observations, ending: Ending, now: float) -> list[Event]:
        if self._leaving.get(EVERYONE) is not Ending.TRUNCATED:
            self._leaving[EVERYONE] = ending
        return self._summed_up(self.see_off(observations), now)

    def abandon(self, now: float) -> list[Event]:
        exits = self.see_off({})
        exits += [self._exit(agent, Ending.TRUNCATED, None) for agent in list(self._players)]
        return self._summed_up(exits, now)

    def _has_finished(self, agent: Agent) -> bool:
        return agent in self._gone or agent in self._leaving or EVERYONE in self._leaving

    def _complete(
        self, agent: Agent, player: _Player, observation: Any, ending: Ending | None = None
    ) -> Step:
        """Makes a step of the latest action. Rewards from now on are for the next action."""
        player.round.incomplete_steps -= 1
        step = Step(
            self.episode,
            player.index,
            player.observation,
            player.choice,
            player.reward,
            player.info,
            observation,
            ending,
            agent,
            not player.round.incomplete_steps,
            player.round.number,
        )
        player.reward, player.info = 0.0, {}
        return step

    def _hold_back(self, player: _Player, step: Step) -> tuple[Step, ...]:
        """Returns what falls out of the reward window."""
        if player.held is None:
            player.held = deque()
        player.held.append(step)
        return (player.held.popleft(),) if len(player.held) > self._window else ()

    def _count(self, player: _Player, released: tuple[Step, ...]) -> None:
        for step in released:
            self._length += step.counts
            player.length += 1
            player.total_reward += step.reward

    def _exit(self, agent: Agent, ending: Ending, observation: Any) -> Exit:
        player = self._players.pop(agent)
        last = None if observation is None else self._complete(agent, player, observation, ending)
        released = (*(player.held or ()), *([last] if last else ()))
        self._count(player, released)
        self._gone[agent] = Tally(player.length, player.total_reward)
        return Exit(self.episode, agent, last, released, ending)

    def _summed_up(self, exits: list[Exit], now: float) -> list[Event]:
        if self._round is None:
            return []
        tallies = {agent: tally for agent, tally in self._gone.items() if tally.length}
        # Abandoned agents leave rounds incomplete, and those were never counted.
        length = max([self._length, *(tally.length for tally in tallies.values())])
        total_reward = sum(tally.total_reward for tally in tallies.values())
        ending = self._leaving.get(EVERYONE, Ending.TRUNCATED)
        summary = Summary(length, total_reward, now - self._started, ending, tallies)
        return [*exits, End(self.episode, summary)]

    def _require_reachable(self, call: Call, reward: float, step: int | None) -> None:
        if call.agent in self._gone:
            if reward:
                raise StepGone(
                    f"{call}: the agent has finished, and reward_window holds steps back only "
                    "until then. The episode is unchanged; mark an agent as done after its last "
                    "reward."
                )
            return
        if step is None:
            return
        player = self._players.get(call.agent)
        if player is None or step > player.index:
            raise InvalidReward(
                f"{call}: step={step}, but there have been {player.index + 1 if player else 0} "
                "actions. The episode is unchanged; count them from 0."
            )
        oldest = player.held[0].index if player.held else player.index + player.is_asking
        if step < oldest:
            raise StepGone(
                f"{call}: step {step} has gone to the learner, since reward_window={self._window}. "
                "The episode is unchanged; for a reward this late, build the env with "
                f"reward_window={oldest - step + self._window} or more."
            )


def _amend(player: _Player, index: int, reward: float, info: dict[Any, Any]) -> None:
    assert player.held is not None
    place = index - player.held[0].index
    step = player.held[place]
    player.held[place] = dataclasses.replace(
        step, reward=step.reward + reward, info=step.info | info, is_amended=True
    )
