"""A client's side of its episodes.

It runs the same episode table as the server, so a bad call fails here, at once and in the same
words. A call that is known to be good need not be sent before something depends on it.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from external_env import errors
from external_env._core.agents import AgentsTable, table_for
from external_env._core.arguments import Site
from external_env._core.layout import join
from external_env._core.messages import call_error
from external_env._core.records import Call, Ending, Info, Observations, PolicyOutput
from external_env._core.spaces import Agent, Spaces
from external_env.net._client.pool import ConnectionPool
from external_env.net._wire import codec
from external_env.net._wire import protocol as wire

_MOST_UNSENT = 128
_LONGEST_UNSENT_S = 1.0


@dataclass(slots=True, eq=False)
class Outbox:
    """One episode's calls that the server has not heard yet."""

    episode_id: Hashable
    wire_id: str | int
    messages: list[Any] = field(default_factory=list)
    """Each is a call, or has a method ``to_call``."""
    num_calls: int = 0
    size: int = 0
    sent: float = 0.0
    info_bytes: int = 0

    def add(self, message: Any, size: int) -> None:
        self.messages.append(message)
        self.num_calls += 1
        self.size += size

    def take(self) -> list[Any]:
        calls = [m if isinstance(m, wire.Call) else m.to_call(self.wire_id) for m in self.messages]
        self.messages, self.num_calls, self.size, self.sent = [], 0, 0, time.monotonic()
        return calls


class RemoteBackend:
    """The backend of a client with remote inference. Any thread may use it."""

    def __init__(self, pool: ConnectionPool, spaces: Spaces, welcome: wire.Welcome) -> None:
        self._pool, self._limits = pool, welcome.limits
        self._spaces, self._codec = spaces, codec.Codec(spaces)
        self._episodes = table_for(spaces, reward_window=welcome.reward_window)
        self._outboxes: dict[Hashable, Outbox] = {}
        self._wire_ids: set[str | int] = set()
        self._orphans: list[wire.AbandonEpisode] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_closed = False
        self._server_version = 0

    def start(self, episode_id: Hashable, training_enabled: bool) -> None:
        with self._lock:
            self._admit("start_episode", episode_id)
            self._episodes.start(episode_id, training_enabled)
            outbox = self._outboxes[episode_id] = Outbox(episode_id, self._new_wire_id(episode_id))
        self._send([outbox], wire.StartEpisode(outbox.wire_id, training_enabled), is_vital=True)

    def require(self, call: str, episode_id: Hashable) -> None:
        with self._lock:
            self._admit(call, episode_id)
            self._episodes.get(call, episode_id)

    def request(self, call: Call) -> None:
        given = call.observations  # The server needs the last observations of finished agents too.
        with self._lock:
            self._admit(call.name, call.episode_ids[0])
            self._episodes.request(call)
            outboxes = [self._outboxes[each] for each in call.episode_ids]
        try:
            self._choose(call, given, outboxes)
        except BaseException as error:
            with self._lock:
                self._episodes.settle(call, "cancel")
            if isinstance(error, errors.UnknownEpisode):
                gone = [each for each in outboxes if each.episode_id == error.episode_id]
                self._give_up(gone or outboxes, error)
            elif not isinstance(
                error, errors.ActionTimeout | errors.PolicyFailed | errors.InvalidCall
            ):
                self._give_up(outboxes, error)
            raise
        with self._lock:
            self._episodes.settle(call, "respond")
        for outbox in outboxes:
            outbox.info_bytes = 0

    def log(self, call: Call) -> None:
        given = call.observations
        with self._lock:
            self._admit(call.name, call.episode_ids[0])
            self._episodes.log(call)
            outbox = self._outboxes[call.episode_ids[0]]
            outbox.info_bytes = 0
        self._logged(call, outbox, self._log_message(outbox, given, call.observations))

    def add_reward(
        self, episode_id: Hashable, reward: float, info: Info | None, step: int | None
    ) -> bool:
        with self._lock:
            outbox, info, size = self._admit_info(episode_id, info)
            if self._episodes.reward(episode_id, step) is None:
                return False
            self._hold_reward(outbox, reward, info, step, size)
            outbox.info_bytes += size
        self._send_if_full(outbox)
        return True

    def add_rewards(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, float],
        infos: Mapping[Agent, Info],
        endings: Mapping[Agent, Ending],
        step: int | None,
    ) -> list[Agent]:
        name = self._codec.name_agents
        with self._lock:
            outbox, info, size = self._admit_info(episode_id, any(infos.values()) and name(infos))
            found = cast(AgentsTable, self._episodes).reward_agents(
                episode_id, rewards, endings, step
            )
            message = wire.LogReturns(outbox.wire_id, name(rewards), info, step)
            if endings:
                message.multiagent_done_dict = name(dict.fromkeys(endings, True))
                message.truncated_dict = name(
                    {a: e is Ending.TRUNCATED for a, e in endings.items()}
                )
            outbox.add(message, size)
            outbox.info_bytes += size
        self._send_if_full(outbox)
        return [agent for agent, trajectory in found.items() if trajectory is None]

    def end(self, call: Call, ending: Ending) -> None:
        observation = self._encode_observations(call.observations)
        with self._lock:
            self._admit(call.name, call.episode_ids[0])
            self._episodes.end(call, ending)
            outbox = self._outboxes.pop(call.episode_ids[0])
        try:
            message = wire.EndEpisode(outbox.wire_id, observation, ending is Ending.TRUNCATED)
            self._send([outbox], message, is_vital=True)
        finally:
            self._wire_ids.discard(outbox.wire_id)

    def close(self) -> None:
        """Sends what it can, and ends the open episodes as truncated."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            calls = [
                call
                for outbox in self._outboxes.values()
                for call in (*outbox.take(), wire.AbandonEpisode(outbox.wire_id))
            ]
        with suppress(errors.ExternalEnvError):
            for batch in () if was_closed else _batches(calls):
                self._pool.request(batch, may_retry=False)

    # The next three methods are what differs with local inference.

    def _choose(self, call: Call, given: list[Observations], outboxes: list[Outbox]) -> None:
        """Sets the ``output`` of each of the call's observations."""
        ids = [outbox.wire_id for outbox in outboxes]
        if self._spaces.is_multi_agent:
            encoded = list(map(self._encode_observations, by_episode(call, given).values()))
        else:
            layout, values = given[0].layouts.observation, given[0].values
            encoded = [codec.encode(layout, values, row) for row in range(len(ids))]
        if call.name == "get_action":
            results = [self._send(outboxes, wire.GetAction(ids[0], encoded[0]))]
        else:
            results = self._send(outboxes, wire.GetActions(ids, encoded))
        actions = {
            episode_id: self._codec.decode("action", call.name, episode_id, result)
            for episode_id, result in zip(call.episode_ids, results, strict=True)
        }
        for each in call.observations:
            own = [actions[episode_id] for episode_id in each.episode_ids]
            own = [by_agent[each.agent] for by_agent in own] if self._spaces.is_multi_agent else own
            each.output = PolicyOutput(join(list(map(each.layouts.action.batch, own))))

    def _logged(self, call: Call, outbox: Outbox, message: wire.LogAction) -> None:
        self._send([outbox], message, is_vital=True)

    def _hold_reward(
        self, outbox: Outbox, reward: float, info: Any, step: int | None, info_size: int
    ) -> None:
        outbox.add(wire.LogReturns(outbox.wire_id, reward, info, step), info_size)

    # Sending.

    def _encode_observations(self, observations: Iterable[Observations], row: int = 0) -> Any:
        return self._codec.name_agents(
            {
                o.agent: codec.encode(o.layouts.observation, o.values, row)
                for o in observations
                if o.values
            }
        )

    def _log_message(
        self,
        outbox: Outbox,
        given: Sequence[Observations],
        acting: Sequence[Observations],
        row: int = 0,
    ) -> wire.LogAction:
        return wire.LogAction(
            outbox.wire_id,
            self._encode_observations(given, row),
            self._by_agent(
                acting, lambda o, output: codec.encode(o.layouts.action, output.actions, row)
            ),
            self._by_agent(acting, lambda _, output: known_logp(output, row)),
        )

    def _by_agent(
        self, acting: Sequence[Observations], encode: Callable[[Observations, PolicyOutput], Any]
    ) -> Any:
        return self._codec.name_agents({o.agent: encode(o, o.output) for o in acting if o.output})

    def _send_if_full(self, outbox: Outbox) -> None:
        if (
            outbox.num_calls >= _MOST_UNSENT
            or outbox.size >= self._limits.message_bytes // 4
            or (outbox.num_calls > 1 and time.monotonic() - outbox.sent > _LONGEST_UNSENT_S)
        ):
            self._send([outbox], None, is_vital=True)

    def _send(self, outboxes: list[Outbox], message: Any, *, is_vital: bool = False) -> Any:
        """Sends the episodes' unsent calls and then the message, whose result it returns.

        If a call ``is_vital``, it has changed the episodes here, so they are given up if it fails.
        """
        with self._lock:
            taken = [outbox.take() for outbox in outboxes]
            calls: list[Any] = [*self._orphans, *itertools.chain(*taken)]
            self._orphans = []
        calls += [] if message is None else [message]
        outcomes: list[wire.Outcome] = []
        try:
            for batch in _batches(calls):
                reply = self._pool.request(batch)
                outcomes += reply.outcomes
                self._server_version = reply.weights_version
            for outcome in reversed(outcomes):  # The last is about the call that the user made.
                if outcome.error is not None:
                    raise _explained(outcome.error, outboxes)
            return outcomes[-1].result if outcomes else None
        except BaseException as error:
            if is_vital:
                self._give_up(outboxes, error)
            elif isinstance(error, errors.BadRequest) and not outcomes:  # No call was made.
                with self._lock:
                    for outbox, unheard in zip(outboxes, taken, strict=True):
                        outbox.messages[:0] = unheard
            raise

    def _give_up(self, outboxes: Iterable[Outbox], error: BaseException) -> None:
        """The server has lost these episodes, or nobody knows how far it got with them."""
        with self._lock:
            for outbox in outboxes:
                is_open = self._outboxes.get(outbox.episode_id) is outbox
                # An episode that is waiting for an action stays, until ``request`` comes back here.
                how = f"was given up after {type(error).__name__}"
                if is_open and self._episodes.abandon(outbox.episode_id, how):
                    del self._outboxes[outbox.episode_id]
                    self._wire_ids.discard(outbox.wire_id)
                is_gone = isinstance(error, errors.UnknownEpisode)
                if not (
                    is_gone and cast(errors.InvalidCall, error).episode_id == outbox.episode_id
                ):
                    self._orphans.append(wire.AbandonEpisode(outbox.wire_id))
            del self._orphans[: -self._limits.episodes_per_client]

    def _new_wire_id(self, episode_id: Hashable) -> str | int:
        """Returns the id itself if the protocol takes it, or else its text."""
        wire_id: str | int = str(episode_id).encode(errors="backslashreplace").decode()[:180]
        if type(episode_id) is int and abs(episode_id) < 2**53:
            wire_id = episode_id
        while wire_id in self._wire_ids:
            wire_id = f"{str(wire_id)[:180]}#{next(self._numbers)}"
        self._wire_ids.add(wire_id)
        return wire_id

    def _admit(self, call: str, episode_id: Hashable) -> None:
        if self._is_closed:
            raise call_error(errors.EnvClosed, call, episode_id, "the client was closed.")

    def _admit_info(self, episode_id: Hashable, info: Any) -> tuple[Any, Any, int]:
        """Returns the episode's outbox if it is open, and the info for the wire with its size."""
        self._admit("log_returns", episode_id)
        try:
            outbox = self._outboxes[episode_id]
        except (KeyError, TypeError):  # The episode table is going to say what is wrong.
            return None, None, 0
        if not info:
            return outbox, None, 0
        room = self._limits.info_bytes - outbox.info_bytes
        return outbox, *codec.wire_safe_info(Site("log_returns", episode_id), info, room)


def by_episode(
    call: Call, observations: Iterable[Observations]
) -> dict[Hashable, list[Observations]]:
    """Sorts the observations of many agents by the call's episodes."""
    sorted_: dict[Hashable, list[Observations]] = {each: [] for each in call.episode_ids}
    for each in observations:
        sorted_[each.episode_ids[0]].append(each)
    return sorted_


def known_logp(output: PolicyOutput, row: int) -> float | None:
    logp = output.logp if isinstance(output.logp, float) else float(output.logp[row])
    return None if math.isnan(logp) else logp


def _batches(calls: list[Any]) -> list[list[Any]]:
    size = _MOST_UNSENT + 2
    return [calls[start : start + size] for start in range(0, len(calls), size)]


def _explained(failure: wire.Failure, outboxes: list[Outbox]) -> errors.ExternalEnvError:
    """Returns the server's error, with the caller's own id of the episode if that is known."""
    error = failure.as_exception()
    if type(error) is errors.UnknownEpisode:  # It is open here, so the server has known it.
        error = errors.EpisodeEnded(
            f"{failure.message.partition('): ')[0]}): this episode is gone, because the server has "
            "restarted. Begin another with start_episode()."
        )
    meant = [o for o in outboxes if len(outboxes) == 1 or o.wire_id == failure.episode_id]
    error.episode_id = meant[0].episode_id if meant else None
    return error
