"""Local inference: the client chooses with a copy of the policy, and sends its steps in bulk."""

import itertools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._core.records import Call, Observations, PolicyOutput, Trajectory
from external_env._inference.actor import DIST_INPUTS, Actor, ExportedActor, ExportedPolicy
from external_env._inference.distributions import NumpyNoise
from external_env._inference.preprocessing import require_known_categories
from external_env._messages import call_error
from external_env._spaces.layout import Batch, ValidationError, join
from external_env._spaces.spaces import Spaces
from external_env.errors import CannotExport, PolicyFailed
from external_env.net._client.pool import ConnectionPool
from external_env.net._client.remote import RemoteBackend, by_episode, known_logp, too_late
from external_env.net._client.sender import Outbox
from external_env.net._client.waiting import BackgroundCall, deadline, timed_out
from external_env.net._wire import codec, first_policy_format
from external_env.net._wire import protocol as wire

_MOST_UNSEEN = 1000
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
    ) -> None:
        self._is_current = wire.LOCAL_INFERENCE_2 in welcome.features
        if spaces.is_multi_agent and not self._is_current:
            raise CannotExport(
                "This server's release has local inference for one agent only. Upgrade it, or use "
                'inference_mode="remote".'
            )
        super().__init__(pool, spaces, welcome)
        self._max_lag = max(welcome.max_policy_lag, 1)
        self._update_interval = math.inf if update_interval is None else update_interval
        self._noise = NumpyNoise(seed)
        self._actors: dict[object, tuple[ExportedActor, Actor]] = {}
        self._version, self._updated = 0, -math.inf
        self._states: weakref.WeakKeyDictionary[Trajectory, Batch] = weakref.WeakKeyDictionary()
        # Steps that were logged before there was a policy. Fetching one would wait for a trainer.
        self._unseen: deque[Call] = deque(maxlen=_MOST_UNSEEN)
        self._acting = threading.Lock()
        self._fetching: BackgroundCall | None = None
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
        reply = self._pool.finish(self._pool.begin([wire.GetPolicy(format=1 + self._is_current)]))
        outcome = wire.Outcome(error=reply.error) if reply.error else reply.outcomes[0]
        if outcome.error is not None:
            raise outcome.error.as_exception()
        if self._is_current:
            policy = ExportedPolicy.from_builtins(outcome.result)
        else:
            policy = first_policy_format.from_wire(outcome.result, self._spaces)
        built: dict[int, tuple[ExportedActor, Actor]] = {}
        for place, layouts in zip(
            policy.actor_of_agent, self._spaces.layouts.values(), strict=True
        ):
            exported = policy.actors[place]
            if place not in built:
                built[place] = exported, exported.build(layouts.action, self._noise)
        places = zip(self._spaces.layouts, policy.actor_of_agent, strict=True)
        self._actors = {agent: built[place] for agent, place in places}
        self._updated = time.monotonic()
        self._version = self.sender.server_version = policy.version
        self._fetching = None

    def _update_if_stale(self, call: Call) -> None:
        """A restarted server's version may be lower."""
        if not self._actors:
            if not self._wait_for_policy(deadline.get(), needs_server=True):
                raise too_late(call.name, call.episode_ids[0])
            return
        now, lag = time.monotonic(), self.sender.server_version - self._version
        if not (now - self._updated < self._update_interval and 0 <= lag < self._max_lag):
            until = deadline.get()
            if until < math.inf and (self._fetching or self.sender.is_behind):
                until = now
            self._wait_for_policy(until, needs_server=False)

    def _choose(self, call: Call, given: list[Observations], outboxes: list[Outbox]) -> None:
        if (until := deadline.get()) < math.inf and self._actors:
            # Half of the time is left for the policy. The client's call resets the deadline.
            deadline.set((time.monotonic() + until) / 2)
        for outbox in outboxes:  # First, so that a failure leaves this call unmade.
            self._send_if_full(outbox)
        self._update_if_stale(call)
        while self._unseen:
            self._see_logged(self._unseen.popleft())
        self._run_actors(call, sets_outputs=True)
        with self._lock:
            if self._spaces.is_multi_agent:
                everyone, acting = by_episode(call, given), by_episode(call, call.observations)
                for outbox in outboxes:
                    self._hold_step(
                        outbox, everyone[outbox.episode_id], acting[outbox.episode_id], 0
                    )
            elif self._is_current:
                for row, outbox in enumerate(outboxes):
                    self._extend_steps(outbox, given[0], row)
            else:
                for row, outbox in enumerate(outboxes):
                    self._hold_step(outbox, given, given, row)

    def _logged(self, call: Call, outbox: Outbox) -> None:
        if self._actors and not self._unseen:
            self._see_logged(call)
        elif self._is_current:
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
        with suppress(PolicyFailed):  # The server's policy is going to fail on it as well.
            self._run_actors(call, sets_outputs=False)

    def _run_actors(self, call: Call, *, sets_outputs: bool) -> None:
        """Runs one forward pass for each policy. Recurrent states move on only if all succeed."""
        groups, actors = [call.observations], self._actors
        if self._spaces.is_multi_agent:
            by_actor: dict[int, list[Observations]] = {}
            for each in call.observations:
                by_actor.setdefault(id(actors[each.agent]), []).append(each)
            groups = list(by_actor.values())
        next_states: dict[Trajectory, Batch] = {}
        try:
            with self._acting:
                for group in groups:
                    _run_actor(
                        actors[group[0].agent], group, self._states, next_states, sets_outputs
                    )
        except ValidationError as problem:
            raise call_error(PolicyFailed, call.name, call.episode_ids[0], f"{problem}.") from None
        if next_states:
            self._states.update(next_states)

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
        self,
        outbox: Outbox,
        given: Sequence[Observations],
        acting: Sequence[Observations],
        row: int,
    ) -> None:
        def unclipped(observations: Observations, output: PolicyOutput) -> object:
            return codec.encode(
                observations.layouts.action, output.unclipped or output.actions, row
            )

        def distribution(_: Observations, output: PolicyOutput) -> bytes | None:
            inputs = output.extras.get(DIST_INPUTS)
            return None if inputs is None else _float_bytes(inputs[row])

        message = self._log_message(outbox, given, acting, row)
        message.weights_version = max(
            [each.output.version for each in acting if each.output], default=0
        )
        if any(each.layouts.action.has_continuous for each in acting):
            message.unclipped = self._by_agent(acting, unclipped)
        if self._is_current:
            message.distribution = self._by_agent(acting, distribution)
        outbox.add(message, self._size(given))


def _run_actor(
    actors: tuple[ExportedActor, Actor],
    group: list[Observations],
    states: Mapping[Trajectory, Batch],
    next_states: dict[Trajectory, Batch],
    sets_outputs: bool,
) -> None:
    """If the group has several entries, each has one row."""
    exported, actor = actors
    state = exported.initial_state
    if not (state or sets_outputs):
        return
    values = group[0].values if len(group) == 1 else join([each.values for each in group])
    if exported.preprocessing:
        require_known_categories(group[0].layouts.observation, values)
    if state:
        trajectories = [own for each in group for own in each.trajectories]
        state = join([states.get(each, state) for each in trajectories])
    output, state = actor.act(exported.inputs(values), state)
    if state:
        for i, trajectory in enumerate(trajectories):
            next_states[trajectory] = [each[i : i + 1] for each in state]
    if sets_outputs and len(group) == 1:
        group[0].output = output
    elif sets_outputs:
        for i, each in enumerate(group):
            each.output = output.rows(i, i + 1)


def _rows(sources: list[tuple[Batch, int]]) -> Batch:
    return [np.array([batch[i][row] for batch, row in sources]) for i in range(len(sources[0][0]))]


def _float_bytes(array: np.ndarray) -> bytes:
    return array.astype("<f4", copy=False).tobytes()
