"""Makes clients' calls on the env, each exactly once."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from external_env import errors
from external_env._core.arguments import Site
from external_env._core.calls import validator_for
from external_env._core.collector import Collector
from external_env._core.records import Call
from external_env._messages import call_error
from external_env.net._wire import codec
from external_env.net._wire import protocol as wire
from external_env.net.server import _tasks
from external_env.net.server._clients import Clients, Exchange, Key, Link
from external_env.net.server._monitoring import Statistics
from external_env.net.server._tasks import Task
from external_env.net.server._uploads import Uploads, by_episode
from external_env.net.trainer import Runner

_POLL_S = 0.002

_log = logging.getLogger(__name__)


class _HungUp(Exception):
    """The caller has left before its action was chosen, so the call was not made."""


class RequestHandler:
    def __init__(self, collector: Collector, limits: wire.Limits, *, strict: bool) -> None:
        self.collector, self.limits = collector, limits
        self.runner: Runner | None = None
        self.clients = Clients(collector, limits.clients)
        self.calls: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.statistics = Statistics()
        self._spaces = spaces = collector.episodes.spaces
        self._warnings: list[str] = []
        self._calls = validator_for(
            collector,
            spaces,
            strict=strict,
            largest=limits.magnitude,
            on_warning=self._warnings.append,
        )
        self._codec = codec.Codec(spaces)
        self._uploads = Uploads(self._calls, self._codec)
        self._in_progress = 0
        self._is_serving_soon = False
        self._export: asyncio.Future[Any] | None = None
        # A call that may have to wait is a task, and any other is a function.
        self._methods: dict[type, tuple[str, Callable[..., Any], bool]] = {
            kind: (name, getattr(self, f"_{name}"), name not in ("start_episode", "log_returns"))
            for name, kind in wire.CALLS.items()
        }

    @property
    def is_idle(self) -> bool:
        return not self._in_progress

    def handle(self, request: wire.Request, link: Link) -> Task[wire.Reply]:
        """The reply has an error of its own if no call was made."""
        try:
            # A binary connection has one request at a time, so the limit on those is enough.
            if self._in_progress >= self.limits.connections and not link.is_binary:
                raise errors.BadRequest(
                    f"{self._in_progress} requests are waiting already, which is the server's "
                    "limits={'connections': ...}."
                )
            if not request.client:
                if request.seq is not None:
                    raise errors.BadRequest("A request with a seq must name its client.")
                return (yield from self._reply(request, link, []))
            latest = self.clients.enter(request.client).latest
            try:
                return (yield from self._reply_once(request, link, latest))
            finally:
                self.clients.leave(request.client)
        except errors.BadRequest as error:
            return wire.Reply(error=self.count_failure(error))

    def count_failure(self, error: errors.ExternalEnvError) -> wire.Failure:
        self.failures[error.code] += 1
        key = error.episode_id
        return wire.Failure(error.code, str(error), key.id if isinstance(key, Key) else None)

    def _reply_once(
        self, request: wire.Request, link: Link, latest: dict[int, Exchange]
    ) -> Task[wire.Reply]:
        # A policy is too large to keep for each channel, and harmless to send again.
        if request.seq is None or (
            len(request.calls) == 1 and type(request.calls[0]) is wire.GetPolicy
        ):
            return (yield from self._reply(request, link, []))
        exchange = latest.get(request.channel)
        if exchange is None or request.seq > exchange.seq:
            exchange = latest[request.channel] = Exchange(request.seq)
        elif request.seq < exchange.seq:
            raise errors.BadRequest(
                f"seq is {request.seq}, but {exchange.seq} has been made already."
            )
        while exchange.is_running:
            yield exchange.waiting.append
        exchange.is_running = True
        reply = yield from self._reply(request, link, exchange.outcomes)
        exchange.is_running = False
        while exchange.waiting:
            self._wakeups.add(exchange.waiting.pop())
        return reply

    def _reply(
        self, request: wire.Request, link: Link, outcomes: list[wire.Outcome]
    ) -> Task[wire.Reply]:
        """Makes the calls that have no outcome yet."""
        warnings = self._warnings
        self._in_progress += 1
        for call in request.calls[len(outcomes) :]:
            name, method, is_task = self._methods[type(call)]
            self.calls[name] += 1
            try:
                if name == "get_policy" and len(request.calls) > 1:
                    raise errors.BadRequest("get_policy must be the only call of its request.")
                result = method(request.client, call, link)
                if is_task:
                    result = yield from result
                outcomes.append(wire.Outcome(result, None, warnings[0] if warnings else None))
            except _HungUp:
                warnings.clear()
                break
            except errors.ExternalEnvError as error:
                if isinstance(error, errors.UnknownEpisode):
                    self.statistics.note_unknown_episode(call)
                outcomes.append(wire.Outcome(error=self.count_failure(error)))
            except Exception as error:
                _log.exception("A client's %s failed", name)
                message = f"{name} failed in the server with {type(error).__name__}; see its log."
                failure = self.count_failure(errors.ExternalEnvError(message))
                outcomes.append(wire.Outcome(error=failure))
            warnings.clear()
        self._in_progress -= 1
        return wire.Reply(outcomes, None, self.runner.weights_version if self.runner else 0)

    @cached_property
    def _wakeups(self) -> _tasks.Wakeups:
        return _tasks.Wakeups()

    def _keeping_warnings(self, wait: Task[None]) -> Task[None]:
        """Other calls use the list of warnings while this one waits."""
        own = self._warnings[:]
        self._warnings.clear()
        yield from wait
        self._warnings += own

    def _wait_for_room(self) -> Task[None]:
        while not self.collector.has_room:
            yield from self._keeping_warnings(_tasks.sleep(_POLL_S))

    def _wait_for_actions(self, call: Call, link: Link) -> Task[None]:
        """The requests that arrive in one turn of the loop share a forward pass."""
        collector, wakeups = self.collector, self._wakeups
        resumes: list[_tasks.Resume] = []
        call.on_done = lambda: wakeups.add(lambda: resumes[0]())
        collector.submit(call)
        link.on_hang_up = lambda: collector.time_out(call)
        if not self._is_serving_soon:
            self._is_serving_soon = True
            asyncio.get_running_loop().call_soon(self._serve_waiting)
        alarm = None
        if collector.action_timeout_s is not None:
            loop = asyncio.get_running_loop()
            alarm = loop.call_later(collector.action_timeout_s, collector.time_out, call)
        yield resumes.append
        link.on_hang_up = None
        if alarm is not None:
            alarm.cancel()

    def _serve_waiting(self) -> None:
        self._is_serving_soon, self._wakeups.is_about_to_run = False, True
        try:
            self.collector.serve_waiting()
        finally:
            self._wakeups.is_about_to_run = False
            self._wakeups.run_due()

    # One method for each call.

    def _start_episode(self, name: str, call: wire.StartEpisode, link: Link) -> str | int:
        if call.episode_id is not None and not name:
            raise errors.BadRequest("To choose an episode's id, name your client too.")
        key = self.clients.key(
            name, secrets.token_hex(16) if call.episode_id is None else call.episode_id
        )
        episodes, most = self.clients.enter(key.client).info_bytes, self.limits.episodes_per_client
        try:
            if len(episodes) >= most:
                for expired in episodes.keys() - self.collector.episodes.open.keys():
                    self.clients.forget_episode(expired)
            if len(episodes) >= most:
                text = (
                    f"this client has {most} episodes open, which is the server's limit. End one "
                    "first, or raise limits={'episodes_per_client': ...}."
                )
                raise call_error(errors.TooManyEpisodes, "start_episode", key, text)
            self._calls.start_episode(key, call.training_enabled)
            episodes[key] = 0
        finally:
            self.clients.leave(key.client)
        return key.id

    def _get_action(self, name: str, call: wire.GetAction, link: Link) -> Task[Any]:
        key = self.clients.key(name, call.episode_id)
        observation = self._codec.decode("observation", "get_action", key, call.observation)
        observed = self._calls.observed("get_action", key, observation)
        return (yield from self._request(observed, call.provisional, link))[0]

    def _get_actions(self, name: str, call: wire.GetActions, link: Link) -> Task[Any]:
        if not len(call.episode_ids) == len(call.observations) == len(set(call.episode_ids)):
            raise errors.BadRequest("get_actions needs different ids, and an observation for each.")
        if not call.episode_ids:
            return []
        keys = [self.clients.key(name, each) for each in call.episode_ids]
        observations = [
            self._codec.decode("observation", "get_actions", key, each)
            for key, each in zip(keys, call.observations, strict=True)
        ]
        observed = self._calls.observed_in_many(keys, observations)
        return (yield from self._request(observed, call.provisional, link))

    def _request(self, call: Call, is_provisional: bool, link: Link) -> Task[list[Any]]:
        """Returns the encoded actions of each episode."""
        if link.has_hung_up:
            raise _HungUp
        call.is_provisional, binary, started = is_provisional, link.is_binary, time.perf_counter()
        wait = self._wait_for_actions(call, link)
        yield from self._keeping_warnings(wait) if self._warnings else wait
        if link.has_hung_up and isinstance(call.error, errors.ActionTimeout):
            raise _HungUp
        self.statistics.note_latency(time.perf_counter() - started)
        if call.error is not None:
            raise call.error
        self._calls.warn_of_finished_agents(call)
        actions: dict[Any, dict[Any, Any]] = {key: {} for key in call.episode_ids}
        for each in call.observations:
            assert each.output is not None
            for row, key in enumerate(each.episode_ids):
                encoded = codec.encode(each.layouts.action, each.output.actions, row, binary=binary)
                actions[key][each.agent] = encoded
        if is_provisional:
            for key, chosen in by_episode(call).items():
                self.clients.provisional(key)[key] = chosen
        else:
            for key in actions:
                self.clients.note_action(key)
        return list(map(self._codec.name_agents, actions.values()))

    def _confirm_action(self, name: str, call: wire.ConfirmAction, link: Link) -> Task[None]:
        yield from self._wait_for_room()
        key = self.clients.key(name, call.episode_id)
        self.collector.require("confirm_action", key)
        if (chosen := self.clients.provisional(key).get(key)) is None:
            text = "there is no provisional action to confirm. Ask with provisional=true first."
            raise call_error(errors.InvalidCall, "confirm_action", key, text)
        if chosen:
            self.collector.log(Call("confirm_action", (key,), chosen))
        self.clients.note_action(key)

    def _log_action(self, name: str, call: wire.LogAction, link: Link) -> Task[None]:
        yield from self._wait_for_room()
        key, decode = self.clients.key(name, call.episode_id), self._codec.decode
        observation = decode("observation", "log_action", key, call.observation)
        action = decode("action", "log_action", key, call.action)
        if call.weights_version is None:
            logp = self._codec.find_agents(call.action_logp)
            self._calls.log_action(key, observation, action, logp)
        else:
            self._calls.log(self._uploads.one_step(key, call, observation, action))
        self.clients.note_action(key)

    def _log_steps(self, name: str, call: wire.LogSteps, link: Link) -> Task[None]:
        key, collector = self.clients.key(name, call.episode_id), self.collector
        for steps, rewards in self._uploads.steps(key, call, at_once=collector.takes_many_steps):
            yield from self._wait_for_room()
            collector.log(steps, rewards)
        self.clients.note_action(key)

    def _log_returns(self, name: str, call: wire.LogReturns, link: Link) -> None:
        key, find = self.clients.key(name, call.episode_id), self._codec.find_agents
        info, size = call.info, 0
        if info is not None:
            room = self.limits.info_bytes - self.clients.info_bytes(key).get(key, 0)
            info, size = codec.wire_safe_info(Site("log_returns", key), info, room)
        flags = find(call.multiagent_done_dict), find(call.truncated_dict)
        self._calls.log_returns(key, find(call.reward), find(info), call.step, *flags)
        if size and key in (sizes := self.clients.info_bytes(key)):
            sizes[key] += size

    def _end_episode(self, name: str, call: wire.EndEpisode, link: Link) -> Task[None]:
        yield from self._wait_for_room()
        key = self.clients.key(name, call.episode_id)
        observation = self._codec.decode("observation", "end_episode", key, call.observation)
        last = self._calls.observed("end_episode", key, observation)
        self._calls.end(last, call.truncated)
        self.statistics.note_ending(last.episodes[0])
        self.clients.forget_episode(key)

    def _abandon_episode(self, name: str, call: wire.AbandonEpisode, link: Link) -> Task[None]:
        yield from self._wait_for_room()
        key = self.clients.key(name, call.episode_id)
        self.collector.abandon(key, "was abandoned by its client")
        if key not in self.collector.episodes.open:
            self.clients.forget_episode(key)

    def _get_policy(self, name: str, call: wire.GetPolicy, link: Link) -> Task[Any]:
        if call.format != wire.POLICY_FORMAT:
            raise errors.CannotExport(
                f"This server sends policies in format {wire.POLICY_FORMAT}, not {call.format}. "
                'Install its release of external-env in the client, or use inference_mode="remote".'
            )
        while self.runner is None or not self.collector.is_sampled:  # Its weights come before that.
            if self.collector.is_closed:
                raise errors.EnvClosed("get_policy: the env was closed.")
            yield from _tasks.sleep(10 * _POLL_S)
        if self._export is None or self._export.done():  # Clients that ask together share one.
            loop = asyncio.get_running_loop()
            self._export = loop.run_in_executor(None, self.runner.export_policy)
        export = self._export
        yield lambda resume: export.add_done_callback(lambda _: resume())
        return export.result().to_builtins()
