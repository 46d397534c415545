"""The episode state machine: which calls are legal. ``play`` makes the records.

An open episode is always in one of three states, and a refused call leaves it where it was::

               ask      answer   withdraw   log      reward    end, abandon
    new        asking   -        -          acting   (dropped) forgotten
    asking     busy     acting   as before  busy     asking    busy
    acting     asking   -        -          acting   acting    forgotten

Not thread-safe, and it has no clock: the broker brings both.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from external_env.core.intake import Call
from external_env.core.play import Observations, Play, Returns
from external_env.core.records import Agent, Choice, Ending, Episode, Event, Exit, Turn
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
    play: Play
    asking: bool = False
    waiting_callers: int = 0


class Episodes:
    """The open episodes of one env. No call costs more because many are open."""

    def __init__(
        self, max_concurrent: int | None, timeout_s: float | None, reward_window: int = 0
    ) -> None:
        self._reward_window = reward_window
        self._max_concurrent = max_concurrent
        self.timeout_s = timeout_s
        self._open: dict[Hashable, _Open] = {}
        # When each episode that no caller is waiting in was last used, oldest first.
        self._idle_since: OrderedDict[Hashable, float] = OrderedDict()
        self._how_ended: OrderedDict[Hashable, str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, episode_id: Hashable) -> bool:
        return episode_id in self._open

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
        play = Play(Episode(call.episode_id, training_enabled), now, self._reward_window)
        state = self._open[call.episode_id] = _Open(play)
        self._touch(state, now)

    def ask(self, observed: Sequence[tuple[Call, Observations]]) -> tuple[list[Exit], list[Turn]]:
        """Opens turns in each episode, or in none. ``answer`` or ``withdraw`` must follow.

        The exits are those of agents that had finished before, and stand whatever comes.
        """
        states = [self._free(call) for call, _ in observed]
        exits: list[Exit] = []
        turns: list[Turn] = []
        for state, (_, observations) in zip(states, observed, strict=True):
            exits += state.play.see_off(observations)
            if own := state.play.observe(observations):
                self._hold(state)
                state.asking = True
                turns += own
        return exits, turns

    def answer(self, turns: Sequence[Turn], choices: Sequence[Choice], now: float) -> None:
        by_episode: dict[Episode, list[tuple[Turn, Choice]]] = {}
        for pair in zip(turns, choices, strict=True):
            by_episode.setdefault(pair[0].episode, []).append(pair)
        for episode, own in by_episode.items():
            self._stop_asking(episode, now).act(own)

    def withdraw(self, turns: Sequence[Turn], now: float) -> None:
        """Puts the episodes back as if the turns had never been asked for."""
        for episode, own in itertools.groupby(turns, lambda turn: turn.episode):
            self._stop_asking(episode, now).withdraw(own)

    def log(
        self, call: Call, observations: Observations, choices: Mapping[Agent, Choice], now: float
    ) -> list[Event]:
        state = self._free(call)
        events = state.play.log(call, observations, choices)
        self._touch(state, now)
        return events

    def reward(self, call: Call, returns: Returns, now: float) -> list[Agent]:
        """Returns the agents whose reward is left out, because they have not acted yet."""
        if returns.step is not None and self._find(call) is None and self._how(call):
            raise EpisodeEnded(
                f"{call}: this episode {self._how(call)}, and reward_window holds steps back only "
                "until then. Log late rewards before end_episode()."
            )
        state = self._get(call)
        too_early = state.play.reward(call, returns)
        self._touch(state, now)
        return too_early

    def end(
        self, call: Call, observations: Observations, ending: Ending, now: float
    ) -> list[Event]:
        """Like the two methods below, returns no event for an episode without an action."""
        state = self._free(call)
        self._forget(state, "has ended")
        return state.play.end(observations, ending, now)

    def expire(self, now: float) -> list[list[Event]]:
        """Abandons the episodes that nobody has called for ``timeout_s``."""
        ends: list[list[Event]] = []
        while self._idle_since and (due := self.next_expiry()) is not None and due <= now:
            state = self._open[next(iter(self._idle_since))]
            how = f"was truncated after episode_timeout_s={self.timeout_s} without a call"
            ends.append(self._abandon(state, how, now))
        return ends

    def abandon(self, call: Call, how: str, now: float) -> list[Event]:
        """Does nothing unless the episode is open and nobody is waiting for an action in it."""
        state = self._find(call)
        return [] if state is None or state.asking else self._abandon(state, how, now)

    def abandon_all(self, now: float) -> list[list[Event]]:
        return [self._abandon(state, "has ended", now) for state in list(self._open.values())]

    def next_expiry(self) -> float | None:
        if self.timeout_s is None or not self._idle_since:
            return None
        return next(iter(self._idle_since.values())) + self.timeout_s

    def require(self, call: Call) -> None:
        """Raises unless the episode is open."""
        self._get(call)

    def hold(self, call: Call) -> Episode:
        """Keeps an episode from expiring, until ``release``: its caller is waiting for us."""
        state = self._free(call)
        self._hold(state)
        return state.play.episode

    def release(self, episode: Episode, now: float) -> None:
        state = self._open.get(episode.id)
        if state is not None and state.play.episode is episode:  # Another thread may have ended it.
            state.waiting_callers -= 1
            self._touch(state, now)

    def _hold(self, state: _Open) -> None:
        state.waiting_callers += 1
        self._idle_since.pop(state.play.episode.id, None)

    def _stop_asking(self, episode: Episode, now: float) -> Play:
        state = self._open[episode.id]
        state.asking = False
        state.waiting_callers -= 1
        self._touch(state, now)
        return state.play

    def _touch(self, state: _Open, now: float) -> None:
        if self.timeout_s is not None and not state.waiting_callers:
            episode_id = state.play.episode.id
            self._idle_since[episode_id] = now
            self._idle_since.move_to_end(episode_id)

    def _abandon(self, state: _Open, how: str, now: float) -> list[Event]:
        self._forget(state, how)
        return state.play.abandon(now)

    def _forget(self, state: _Open, how: str) -> None:
        episode_id = state.play.episode.id
        del self._open[episode_id]
        self._idle_since.pop(episode_id, None)
        self._how_ended[episode_id] = how
        if len(self._how_ended) > _REMEMBERED_ENDINGS:
            self._how_ended.popitem(last=False)

    def _how(self, call: Call) -> str | None:
        return self._how_ended.get(call.episode_id)

    def _find(self, call: Call) -> _Open | None:
        try:
            return self._open.get(call.episode_id)
        except TypeError:
            raise InvalidCall(
                f"{call}: the id is not hashable. Use a string, a number or a tuple."
            ) from None

    def _get(self, call: Call) -> _Open:
        try:
            return self._open[call.episode_id]
        except (KeyError, TypeError):
            self._find(call)  # Explains an id that is not hashable.
        if how := self._how(call):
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
