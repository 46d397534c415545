"""A client's side of its episodes.

It runs the same episode table as the server, so a bad call fails here, at once and in the same
words. A call that is known to be good need not be sent before something depends on it.
"""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

import msgspec

from external_env import errors
from external_env._core.agents import AgentsTable, table_for
from external_env._core.arguments import Site
from external_env._core.records import Call, Ending, Info, Observations, PolicyOutput
from external_env._messages import call_error
from external_env._spaces.layout import join
from external_env._spaces.spaces import Agent, Layouts, Spaces
from external_env.net._client.pool import ConnectionPool
from external_env.net._client.sender import Delivery, Outbox, Sender, explained
from external_env.net._client.waiting import deadline
from external_env.net._wire import codec
from external_env.net._wire import protocol as wire

_MOST_UNSENT = 128
_LONGEST_UNSENT_S = 1.0
# After one of these errors from the server, the episodes are as they were before the request.
_HARMLESS = errors.ActionTimeout, errors.PolicyFailed, errors.InvalidCall


class RemoteBackend:
    """The backend of a client with remote inference. Any thread may use it."""

    _needs_server = True
    """Whether calls wait for a server that is away, even those that need no answer."""

    def __init__(self, pool: ConnectionPool, spaces: Spaces, welcome: wire.Welcome) -> None:
        self._pool, self._limits = pool, welcome.limits
        self._spaces, self._codec = spaces, codec.Codec(spaces)
        self._episodes = table_for(spaces, reward_window=welcome.reward_window)
        self._outboxes: dict[Hashable, Outbox] = {}
        self.sender, self._monitor, self._lock = Sender(pool), pool.monitor, pool.monitor.lock
        self._step_bytes = {each: _step_bytes(each) for each in spaces.layouts.values()}
        self._numbers = itertools.count()
        self._is_closed = False

    def start(self, episode_id: Hashable, training_enabled: bool) -> None:
        with self._lock:
            self._admit("start_episode", (episode_id,))
            self._episodes.start(episode_id, training_enabled)
            outbox = self._outboxes[episode_id] = Outbox(episode_id, self._new_wire_id(episode_id))
            self.sender.outboxes[outbox.wire_id] = outbox
            outbox.add(wire.StartEpisode(outbox.wire_id, training_enabled))
        self._started(outbox)

    def require(self, call: str, episode_id: Hashable) -> None:
        with self._lock:
            self._admit(call, (episode_id,))
            self._episodes.get(call, episode_id)

    def request(self, call: Call) -> None:
        given = call.observations  # The server needs the last observations of finished agents too.
        with self._lock:
            self._admit(call.name, call.episode_ids)
            self._episodes.request(call)
            outboxes = [self._outboxes[each] for each in call.episode_ids]
        try:
            self._choose(call, given, outboxes)
        except BaseException as error:
            with self._lock:
                self._episodes.settle(call, "cancel")
                if not isinstance(error, _HARMLESS):
                    for outbox in outboxes:
                        self._give_up(outbox, error)
                for outbox in outboxes:
                    if outbox.error is error:
                        self._give_up(outbox, error)
            raise
        with self._lock:
            self._episodes.settle(call, "respond")
        for outbox in outboxes:
            outbox.info_bytes = 0

    def log(self, call: Call) -> None:
        given = call.observations
        with self._lock:
            self._admit(call.name, call.episode_ids)
            self._episodes.log(call)
            outbox = self._outboxes[call.episode_ids[0]]
            outbox.info_bytes = 0
            outbox.add(self._log_message(outbox, given, call.observations), self._size(given))
        self._logged(call, outbox)

    def add_reward(
        self, episode_id: Hashable, reward: float, info: Info | None, step: int | None
    ) -> bool:
        with self._lock:
            outbox, info, size = self._admit_info(episode_id, info)
            has_action = self._episodes.reward(episode_id, step) is not None
            self._hold_reward(outbox, reward, info, step, size)
            outbox.info_bytes += size
        self._send_if_full(outbox)
        return has_action

    def add_rewards(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, float],
        infos: Mapping[Agent, Info],
        endings: Mapping[Agent, Ending],
        step: int | None,
    ) -> None:
        name = self._codec.name_agents
        with self._lock:
            outbox, info, size = self._admit_info(episode_id, any(infos.values()) and name(infos))
            cast(AgentsTable, self._episodes).reward_agents(episode_id, rewards, endings, step)
            message = wire.LogReturns(outbox.wire_id, name(rewards), info, step)
            if endings:
                message.multiagent_done_dict = name(dict.fromkeys(endings, True))
                message.truncated_dict = name(
                    {a: e is Ending.TRUNCATED for a, e in endings.items()}
                )
            outbox.add(message, size)
            outbox.info_bytes += size
        self._send_if_full(outbox)

    def end(self, call: Call, ending: Ending) -> None:
        observation, size = (
            self._encode_observations(call.observations),
            self._size(call.observations),
        )
        with self._lock:
            self._admit(call.name, call.episode_ids)
            self._episodes.end(call, ending)
            outbox = self._outboxes.pop(call.episode_ids[0])
            outbox.add(
                wire.EndEpisode(outbox.wire_id, observation, ending is Ending.TRUNCATED), size
            )
            outbox.is_ended = True
        self._ended(outbox)

    def close(self, timeout_s: float) -> None:
        """Sends what it can, and ends the open episodes as truncated."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self.sender.close(timeout_s)

    # The next five methods are what differs with local inference.

    def _started(self, outbox: Outbox) -> None:
        self._flush(outbox)

    def _ended(self, outbox: Outbox) -> None:
        self._flush(outbox)

    def _choose(self, call: Call, given: list[Observations], outboxes: list[Outbox]) -> None:
        """Sets the ``output`` of each of the call's observations."""
        if self._spaces.is_multi_agent:
            encoded = list(map(self._encode_observations, by_episode(call, given).values()))
        else:
            layout, values = given[0].layouts.observation, given[0].values
            encoded = [codec.encode(layout, values, row) for row in range(len(outboxes))]
        results = self._request_actions(call, outboxes, encoded)
        actions = {
            episode_id: self._codec.decode("action", call.name, episode_id, result)
            for episode_id, result in zip(call.episode_ids, results, strict=True)
        }
        for each in call.observations:
            own = [actions[episode_id] for episode_id in each.episode_ids]
            own = [by_agent[each.agent] for by_agent in own] if self._spaces.is_multi_agent else own
            each.output = PolicyOutput(join(list(map(each.layouts.action.batch, own))))

    def _logged(self, call: Call, outbox: Outbox) -> None:
        self._flush(outbox, is_urgent=False)

    def _hold_reward(
        self, outbox: Outbox, reward: float, info: Any, step: int | None, info_size: int
    ) -> None:
        outbox.add(wire.LogReturns(outbox.wire_id, reward, info, step), info_size)

    # Sending.

    def _encode_observations(self, observations: Iterable[Observations]) -> Any:
        return self._codec.name_agents(
            {
                o.agent: codec.encode(o.layouts.observation, o.values)
                for o in observations
                if o.values
            }
        )

    def _log_message(
        self, outbox: Outbox, given: Sequence[Observations], acting: Sequence[Observations]
    ) -> wire.LogAction:
        return wire.LogAction(
            outbox.wire_id,
            self._encode_observations(given),
            self._by_agent(
                acting, lambda o, output: codec.encode(o.layouts.action, output.actions)
            ),
            self._by_agent(acting, lambda _, output: known_logp(output, 0)),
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
            self._flush(outbox, is_urgent=False)

    def _flush(self, outbox: Outbox, *, is_urgent: bool = True) -> None:
        """Sends an episode's calls, which have been accepted here, and waits if it should.

        Behind calls that are late, only an urgent call uses up its deadline, and only while the
        server is answering. That slows the caller enough for the backlog to shrink.
        """
        sender, until = self.sender, deadline.get()
        if until < math.inf:
            if sender.is_behind and not (is_urgent and self._monitor.is_responsive):
                until = 0.0
        elif self._needs_server and not is_urgent and sender.is_late(outbox):
            until = 0.0
        try:
            sender.flush(outbox, until, needs_server=self._needs_server)
            if outbox.error is not None:
                raise outbox.error
        except BaseException as error:
            with self._lock:
                self._give_up(outbox, error)
            raise

    def _request_actions(self, call: Call, outboxes: list[Outbox], encoded: list[Any]) -> list[Any]:
        """Returns the server's actions for each episode.

        Actions that may come too late, or in several replies, are provisional. The server stores
        them only once it hears that the caller has had them.
        """
        ids, until = [outbox.wire_id for outbox in outboxes], deadline.get()
        is_provisional = until < math.inf
        message: wire.CallMessage = wire.GetActions(ids, encoded, is_provisional)
        if is_single := call.name == "get_action":
            message = wire.GetAction(ids[0], encoded[0], is_provisional)
        try:
            requests = [self._pool.encode(message)]
        except errors.BadRequest:
            if is_single:
                raise
            requests, is_provisional = self._in_halves(ids, encoded), True
        delivery = self.sender.request(
            outboxes, requests, until, _confirm if is_provisional else None
        )
        for outbox in outboxes:
            if outbox.error is not None:
                raise outbox.error
        if delivery is None or delivery.is_left:
            if delivery is None and call.finished and is_provisional:
                with self._lock:  # The server must still get the last observations.
                    for outbox, each in zip(outboxes, encoded, strict=True):
                        outbox.add(wire.GetAction(outbox.wire_id, each, True))
            raise too_late(call.name, call.episode_ids[0])
        for outcome in delivery.responses:
            if outcome.error is not None:
                raise self._note_refusal(outcome.error, outboxes)
        results = [outcome.result for outcome in delivery.responses]
        return results if is_single else list(itertools.chain(*results))

    def _in_halves(self, ids: list[Any], encoded: list[Any]) -> list[msgspec.Raw]:
        try:
            return [self._pool.encode(wire.GetActions(ids, encoded, True))]
        except errors.BadRequest:
            if not (half := len(ids) // 2):
                raise
        first = self._in_halves(ids[:half], encoded[:half])
        return first + self._in_halves(ids[half:], encoded[half:])

    def _note_refusal(self, failure: wire.Failure, outboxes: list[Outbox]) -> Exception:
        error = explained(failure, outboxes)
        if isinstance(error, errors.UnknownEpisode):
            with self._lock:
                meant = [each for each in outboxes if each.episode_id == error.episode_id]
                for outbox in meant or outboxes:
                    self.sender.give_up(outbox, error, is_gone=bool(meant))
        return error

    def _give_up(self, outbox: Outbox, error: BaseException) -> None:
        """Ends an episode here and on the server. It needs the lock held."""
        if outbox.error is None:
            self.sender.give_up(outbox, error)
        how = f"was given up after {type(error).__name__}"
        # An episode that is waiting for an action stays, until ``request`` comes back here.
        is_open = self._outboxes.get(outbox.episode_id) is outbox
        if is_open and self._episodes.abandon(outbox.episode_id, how):
            del self._outboxes[outbox.episode_id]

    def _size(self, observations: Iterable[Observations]) -> int:
        return sum([self._step_bytes[each.layouts] for each in observations])

    def _new_wire_id(self, episode_id: Hashable) -> str | int:
        """Returns the id itself if the protocol takes it, or else its text."""
        wire_id: str | int = codec.encodable(str(episode_id))[:180]
        if type(episode_id) is int and abs(episode_id) < 2**53:
            wire_id = episode_id
        while wire_id in self.sender.outboxes:
            wire_id = f"{str(wire_id)[:180]}#{next(self._numbers)}"
        return wire_id

    def _admit(self, call: str, episode_ids: Sequence[Hashable]) -> None:
        """Raises unless a call may go on. It needs the lock held, and waits for room."""
        sender = self.sender
        if sender.is_full and not self._monitor.wait_for(
            lambda: not sender.is_full, deadline.get()
        ):
            raise errors.ActionTimeout(
                f"{call}: the client's backlog for the server is full, and did not shrink within "
                "timeout_s. Nothing has changed."
            )
        if self._is_closed:
            raise call_error(errors.EnvClosed, call, episode_ids[0], "the client was closed.")
        for episode_id in episode_ids:
            try:
                outbox = self._outboxes[episode_id]
            except (KeyError, TypeError):  # The episode table is going to say what is wrong.
                continue
            if outbox.error is not None:  # It failed in the background.
                self._give_up(outbox, outbox.error)
                raise outbox.error

    def _admit_info(self, episode_id: Hashable, info: Any) -> tuple[Any, Any, int]:
        """Returns the episode's outbox if it is open, and the info for the wire with its size."""
        self._admit("log_returns", (episode_id,))
        try:
            outbox = self._outboxes[episode_id]
        except (KeyError, TypeError):  # The episode table is going to say what is wrong.
            return None, None, 0
        if not info:
            return outbox, None, 0
        room = min(self._limits.info_bytes - outbox.info_bytes, self._limits.message_bytes // 2)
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


def _confirm(delivery: Delivery) -> None:
    """Confirms provisional actions, ahead of any reward that came while they were awaited."""
    if not (delivery.is_left or any(outcome.error for outcome in delivery.responses)):
        for outbox in delivery.outboxes:
            outbox.messages.insert(0, wire.ConfirmAction(outbox.wire_id))


def too_late(call: str, episode_id: Hashable) -> errors.ActionTimeout:
    text = (
        "no action came within timeout_s; the server is busy or away. The episode is unchanged; "
        "ask again, or act yourself and call log_action()."
    )
    return call_error(errors.ActionTimeout, call, episode_id, text)


def _step_bytes(layouts: Layouts) -> int:
    """Returns an upper bound on what a step takes in a message, with its distribution."""
    numbers = sum(leaf.size * leaf.dtype.itemsize for leaf in layouts.observation.leaves)
    for leaf in layouts.action.leaves:
        inputs = (
            2 * leaf.size if leaf.is_continuous else (leaf.high - leaf.low.astype(float) + 1).sum()
        )
        numbers += 16 * leaf.size + 4 * int(min(inputs, 2**17))
    return 128 + numbers
