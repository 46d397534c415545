"""A client's side of its episodes.

It runs the same state machine as the server, so a bad call fails here, at once and in the same
words. A call that is known to be good need not be sent before something depends on it.
"""

import itertools
import re
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from external_env import errors
from external_env.core import values
from external_env.core.desk import Decided, Observed
from external_env.core.episodes import Episodes
from external_env.core.intake import Call
from external_env.core.play import Observations, Returns
from external_env.core.records import Agent, Choice, Chooser, Ending, Event, Turn
from external_env.core.spaces import Spaces
from external_env.net import protocol as wire
from external_env.net.codec import Codec, plain_info
from external_env.net.connection import Link

_MOST_UNSENT = 128
_LONGEST_UNSENT_S = 1.0
_PLAIN_ID, _NOT_PLAIN = re.compile(r"[\w .:/-]{1,70}"), re.compile(r"[^\w .:/-]+")
_NOW = 0.0  # The server keeps the time.


@dataclass(slots=True)
class Unsent:
    """One episode's calls that the server has not heard yet."""

    wire_id: str
    calls: list[Any] = field(default_factory=list)
    size: int = 0
    sent: float = 0.0
    info_bytes: int = 0


class Mirror:
    """The backend of a client with remote inference. Thread-safe."""

    def __init__(self, link: Link, spaces: Spaces, welcome: wire.Welcome) -> None:
        self._link, self._limits = link, welcome.limits
        self._codec, self._many = Codec(spaces), spaces.is_multi_agent
        self._readers = {
            a: values.reader(pair.action, "action") for a, pair in spaces.pairs.items()
        }
        self._episodes = Episodes(None, None, welcome.reward_window)
        self._unsent: dict[Hashable, Unsent] = {}
        self._orphans: list[wire.AbandonEpisode] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_closed = False
        self._server_version = 0

    def start(self, call: Call, training_enabled: bool) -> None:
        with self._lock:
            self._admit(call)
            self._episodes.start(call, training_enabled, _NOW)
            own = self._unsent[call.episode_id] = Unsent(self._wire_id(call.episode_id))
        self._send({call: own}, wire.StartEpisode(own.wire_id, training_enabled), is_vital=True)

    def require(self, call: Call) -> None:
        with self._lock:
            self._admit(call)
            self._episodes.require(call)

    def ask(self, observed: Observed) -> Decided:
        with self._lock:
            self._admit(observed[0][0])
            _, turns = self._episodes.ask(observed)
            own = {call: self._unsent[call.episode_id] for call, _ in observed}
        try:
            choices = self._choose(observed, own, turns)
        except BaseException as error:
            with self._lock:
                self._episodes.withdraw(turns, _NOW)
            if not isinstance(
                error, errors.ActionTimeout | errors.PolicyFailed | errors.InvalidCall
            ):
                self._give_up(own, error)
            elif isinstance(error, errors.UnknownEpisode):
                self._give_up(
                    {c: u for c, u in own.items() if repr(u.wire_id) in str(error)}, error
                )
            raise
        with self._lock:
            self._episodes.answer(turns, choices, _NOW)
        for each in own.values():
            each.info_bytes = 0
        return zip(turns, choices, strict=True)

    def log(self, call: Call, observations: Observations, choices: Mapping[Agent, Choice]) -> None:
        with self._lock:
            self._admit(call)
            self._episodes.log(call, observations, choices, _NOW)
            own = self._unsent[call.episode_id]
            own.info_bytes = 0
        self._logged(call, own, self._log_message(own, observations, choices))

    def reward(self, call: Call, returns: Returns) -> list[Agent]:
        earned, endings, step = returns.earned, returns.endings, returns.step
        name = self._codec.name_agents
        with self._lock:
            self._admit(call)
            self._episodes.require(call)
            own, info, size = self._unsent[call.episode_id], None, 0
            if any(info for _, info in earned.values()):
                infos = name({agent: info for agent, (_, info) in earned.items()})
                info, size = plain_info(call, infos, self._limits.info_bytes - own.info_bytes)
            too_early = self._episodes.reward(call, returns, _NOW)
            rewards = name({agent: reward for agent, (reward, _) in earned.items()})
            message = wire.LogReturns(own.wire_id, rewards, info, step)
            if endings:
                message.multiagent_done_dict = name(dict.fromkeys(endings, True))
                message.truncated_dict = name(
                    {a: e is Ending.TRUNCATED for a, e in endings.items()}
                )
            own.info_bytes += size
            own.calls.append(message)
            own.size += size
        self._send_if_full(call, own)
        return too_early

    def end(self, call: Call, observations: Observations, ending: Ending) -> Sequence[Event]:
        with self._lock:
            self._admit(call)
            events = self._episodes.end(call, observations, ending, _NOW)
            own = self._unsent.pop(call.episode_id)
        observation = self._codec.encode("observation", observations, binary=True)
        message = wire.EndEpisode(own.wire_id, observation, ending is Ending.TRUNCATED)
        self._send({call: own}, message, is_vital=True)
        return events

    def close(self) -> None:
        """Hands over what it can, and ends the open episodes as truncated."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            calls: list[Any] = [
                call
                for own in self._unsent.values()
                for call in (*own.calls, wire.AbandonEpisode(own.wire_id))
            ]
        with suppress(errors.ExternalEnvError):
            for batch in () if was_closed else self._batches(calls):
                self._link.request(batch, may_retry=False)

    # What local inference overrides.

    def _choose(
        self, observed: Observed, own: dict[Call, Unsent], turns: list[Turn]
    ) -> list[Choice]:
        ids: list[Any] = [each.wire_id for each in own.values()]
        encoded = [self._codec.encode("observation", each, binary=True) for _, each in observed]
        if observed[0][0].name == "get_action":
            results = [self._send(own, wire.GetAction(ids[0], encoded[0]))]
        else:
            results = self._send(own, wire.GetActions(ids, encoded))
        actions = {
            call.episode_id: self._codec.decode("action", call, result)
            for call, result in zip(own, results, strict=True)
        }
        choices = []
        for turn in turns:
            action = (
                actions[turn.episode.id][turn.agent] if self._many else actions[turn.episode.id]
            )
            choices.append(Choice(self._readers[turn.agent](action, []), Chooser.POLICY))
        return choices

    def _logged(self, call: Call, own: Unsent, message: wire.LogAction) -> None:
        self._send({call: own}, message, is_vital=True)

    # Sending.

    def _log_message(
        self, own: Unsent, observations: Observations, choices: Mapping[Agent, Choice]
    ) -> wire.LogAction:
        codec = self._codec
        return wire.LogAction(
            own.wire_id,
            codec.encode("observation", observations, binary=True),
            codec.encode(
                "action", {a: choice.action for a, choice in choices.items()}, binary=True
            ),
            codec.name_agents({agent: choice.logp for agent, choice in choices.items()}),
        )

    def _send_if_full(self, call: Call, own: Unsent) -> None:
        is_full = len(own.calls) >= _MOST_UNSENT or own.size >= self._limits.message_bytes // 4
        if is_full or (len(own.calls) > 1 and time.monotonic() - own.sent > _LONGEST_UNSENT_S):
            self._send({call: own}, None, is_vital=True)

    def _send(self, own: dict[Call, Unsent], message: Any, *, is_vital: bool = False) -> Any:
        """Sends the episodes' unsent calls and then the message, whose result it returns.

        If a call ``is_vital``, it has changed the episodes here, so they are given up if it fails.
        """
        with self._lock:
            calls: list[Any] = self._orphans
            self._orphans, taken = [], [(each, each.calls) for each in own.values()]
            for each in own.values():
                calls += each.calls
                each.calls, each.size, each.sent = [], 0, time.monotonic()
        calls += [] if message is None else [message]
        outcomes: list[wire.Outcome] = []
        try:
            for batch in self._batches(calls):
                reply = self._link.request(batch)
                outcomes += reply.outcomes
            self._server_version = reply.weights_version
            for outcome in reversed(outcomes):  # The last is about the call that the user made.
                if outcome.error is not None:
                    raise _explained(outcome.error)
            return outcomes[-1].result
        except BaseException as error:
            if is_vital:
                self._give_up(own, error)
            elif isinstance(error, errors.BadRequest) and not outcomes:  # No call was made.
                with self._lock:
                    for each, unheard in taken:
                        each.calls[:0] = unheard
            raise

    @staticmethod
    def _batches(calls: list[Any]) -> list[list[Any]]:
        size = _MOST_UNSENT + 2
        return [calls[start : start + size] for start in range(0, len(calls), size)]

    def _give_up(self, own: dict[Call, Unsent], error: BaseException) -> None:
        """The server has lost these episodes, or nobody knows how far it got with them."""
        how = f"was given up after {type(error).__name__}"
        with self._lock:
            for call, each in own.items():
                if self._unsent.get(call.episode_id) is each:
                    self._episodes.abandon(call, how, _NOW)
                    if call.episode_id not in self._episodes:  # Or else ``ask`` comes back to it.
                        del self._unsent[call.episode_id]
                if not isinstance(error, errors.UnknownEpisode):
                    self._orphans.append(wire.AbandonEpisode(each.wire_id))
            del self._orphans[: -self._limits.episodes_per_client]

    def _wire_id(self, episode_id: Hashable) -> str:
        """A plain string as it is; any other id by a likeness that ends in a number of its own."""
        if type(episode_id) is str and _PLAIN_ID.fullmatch(episode_id):
            return episode_id
        return f"{_NOT_PLAIN.sub('_', values.brief(episode_id))[:40]}#{next(self._numbers)}"

    def _admit(self, call: Call) -> None:
        if self._is_closed:
            raise errors.EnvClosed(f"{call}: the client was closed.")


def _explained(failure: wire.Failure) -> errors.ExternalEnvError:
    error = failure.as_exception()
    if type(error) is errors.UnknownEpisode:  # It is open here, so the server has known it.
        where = failure.message.partition("): ")[0]
        return errors.EpisodeEnded(
            f"{where}): this episode is gone, because the server has restarted. Begin another with "
            "start_episode()."
        )
    return error
