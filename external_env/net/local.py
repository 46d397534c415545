"""Local inference: the client chooses with a copy of the policy, and sends its steps in bulk."""

import math
import time

import numpy as np

from external_env.core import values
from external_env.core.desk import Observed
from external_env.core.intake import Call
from external_env.core.records import ONLY_AGENT, Choice, Turn
from external_env.core.spaces import Spaces
from external_env.errors import CannotExport, PolicyFailed
from external_env.net import exported
from external_env.net import protocol as wire
from external_env.net.connection import Link
from external_env.net.local_policy import LocalPolicy
from external_env.net.mirror import Mirror, Unsent


class LocalMirror(Mirror):
    """The backend of a client with local inference."""

    def __init__(
        self,
        link: Link,
        spaces: Spaces,
        welcome: wire.Welcome,
        update_interval: float | None,
        seed: int | None,
    ) -> None:
        if spaces.is_multi_agent:
            raise CannotExport('Local inference is for one agent. Use inference_mode="remote".')
        super().__init__(link, spaces, welcome)
        self._pair, self._max_lag = spaces.pairs[ONLY_AGENT], welcome.max_policy_lag
        self._update_interval = math.inf if update_interval is None else update_interval
        self._rng = np.random.default_rng(seed)
        self._policy: LocalPolicy | None = None
        self._updated = time.monotonic()
        self._step_bytes = 64 + sum(
            math.prod(leaf.shape or ()) * 8 for space in self._pair for leaf in values.leaves(space)
        )

    def update_policy(self) -> LocalPolicy:
        old = self._policy
        graph = old.policy.graph if old else b""
        (outcome,) = self._link.request([wire.GetPolicy(exported.graph_hash(graph))]).outcomes
        if outcome.error is not None:
            raise outcome.error.as_exception()
        policy = exported.from_wire(outcome.result, graph)
        session = old.session if old and policy.graph is graph else None
        self._policy = LocalPolicy(policy, self._pair, self._rng, session)
        self._updated, self._server_version = time.monotonic(), policy.version
        return self._policy

    def _fresh_policy(self) -> LocalPolicy:
        """A restarted server's version may be lower."""
        policy = self._policy
        if (
            policy is None
            or time.monotonic() - self._updated >= self._update_interval
            or not 0 <= self._server_version - policy.policy.version < max(self._max_lag, 1)
        ):
            return self.update_policy()
        return policy

    def _choose(
        self, observed: Observed, own: dict[Call, Unsent], turns: list[Turn]
    ) -> list[Choice]:
        # First, so that a failure leaves this call unmade.
        for call, each in own.items():
            self._send_if_full(call, each)
        policy = self._fresh_policy()
        try:
            choices = [policy.choose(turn.observation) for turn in turns]
        except values.Mismatch as problem:
            raise PolicyFailed(f"{observed[0][0]}: {problem}.") from None
        for (_, observations), each, choice in zip(observed, own.values(), choices, strict=True):
            message = self._log_message(each, observations, {ONLY_AGENT: choice})
            message.weights_version = choice.weights_version
            if choice.unclipped is not None:
                message.unclipped = self._codec.encode(
                    "action", {ONLY_AGENT: choice.unclipped}, binary=True
                )
            self._hold(each, message)
        return choices

    def _logged(self, call: Call, own: Unsent, message: wire.LogAction) -> None:
        self._hold(own, message)
        self._send_if_full(call, own)

    def _hold(self, own: Unsent, message: wire.LogAction) -> None:
        with self._lock:
            own.calls.append(message)
            own.size += self._step_bytes
