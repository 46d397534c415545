"""Local inference: the client chooses with a copy of the policy, and sends its steps in bulk."""

import math
import time
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from external_env.core import values
from external_env.core.desk import Observed
from external_env.core.intake import Call
from external_env.core.records import ONLY_AGENT, Choice, Chooser, Turn
from external_env.core.runner import ExportedPolicy
from external_env.core.spaces import Pair, Spaces
from external_env.errors import CannotExport, ConfigurationError, PolicyFailed
from external_env.net import exported
from external_env.net import protocol as wire
from external_env.net.connection import Link
from external_env.net.mirror import Mirror, Unsent


class LocalPolicy:
    """Chooses as the runner that exported it would. Thread-safe."""

    def __init__(
        self, policy: ExportedPolicy, pair: Pair, rng: np.random.Generator, session: Any = None
    ) -> None:
        self.policy, self.session = policy, session or _session(policy.graph)
        self._pair, self._rng = pair, rng
        self._read = values.reader(pair.action, "the policy's action")
        needed = [each.name for each in self.session.get_inputs() if each.name != "obs"]
        self._weights = {name: policy.weights[name] for name in needed}

    def choose(self, observation: Any) -> Choice:
        inputs = {"obs": self._preprocess(observation)[None], **self._weights}
        outputs = self.session.run(None, inputs)[0][0].astype(np.float64)
        if not np.isfinite(outputs).all():
            raise values.Mismatch("the network's output is not finite")
        if self.policy.head == "gaussian":
            return self._gaussian(outputs)
        index, logp = int(outputs.argmax()), None
        if self.policy.head == "q_values":
            if self.policy.explore and self._rng.random() < self.policy.epsilon:
                index = int(self._rng.integers(len(outputs)))
        elif self.policy.explore:
            odds = np.exp(outputs - outputs[index])
            totals = odds.cumsum()
            index = int(totals.searchsorted(self._rng.random() * totals[-1], "right"))
            logp = math.log(odds[index] / totals[-1])
        else:
            logp = 0.0
        action = self._read(index + int(getattr(self._pair.action, "start", 0)), [])
        return Choice(action, Chooser.POLICY, logp, self.policy.version)

    def _preprocess(self, observation: Any) -> np.ndarray:
        space = self._pair.observation
        for step in self.policy.preprocessing:
            if isinstance(step, str):
                observation, space = _flatten(space, observation), _FLAT
                continue
            scaled = (observation - step.mean) / step.deviation
            scaled = np.clip(scaled, -step.clip, step.clip) if step.clip else scaled
            observation = scaled.astype(observation.dtype)
        return np.asarray(observation, np.float32)

    def _gaussian(self, outputs: np.ndarray) -> Choice:
        space: Any = self._pair.action
        mean, log_deviation = np.split(outputs, 2)
        noise = self._rng.standard_normal(len(mean)) * self.policy.explore
        drawn = (mean + np.exp(log_deviation) * noise).reshape(space.shape)
        logp = -float(np.sum(noise**2 / 2 + log_deviation + math.log(2 * math.pi) / 2))
        is_stretched = self.policy.normalize_actions and space.is_bounded()
        if is_stretched:
            radius = (space.high.astype(float) - space.low) / 2
            drawn = space.low + (drawn + 1) * radius
            logp -= float(np.log(radius[radius > 0]).sum())
        is_clipped = is_stretched or (
            self.policy.clip_actions and not self.policy.normalize_actions
        )
        action = self._read(np.clip(drawn, space.low, space.high) if is_clipped else drawn, [])
        unclipped = drawn.astype(space.dtype)
        return Choice(
            action,
            Chooser.POLICY,
            logp if self.policy.explore else 0.0,
            self.policy.version,
            None if (unclipped == action).all() else unclipped,
        )


_FLAT = gym_spaces.Box(-np.inf, np.inf, (1,))


def _flatten(space: Any, value: Any) -> np.ndarray:
    """As RLlib does: sorted keys, and one-hot vectors that count from 0."""
    if isinstance(space, gym_spaces.Dict):
        parts = [_flatten(space[key], value[key]) for key in sorted(space)]
    elif isinstance(space, gym_spaces.Tuple):
        parts = [_flatten(child, each) for child, each in zip(space, value, strict=True)]
    elif isinstance(space, gym_spaces.Discrete):
        parts = [np.arange(int(space.n)) == value]
    elif isinstance(space, gym_spaces.MultiDiscrete):
        parts = [
            np.arange(int(n)) == each for n, each in zip(space.nvec.flat, value.flat, strict=True)
        ]
    else:
        parts = [np.ravel(value)]
    return np.concatenate(parts, dtype=np.float32)


def _session(graph: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def require_onnxruntime() -> None:
    try:
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise ConfigurationError(
            'inference_mode="local" needs onnxruntime, which the extra "local" installs.'
        ) from error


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
