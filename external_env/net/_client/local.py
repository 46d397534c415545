"""Local inference: the client chooses with a copy of the policy, and sends its steps in bulk."""

import functools
import itertools
import math
import multiprocessing.util
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._core.records import Call, Observations, PolicyOutput
from external_env._inference.actor import DIST_INPUTS, ExportedPolicy
from external_env._messages import call_error
from external_env._spaces.layout import Batch, ValidationError
from external_env._spaces.spaces import Spaces
from external_env.errors import PolicyFailed
from external_env.net._client.pool import ConnectionPool
from external_env.net._client.remote import RemoteBackend, by_episode, known_logp, too_late
from external_env.net._client.sender import Outbox, Sender
from external_env.net._client.waiting import BackgroundCall, deadline, timed_out
from external_env.net._wire import codec
from external_env.net._wire import protocol as wire
from external_env.policy.networks import NetworkPolicy
from external_env.policy.player import choose

_MOST_UNSEEN = 1000
# With more ended episodes on their way, a caller waits, and so cannot run far ahead of the trainer.
_MOST_LEAVING = 8
_MOST_STEPS_IN_A_CALL = 256
# A silent server holds a call up for about twice this, before the client goes on without it.
_SILENCE_S = 1.0


@dataclass(slots=True)
class _Steps:
    """Consecutive steps of one agent, chosen under one version of the weights."""

    version: int
    sources: list[tuple[Observations, int]] = field(default_factory=list)
    """For each step, the observations that it was chosen for, and its row in them."""
    rewards: list[float] = field(default_factory=list)

    def to_call(self, wire_id: str | int) -> wire.LogSteps:
        layouts = self.sources[0][0].layouts
        outputs = [(each.output, row) for each, row in self.sources if each.output]
        first = outputs[0][0]
        call = wire.LogSteps(
            wire_id,
            self.version,
            codec.encode_columns(
                layouts.observation, _rows([(o.values, i) for o, i in self.sources])
            ),
            codec.encode_columns(layouts.action, _rows([(o.actions, i) for o, i in outputs])),
            list(itertools.starmap(known_logp, outputs)),
            self.rewards,
        )
        if first.unclipped is not None:
            drawn = _rows([(o.unclipped or o.actions, i) for o, i in outputs])
            call.unclipped = codec.encode_columns(layouts.action, drawn)
        if DIST_INPUTS in first.extras:
            call.distributions = _float_bytes(
                np.array([o.extras[DIST_INPUTS][i] for o, i in outputs])
            )
        return call


class LocalBackend(RemoteBackend):
    """The backend of a client with local inference."""

    _needs_server = False

    def __init__(
        self,
        pool: ConnectionPool,
        spaces: Spaces,
        welcome: wire.Welcome,
        update_interval: float | None,
        seed: int | None,
        will_be_closed: Callable[[], bool],
    ) -> None:
        super().__init__(pool, spaces, welcome)
        self._max_lag = max(welcome.max_policy_lag, 1)
        self._update_interval = math.inf if update_interval is None else update_interval
        self._will_be_closed = will_be_closed
        self._seed, self._num_replaceable = seed, 0
        self._policy: NetworkPolicy | None = None
        self._version, self._updated = 0, -math.inf
        # Steps that were logged before there was a policy. Fetching one would wait for a trainer.
        self._unseen: deque[Call] = deque(maxlen=_MOST_UNSEEN)
        self._acting = threading.Lock()
        self._fetching: BackgroundCall | None = None
        _senders_of(os.getpid()).add(self.sender)
        pool.silence_s = min(pool.silence_s, _SILENCE_S)

    def update_policy(self) -> None:
        if not self._wait_for_policy(deadline.get(), needs_server=True):
            raise timed_out("update_policy_weights")

    def _wait_for_policy(self, until: float, *, needs_server: bool) -> bool:
        """Returns whether new weights have come. If they have not, the fetch goes on."""
        with self._lock:
            job = self._fetching = self._fetching or BackgroundCall(
                self._monitor, self._fetch_policy
            )
            if not self._monitor.wait_for(lambda: job.is_done, until, needs_server=needs_server):
                return False
            if self._fetching is job:
                self._fetching = None
        if job.error is not None:
            raise job.error
        return True

    def _fetch_policy(self) -> None:
        reply = self._pool.finish(self._pool.begin([wire.GetPolicy(wire.POLICY_FORMAT)]))
        outcome = wire.Outcome(error=reply.error) if reply.error else reply.outcomes[0]
        if outcome.error is not None:
            raise outcome.error.as_exception()
        policy = ExportedPolicy.from_builtins(outcome.result)
        if self._policy is None:
            first = NetworkPolicy(self._spaces, policy)
            first.reseed(self._seed)
            self._policy = first
        else:
            self._policy.update(policy)
        self._updated = time.monotonic()
        self._version = self.sender.server_version = policy.version
        self._fetching = None

    def _update_if_stale(self, call: Call) -> None:
        """A restarted server's version may be lower."""
        if self._policy is None:
            if not self._wait_for_policy(deadline.get(), needs_server=True):
                raise too_late(call.name, call.episode_ids[0])
            return
        now, lag = time.monotonic(), self.sender.server_version - self._version
        if not (now - self._updated < self._update_interval and 0 <= lag < self._max_lag):
            until = deadline.get()
            if until < math.inf and (self._fetching or self.sender.is_behind):
                until = now
            self._wait_for_policy(until, needs_server=False)

    def _started(self, outbox: Outbox) -> None:
        """An episode that takes the place of one that is still being sent does not wait either."""
        with self._lock:
            if takes_a_place := self._num_replaceable and self._leaving():
                self._num_replaceable -= 1
                outbox.sent = time.monotonic()
                self.sender.send_later(outbox)
        if not takes_a_place:
            self._flush(outbox)

    def _ended(self, outbox: Outbox) -> None:
        # A pool's worker is killed as soon as it has returned its result.
        has_time = self._will_be_closed() or not multiprocessing.current_process().daemon
        with self._lock:
            self._num_replaceable = min(self._num_replaceable + 1, self._leaving())
            if has_time and outbox.error is None and self._leaving() <= _MOST_LEAVING:
                self.sender.send_later(outbox)
                return
        self._flush(outbox)

    def _leaving(self) -> int:
        """Returns how many ended episodes the server has not had all of."""
        return len(self.sender.outboxes) - len(self._outboxes)

    def _choose(self, call: Call, given: list[Observations], outboxes: list[Outbox]) -> None:
        if (until := deadline.get()) < math.inf and self._policy:
            # Half of the time is left for the policy. The client's call resets the deadline.
            deadline.set((time.monotonic() + until) / 2)
        for outbox in outboxes:  # First, so that a failure leaves this call unmade.
            self._send_if_full(outbox)
        self._update_if_stale(call)
        while self._unseen:
            self._see_logged(self._unseen.popleft())
        for each, output in zip(call.observations, self._run_policy(call), strict=True):
            each.output = output
        with self._lock:
            if self._spaces.is_multi_agent:
                everyone, acting = by_episode(call, given), by_episode(call, call.observations)
                for outbox in outboxes:
                    self._hold_step(outbox, everyone[outbox.episode_id], acting[outbox.episode_id])
            else:
                for row, outbox in enumerate(outboxes):
                    self._extend_steps(outbox, given[0], row)

    def _logged(self, call: Call, outbox: Outbox) -> None:
        if self._policy and not self._unseen:
            self._see_logged(call)
        else:
            self._unseen.append(call)
        self._send_if_full(outbox)

    def _hold_reward(
        self, outbox: Outbox, reward: float, info: Any, step: int | None, info_size: int
    ) -> None:
        steps = outbox.messages[-1] if outbox.messages else None
        if type(steps) is _Steps and info is None and step is None:
            steps.rewards[-1] += reward
        else:
            super()._hold_reward(outbox, reward, info, step, info_size)

    def _see_logged(self, call: Call) -> None:
        """A recurrent network must see the observations of logged steps too."""
        if self._policy and self._policy.is_stateful:
            with suppress(PolicyFailed):  # The server's policy is going to fail on it as well.
                self._run_policy(call)

    def _run_policy(self, call: Call) -> list[PolicyOutput]:
        assert self._policy is not None
        try:
            with self._acting:
                return choose(self._policy, call.observations)
        except ValidationError as problem:
            raise call_error(PolicyFailed, call.name, call.episode_ids[0], f"{problem}.") from None

    def _extend_steps(self, outbox: Outbox, observations: Observations, row: int) -> None:
        assert observations.output is not None
        steps, version = (
            outbox.messages[-1] if outbox.messages else None,
            observations.output.version,
        )
        size = self._step_bytes[observations.layouts]
        most = min(_MOST_STEPS_IN_A_CALL, self._limits.message_bytes // 2 // size)
        if type(steps) is not _Steps or steps.version != version or len(steps.rewards) >= most:
            outbox.messages.append(steps := _Steps(version))
        steps.sources.append((observations, row))
        steps.rewards.append(0.0)
        outbox.num_calls += 2  # The action and its reward.
        outbox.size += size

    def _hold_step(
        self, outbox: Outbox, given: Sequence[Observations], acting: Sequence[Observations]
    ) -> None:
        def unclipped(observations: Observations, output: PolicyOutput) -> object:
            return codec.encode(observations.layouts.action, output.unclipped or output.actions)

        def distribution(_: Observations, output: PolicyOutput) -> bytes | None:
            inputs = output.extras.get(DIST_INPUTS)
            return None if inputs is None else _float_bytes(inputs[0])

        message = self._log_message(outbox, given, acting)
        message.weights_version = max(
            [each.output.version for each in acting if each.output], default=0
        )
        if any(each.layouts.action.has_continuous for each in acting):
            message.unclipped = self._by_agent(acting, unclipped)
        message.distribution = self._by_agent(acting, distribution)
        outbox.add(message, self._size(given))


@functools.cache
def _senders_of(process: int) -> "weakref.WeakSet[Sender]":
    """A program that ends without ``close()`` first delivers its ended episodes."""
    senders = weakref.WeakSet[Sender]()

    def deliver() -> None:
        for each in list(senders):
            each.wait_until_delivered()

    # Unlike atexit, this also runs in the processes that multiprocessing forks.
    multiprocessing.util.Finalize(None, deliver, exitpriority=0)
    return senders


def _rows(sources: list[tuple[Batch, int]]) -> Batch:
    return [np.array([batch[i][row] for batch, row in sources]) for i in range(len(sources[0][0]))]


def _float_bytes(array: np.ndarray) -> bytes:
    return array.astype("<f4", copy=False).tobytes()
