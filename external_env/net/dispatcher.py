"""Makes clients' calls on the env, each exactly once. It runs on the server's event loop."""

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from external_env import errors
from external_env.core import values
from external_env.core.broker import Broker
from external_env.core.desk import Desk
from external_env.core.intake import Call
from external_env.core.records import ONLY_AGENT, Choice, Chooser
from external_env.core.runner import ExportedPolicy, Runner
from external_env.core.spaces import Spaces
from external_env.net import exported
from external_env.net import protocol as wire
from external_env.net.codec import Codec, plain_info

_POLL_S = 0.002

_log = logging.getLogger(__name__)


class Key(NamedTuple):
    """An episode's id inside the server. Messages and recordings show only the client's part."""

    client: str
    id: str | int

    def __repr__(self) -> str:
        return repr(self.id)

    def __str__(self) -> str:
        return str(self.id)


@dataclass
class _Client:
    last_seen: float
    users: int = 0
    """Open binary connections, and requests in progress."""
    info_bytes: dict[Key, int] = field(default_factory=dict)
    """For each open episode, the size of its infos since the last action."""
    latest: dict[int, tuple[int, "asyncio.Future[wire.Reply]"]] = field(default_factory=dict)
    """For each channel, its last sequence number and the reply to it."""


class Dispatcher:
    def __init__(
        self, broker: Broker, spaces: Spaces, limits: wire.Limits, *, strict: bool
    ) -> None:
        self.broker, self.limits = broker, limits
        self.runner: Runner | None = None
        self.calls: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self._warnings: list[str] = []
        self._desk = Desk(
            broker, spaces, strict=strict, largest=limits.magnitude, tell=self._warnings.append
        )
        self._codec = Codec(spaces)
        self._clients: dict[str, _Client] = {}
        self._in_progress = 0
        self._waker = _Waker()
        self._export: asyncio.Future[ExportedPolicy] | None = None

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    @property
    def is_idle(self) -> bool:
        return not self._in_progress

    def enter(self, name: str) -> None:
        """Keeps a client from being taken for gone, until ``leave``."""
        if name not in self._clients:
            if len(self._clients) >= self.limits.clients:
                raise errors.BadRequest(
                    f"The server has its limit of {self.limits.clients} clients."
                )
            self._clients[name] = _Client(time.monotonic())
        self._clients[name].users += 1

    def leave(self, name: str) -> None:
        client = self._clients[name]
        client.users -= 1
        client.last_seen = time.monotonic()
        if not (client.users or client.info_bytes or client.latest):
            del self._clients[name]

    def drop_silent_clients(self, timeout_s: float) -> None:
        for name, client in list(self._clients.items()):
            if not client.users and time.monotonic() - client.last_seen > timeout_s:
                how = f"was truncated after client_timeout_s={timeout_s:g} without its client"
                for key in client.info_bytes:
                    self.broker.abandon(Call("", key), how)
                # An episode stays open while an action is awaited in it.
                if not any(key in self.broker.open_episodes for key in client.info_bytes):
                    del self._clients[name]

    async def handle(self, request: wire.Request, *, binary: bool) -> wire.Reply:
        """Raises ``BadRequest`` if no call is made."""
        if self._in_progress >= self.limits.connections:
            raise errors.BadRequest(f"{self._in_progress} requests are waiting already.")
        if not request.client:
            if request.seq is not None:
                raise errors.BadRequest("A request with a seq must name its client.")
            return await self._reply(request, binary)
        self.enter(request.client)
        try:
            return await self._reply_once(request, binary)
        finally:
            self.leave(request.client)

    async def _reply_once(self, request: wire.Request, binary: bool) -> wire.Reply:
        # A policy is too large to keep for each channel, and harmless to send again.
        if request.seq is None or [type(call) for call in request.calls] == [wire.GetPolicy]:
            return await self._reply(request, binary)
        latest = self._clients[request.client].latest
        seq, reply = latest.get(request.channel, (-1, None))
        if request.seq < seq:
            raise errors.BadRequest(f"seq is {request.seq}, but {seq} has been made already.")
        if reply is not None and request.seq == seq:
            return await asyncio.shield(reply)
        reply = asyncio.get_running_loop().create_future()
        latest[request.channel] = request.seq, reply
        reply.set_result(await self._reply(request, binary))
        return reply.result()

    async def _reply(self, request: wire.Request, binary: bool) -> wire.Reply:
        self._in_progress += 1
        try:
            outcomes = [await self._outcome(request, call, binary) for call in request.calls]
        finally:
            self._in_progress -= 1
        return wire.Reply(outcomes, None, self.runner.weights_version if self.runner else 0)

    async def _outcome(
        self, request: wire.Request, call: wire.AnyCall, binary: bool
    ) -> wire.Outcome:
        name = str(call.__struct_config__.tag)
        self.calls[name] += 1
        try:
            if isinstance(call, wire.GetPolicy) and len(request.calls) > 1:
                raise errors.BadRequest("get_policy must be the only call of its request.")
            result = await getattr(self, f"_{name}")(request.client, call, binary)
            return wire.Outcome(result, None, self._warnings[0] if self._warnings else None)
        except errors.ExternalEnvError as error:
            self.failures[error.code] += 1
            return wire.Outcome(error=wire.Failure.of(error))
        except Exception as error:
            _log.exception("A client's %s failed", name)
            message = f"{name} failed in the server with {type(error).__name__}; see its log."
            return wire.Outcome(error=wire.Failure.of(errors.ExternalEnvError(message)))
        finally:
            self._warnings.clear()

    def _key(self, client: str, episode_id: str | int) -> Key:
        """Without a name, each episode is a client of its own, whose secret is the id."""
        key = Key(client or f"nameless {episode_id}", episode_id)
        if not client and key.client in self._clients:
            self._clients[key.client].last_seen = time.monotonic()
        return key

    def _sizes(self, key: Key) -> dict[Key, int]:
        client = self._clients.get(key.client)
        return client.info_bytes if client is not None and key in client.info_bytes else {}

    async def _wait_for_room(self) -> None:
        while not self.broker.has_room:
            await asyncio.sleep(_POLL_S)

    # One method for each call.

    async def _start_episode(self, client: str, call: wire.StartEpisode, binary: bool) -> Any:
        if call.episode_id is not None and not client:
            raise errors.BadRequest("To choose an episode's id, name your client too.")
        key = self._key(
            client, secrets.token_hex(16) if call.episode_id is None else call.episode_id
        )
        self.enter(key.client)
        try:
            episodes, most = self._clients[key.client].info_bytes, self.limits.episodes_per_client
            if len(episodes) >= most:
                for expired in [each for each in episodes if each not in self.broker.open_episodes]:
                    del episodes[expired]
            if len(episodes) >= most:
                raise errors.TooManyEpisodes(
                    f"{Call('start_episode', key)}: this client has {most} episodes open, which is "
                    "the server's limit. End one first."
                )
            self._desk.start_episode(key, call.training_enabled)
            episodes[key] = 0
        finally:
            self.leave(key.client)
        return key.id

    async def _get_action(self, client: str, call: wire.GetAction, binary: bool) -> Any:
        asked = [(call.episode_id, call.observation)]
        return (await self._ask("get_action", client, asked, binary))[0]

    async def _get_actions(self, client: str, call: wire.GetActions, binary: bool) -> Any:
        if not len(call.episode_ids) == len(call.observations) == len(set(call.episode_ids)):
            raise errors.BadRequest("get_actions needs different ids, and an observation for each.")
        asked = list(zip(call.episode_ids, call.observations, strict=True))
        return await self._ask("get_actions", client, asked, binary) if asked else []

    async def _ask(self, name: str, client: str, asked: list[Any], binary: bool) -> list[Any]:
        observed = []
        for episode_id, observation in asked:
            call = Call(name, self._key(client, episode_id))
            given = self._codec.decode("observation", call, observation)
            observed.append((call, self._desk.observations(call, given)))
        warned = self._warnings[:]  # Other calls use the list while this one waits.
        self._warnings.clear()
        loop = asyncio.get_running_loop()
        settled = loop.create_future()
        request = self.broker.submit(observed, lambda: self._waker.finish(settled))
        if timeout_s := self.broker.action_timeout_s:
            alarm = loop.call_later(timeout_s, self.broker.time_out, request)
            settled.add_done_callback(lambda _: alarm.cancel())
        await settled
        self._warnings += warned
        actions: dict[Any, dict[Any, Any]] = {call.episode_id: {} for call, _ in observed}
        for turn, choice in request.result():
            actions[turn.episode.id][turn.agent] = choice.action
        for key in actions:
            self._sizes(key)[key] = 0
        return [self._codec.encode("action", own, binary=binary) for own in actions.values()]

    async def _log_action(self, client: str, call: wire.LogAction, binary: bool) -> None:
        await self._wait_for_room()
        key = self._key(client, call.episode_id)
        own, codec = Call("log_action", key), self._codec
        observations = self._desk.observations(
            own, codec.decode("observation", own, call.observation)
        )
        action = codec.decode("action", own, call.action)
        choices = self._desk.choices(own, action, codec.find_agents(call.action_logp))
        if call.weights_version is not None:
            choices = {agent: self._as_policys(own, c, call) for agent, c in choices.items()}
        self.broker.log(own, observations, choices)
        self._sizes(key)[key] = 0

    def _as_policys(self, own: Call, choice: Choice, call: wire.LogAction) -> Choice:
        unclipped = None
        if call.unclipped is not None and not self._desk.spaces.is_multi_agent:
            space = self._desk.spaces.pairs[ONLY_AGENT].action
            read = values.reader(space, "unclipped", self.limits.magnitude)
            try:
                unclipped = read(self._codec.decode("action", own, call.unclipped), [])
            except values.Mismatch as problem:
                raise errors.InvalidAction(f"{own}: {problem}.") from None
            if not all(map(values.is_continuous, values.leaves(space))):
                raise errors.InvalidAction(f"{own}: only a continuous action can be unclipped.")
        return Choice(choice.action, Chooser.POLICY, choice.logp, call.weights_version, unclipped)

    async def _log_returns(self, client: str, call: wire.LogReturns, binary: bool) -> None:
        key, find = self._key(client, call.episode_id), self._codec.find_agents
        info, sizes, size = call.info, self._sizes(key), 0
        if info is not None:
            room = self.limits.info_bytes - sizes.get(key, 0)
            info, size = plain_info(Call("log_returns", key), info, room)
        flags = find(call.multiagent_done_dict), find(call.truncated_dict)
        self._desk.log_returns(key, find(call.reward), find(info), call.step, *flags)
        sizes[key] = sizes.get(key, 0) + size

    async def _end_episode(self, client: str, call: wire.EndEpisode, binary: bool) -> None:
        await self._wait_for_room()
        key = self._key(client, call.episode_id)
        observation = self._codec.decode("observation", Call("end_episode", key), call.observation)
        self._desk.end_episode(key, observation, call.truncated)
        self._forget(key)

    async def _abandon_episode(self, client: str, call: wire.AbandonEpisode, binary: bool) -> None:
        await self._wait_for_room()
        key = self._key(client, call.episode_id)
        self.broker.abandon(Call("abandon_episode", key), "was abandoned by its client")
        if key not in self.broker.open_episodes:
            self._forget(key)

    def _forget(self, key: Key) -> None:
        if self._sizes(key).pop(key, None) is not None:
            self.enter(key.client)
            self.leave(key.client)

    async def _get_policy(self, client: str, call: wire.GetPolicy, binary: bool) -> Any:
        while self.runner is None or not self.broker.is_sampled:  # Its weights come before that.
            if self.broker.is_closed:
                raise errors.EnvClosed("get_policy: the env was closed.")
            await asyncio.sleep(10 * _POLL_S)
        if self._export is None or self._export.done():  # Clients that ask together share one.
            self._export = asyncio.get_running_loop().run_in_executor(
                None, self.runner.export_policy
            )
        policy = await asyncio.shield(self._export)
        return exported.to_wire(policy, call.graph_hash)


class _Waker:
    """Finishes futures from any thread, with one wake-up of their loop for a whole batch."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._is_waking = False

    def finish(self, future: "asyncio.Future[None]") -> None:
        self._due.append(future)
        if not self._is_waking:
            self._is_waking = True
            future.get_loop().call_soon_threadsafe(self._finish_due)

    def _finish_due(self) -> None:
        self._is_waking = False  # First, so that a future which comes meanwhile is not missed.
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)
