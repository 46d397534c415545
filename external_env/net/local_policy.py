"""An exported policy, run with ONNX Runtime."""

import bisect
import itertools
import math
import threading
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from external_env.core import values
from external_env.core.records import Choice, Chooser
from external_env.core.runner import ExportedPolicy
from external_env.core.spaces import Pair
from external_env.errors import ConfigurationError


class _Network:
    """A session with its weights and buffers bound once, which halves the time of a small one."""

    def __init__(self, session: Any, weights: dict[str, np.ndarray]) -> None:
        shapes = {each.name: each.shape for each in session.get_inputs()}
        self._observation = np.zeros(shapes.pop("obs"), np.float32)
        # The binding holds only their addresses.
        self._inputs = {name: weights[name] for name in shapes} | {"obs": self._observation}
        self._output = session.run(None, self._inputs)[0]
        self._session, self._binding = session, session.io_binding()
        for name, array in self._inputs.items():
            self._binding.bind_input(name, *_place_of(array))
        self._binding.bind_output(session.get_outputs()[0].name, *_place_of(self._output))
        self._lock = threading.Lock()

    def __call__(self, observation: np.ndarray) -> list[float]:
        with self._lock:
            self._observation[0] = observation
            self._session.run_with_iobinding(self._binding)
            row: list[float] = self._output.tolist()[0]
        return row


def _place_of(array: np.ndarray) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class LocalPolicy:
    """Chooses as the runner that exported it would. Thread-safe."""

    def __init__(
        self, policy: ExportedPolicy, pair: Pair, rng: np.random.Generator, session: Any = None
    ) -> None:
        self.policy, self.session = policy, session or _session(policy.graph)
        self._pair, self._rng = pair, rng
        self._network = _Network(self.session, policy.weights)
        self._read = values.reader(pair.action, "the policy's action")
        self._first_action = int(getattr(pair.action, "start", 0))

    def choose(self, observation: Any) -> Choice:
        outputs = self._network(self._preprocess(observation))
        if not math.isfinite(sum(outputs)):
            raise values.Mismatch("the network's output is not finite")
        if self.policy.head == "gaussian":
            return self._gaussian(np.array(outputs))
        best = max(outputs)
        index, logp = outputs.index(best), None
        if self.policy.head == "q_values":
            if self.policy.explore and self._rng.random() < self.policy.epsilon:
                index = int(self._rng.integers(len(outputs)))
        elif self.policy.explore:
            totals = list(itertools.accumulate([math.exp(each - best) for each in outputs]))
            index = bisect.bisect(totals, self._rng.random() * totals[-1])
            logp = outputs[index] - best - math.log(totals[-1])
        else:
            logp = 0.0
        action = self._read(index + self._first_action, [])
        return Choice(action, Chooser.POLICY, logp, self.policy.version)

    def _preprocess(self, observation: Any) -> Any:
        space = self._pair.observation
        for step in self.policy.preprocessing:
            if isinstance(step, str):
                observation, space = _flatten(space, observation), _FLAT
                continue
            scaled = (observation - step.mean) / step.deviation
            scaled = np.clip(scaled, -step.clip, step.clip) if step.clip else scaled
            observation = scaled.astype(observation.dtype)
        return observation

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
