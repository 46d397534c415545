"""The episode state machine: which calls are legal, and which records they make.

An open episode is always in one of three states, and a refused call leaves it where it was::

               ask      answer   withdraw   log      reward    end, abandon
    new        asking   -        -          acting   (dropped) forgotten
    asking     busy     acting   as before  busy     asking    busy
    acting     asking   -        -          acting   acting    forgotten

Not thread-safe, and it has no clock: the broker brings both.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from external_env.core.intake import Call
from external_env.core.records import Choice, End, Ending, Episode, Step, Summary, Turn
from external_env.errors import (
    DuplicateEpisode,
    EpisodeBusy,
    EpisodeEnded,
    InvalidCall,
    TooManyEpisodes,
    UnknownEpisode,
)

# Only so that a late call can be told why its episode is gone.
_REMEMBERED_ENDINGS = 1024


@dataclass(slots=True)
class _Open:
    episode: Episode
    started: float
    # The latest action, and what has been logged since. No choice: the episode is new.
    observation: Any = None
    choice: Choice | None = None
    reward: float = 0.0
    info: dict[Any, Any] = field(default_factory=dict)
    # Of the completed steps.
    length: int = 0
    total_reward: float = 0.0
    asking: bool = False
    waiting_callers: int = 0

    def complete(self, next_observation: Any, ending: Ending | None = None) -> Step | None:
        """Makes a step of the latest action. Rewards from now on are for the next action."""
        if self.choice is None:
            return None
        step = Step(
            self.episode,
            self.length,
            self.observation,
            self.choice,
            self.reward,
            self.info,
            next_observation,
            ending,
        )
        self.reward, self.info = 0.0, {}
        return step

    def count(self, step: Step | None) -> None:
        if step is not None:
            self.length += 1
            self.total_reward += step.reward

    def act(self, turn: Turn, choice: Choice) -> None:
        self.count(turn.completed)
        self.observation, self.choice = turn.observation, choice


class Episodes:
    """The open episodes of one env. No call costs more because many are open."""

    def __init__(self, max_concurrent: int | None, timeout_s: float | None) -> None:
        self._max_concurrent = max_concurrent
        self._timeout_s = timeout_s
        self._open: dict[Hashable, _Open] = {}
        # When each episode that no caller is waiting in was last used, oldest first.
        self._idle_since: OrderedDict[Hashable, float] = OrderedDict()
        self._how_ended: OrderedDict[Hashable, str] = OrderedDict()

    def start(self, call: Call, training_enabled: bool, now: float) -> None:
        if self._find(call) is not None:
            raise DuplicateEpisode(
                f"{call}: an episode with this id is open. End it first, or choose another id."
            )
        if len(self._open) == self._max_concurrent:
            raise TooManyEpisodes(
                f"{call}: max_concurrent={self._max_concurrent} episodes are open already. "
                "End one first, or raise max_concurrent."
            )
        self._open[call.episode_id] = _Open(Episode(call.episode_id, training_enabled), now)
        self._idle_since[call.episode_id] = now

    def ask(self, observed: Sequence[tuple[Call, Any]]) -> list[Turn]:
        """Opens a turn in each episode, or in none. ``answer`` or ``withdraw`` must follow."""
        states = [self._free(call) for call, _ in observed]
        turns = []
        for state, (call, observation) in zip(states, observed, strict=True):
            self.hold(call)
            state.asking = True
            turns.append(Turn(state.episode, observation, state.complete(observation)))
        return turns

    def answer(self, turn: Turn, choice: Choice, now: float) -> None:
        self._stop_asking(turn, now).act(turn, choice)

    def withdraw(self, turn: Turn, now: float) -> None:
        """Puts the episode back as if the turn had never been asked for."""
        state = self._stop_asking(turn, now)
        if turn.completed is not None:
            state.reward += turn.completed.reward
            state.info = turn.completed.info | state.info

    def log(self, call: Call, observation: Any, choice: Choice, now: float) -> Turn:
        state = self._free(call)
        turn = Turn(state.episode, observation, state.complete(observation), choice)
        state.act(turn, choice)
        self._touch(state, now)
        return turn

    def reward(self, call: Call, reward: float, info: dict[Any, Any], now: float) -> bool:
        """Credits the latest action. Returns False if there is none yet."""
        state = self._get(call)
        self._touch(state, now)
        if state.choice is None:
            return False
        state.reward += reward
        state.info.update(info)
        return True

    def end(self, call: Call, observation: Any, ending: Ending, now: float) -> list[End]:
        """Like the two methods below, returns no event for an episode without an action."""
        state = self._free(call)
        return self._forget(state, state.complete(observation, ending), "has ended", now)

    def expire(self, now: float) -> list[End]:
        """Abandons the episodes that nobody has called for ``timeout_s``."""
        ends: list[End] = []
        while (due := self.next_expiry()) is not None and due <= now:
            state = self._open[next(iter(self._idle_since))]
            how = f"was truncated after episode_timeout_s={self._timeout_s} without a call"
            ends += self._forget(state, None, how, now)
        return ends

    def abandon_all(self, now: float) -> list[End]:
        states = list(self._open.values())
        return [end for state in states for end in self._forget(state, None, "has ended", now)]

    def next_expiry(self) -> float | None:
        if self._timeout_s is None or not self._idle_since:
            return None
        return next(iter(self._idle_since.values())) + self._timeout_s

    def require(self, call: Call) -> None:
        """Raises unless the episode is open."""
        self._get(call)

    def hold(self, call: Call) -> Episode:
        """Keeps an episode from expiring, until ``release``: its caller is waiting for us."""
        state = self._free(call)
        state.waiting_callers += 1
        self._idle_since.pop(call.episode_id, None)
        return state.episode

    def release(self, episode: Episode, now: float) -> None:
        state = self._open.get(episode.id)
        if state is not None and state.episode is episode:  # Another thread may have ended it.
            state.waiting_callers -= 1
            self._touch(state, now)

    def _stop_asking(self, turn: Turn, now: float) -> _Open:
        state = self._open[turn.episode.id]
        state.asking = False
        self.release(turn.episode, now)
        return state

    def _touch(self, state: _Open, now: float) -> None:
        if not state.waiting_callers:
            self._idle_since[state.episode.id] = now
            self._idle_since.move_to_end(state.episode.id)

    def _forget(self, state: _Open, last: Step | None, how: str, now: float) -> list[End]:
        episode_id = state.episode.id
        del self._open[episode_id]
        self._idle_since.pop(episode_id, None)
        self._how_ended[episode_id] = how
        if len(self._how_ended) > _REMEMBERED_ENDINGS:
            self._how_ended.popitem(last=False)
        if state.choice is None:
            return []
        state.count(last)
        ending = Ending.TERMINATED if last and last.terminated else Ending.TRUNCATED
        summary = Summary(state.length, state.total_reward, now - state.started, ending)
        return [End(state.episode, last, summary)]

    def _find(self, call: Call) -> _Open | None:
        try:
            return self._open.get(call.episode_id)
        except TypeError:
            raise InvalidCall(
                f"{call}: the id is not hashable. Use a string, a number or a tuple."
            ) from None

    def _get(self, call: Call) -> _Open:
        state = self._find(call)
        if state is not None:
            return state
        if how := self._how_ended.get(call.episode_id):
            raise EpisodeEnded(f"{call}: this episode {how}. Begin another with start_episode().")
        raise UnknownEpisode(
            f"{call}: no open episode has this id. Use the id that start_episode() returned."
        )

    def _free(self, call: Call) -> _Open:
        state = self._get(call)
        if state.asking:
            raise EpisodeBusy(
                f"{call}: another thread is waiting for an action in this episode. "
                "Let that call return first, or give each thread its own episode."
            )
        return state
