"""RLlib's action distributions. Each draws its random numbers just as RLlib's own does."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium import spaces

from external_env._inference.action_scale import ActionScale
from external_env._spaces.layout import Batch, ValidationError

Head = Literal["default", "q_values", "squashed", "squashed_mean"]
"""What a network's outputs mean.

By default they are logits, and a Gaussian's means and log standard deviations. SAC squashes its
Gaussian with tanh. A greedy action is squashed too by CQL, and by SAC on the old API stack.
"""

RULED_OUT = -1e4
"""The logit of a masked action. Its probability is 0 in float32, yet an entropy stays finite."""

_NOT_NUMBERS = "the network's output holds NaN or infinity"
_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
_SQUASH_LIMIT = 1 - 1e-6
_LOG_DEVIATION_LIMITS = -20, 2


class Noise(Protocol):
    """A source of random numbers. A result may be overwritten by the next call."""

    def exponential(self, shape: tuple[int, ...]) -> np.ndarray: ...
    def normal(self, shape: tuple[int, ...]) -> np.ndarray: ...
    def uniform(self, shape: tuple[int, ...]) -> np.ndarray: ...


class NumpyNoise:
    def __init__(self, seed: int | None) -> None:
        self.reseed(seed)

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        self.rng = np.random.default_rng(seed)

    def exponential(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng.standard_exponential(shape)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng.random(shape, np.float32)


class _Part(Protocol):
    """The distribution of one leaf, whose actions are on the policy's scale."""

    num_inputs: int

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]: ...
    def best(self, inputs: np.ndarray) -> np.ndarray: ...
    def logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray: ...


class Distribution:
    """The distribution of a whole action, from a network's outputs with a row for each action."""

    def __init__(self, scale: ActionScale, head: Head) -> None:
        self._order = scale.layout.sorted_order()
        self._parts = [_part(scale.policy_leaves[i], head) for i in self._order]
        self._spans = _spans([part.num_inputs for part in self._parts])

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[Batch, np.ndarray]:
        """Returns the actions and their log-probabilities."""
        if len(self._parts) == 1:
            drawn, logp = self._parts[0].sample(inputs, noise)
            return [drawn], logp
        draws = [
            p.sample(inputs[:, s], noise) for p, s in zip(self._parts, self._spans, strict=True)
        ]
        return self._in_space_order([a for a, _ in draws]), np.sum([p for _, p in draws], axis=0)

    def best(self, inputs: np.ndarray) -> Batch:
        pairs = zip(self._parts, self._spans, strict=True)
        return self._in_space_order([part.best(inputs[:, span]) for part, span in pairs])

    def logp(self, inputs: np.ndarray, actions: Batch) -> np.ndarray:
        """A discrete action that does not exist gets the value of the nearest one that does."""
        triples = zip(self._parts, self._spans, self._order, strict=True)
        logps = [part.logp(inputs[:, span], actions[i]) for part, span, i in triples]
        return np.asarray(np.sum(logps, axis=0))

    def spans(self) -> dict[int, slice]:
        """Returns which of the network's outputs belong to each leaf, by the leaf's number."""
        return dict(zip(self._order, self._spans, strict=True))

    def _in_space_order(self, parts: Batch) -> Batch:
        return [
            part for _, part in sorted(zip(self._order, parts, strict=True), key=lambda p: p[0])
        ]


def epsilon_greedy(q_values: np.ndarray, epsilon: float, noise: Noise) -> np.ndarray:
    """An action whose value is minus infinity, or as good as that, is never drawn."""
    at_random = ((q_values > -1e38) / noise.exponential(q_values.shape)).argmax(1)
    return np.where(noise.uniform((len(q_values),)) < epsilon, at_random, q_values.argmax(1))


def epsilon_greedy_logp(q_values: np.ndarray, epsilon: float, actions: np.ndarray) -> np.ndarray:
    is_allowed = q_values > -1e38
    is_taken = np.arange(q_values.shape[1]) == actions[:, None]
    at_random = (is_allowed & is_taken).sum(1) / is_allowed.sum(1)
    with np.errstate(divide="ignore"):
        return np.log(epsilon * at_random + (1 - epsilon) * (q_values.argmax(1) == actions))


def require_numbers(outputs: np.ndarray) -> None:
    """Minus infinity is allowed, since it masks an action."""
    total = sum(outputs.ravel().tolist()) if outputs.size <= 32 else outputs.max()
    if not total < math.inf:
        raise ValidationError(_NOT_NUMBERS)


def sample_one(logits: list[float], noise: Noise) -> tuple[int, float]:
    """Draws one category as ``Distribution`` would, in a fifth of the time that NumPy takes."""
    largest = max(logits)
    weights = [math.exp(each - largest) for each in logits]
    total = sum(weights)
    if not total < math.inf:
        raise ValidationError(_NOT_NUMBERS)
    (waits,) = noise.exponential((1, len(logits))).tolist()
    scores = list(map(operator.truediv, weights, waits)) if min(waits) else weights
    drawn = scores.index(max(scores))
    return drawn, logits[drawn] - largest - math.log(total)


class _Categorical:
    def __init__(self, count: int) -> None:
        self.num_inputs = count

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Samples with the Gumbel-max trick, which is how ``torch.multinomial`` does it."""
        drawn = (inputs - np.log(noise.exponential(inputs.shape))).argmax(1)
        return drawn, self._logp(inputs, drawn)

    def best(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs.argmax(1))

    def logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._logp(inputs, np.clip(actions, 0, self.num_inputs - 1))

    def _logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        chosen = inputs[np.arange(len(inputs)), actions]
        return np.asarray(chosen - np.logaddexp.reduce(inputs, 1))


class _MultiCategorical:
    def __init__(self, counts: Sequence[int]) -> None:
        self.num_inputs = sum(counts)
        self._parts = list(zip(map(_Categorical, counts), _spans(counts), strict=True))

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        drawn, logps = zip(*(p.sample(inputs[:, s], noise) for p, s in self._parts), strict=True)
        return np.stack(drawn, 1), np.sum(logps, axis=0)

    def best(self, inputs: np.ndarray) -> np.ndarray:
        return np.stack([part.best(inputs[:, span]) for part, span in self._parts], 1)

    def logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        logps = [p.logp(inputs[:, s], actions[:, i]) for i, (p, s) in enumerate(self._parts)]
        return np.asarray(np.sum(logps, axis=0))


class _Gaussian:
    def __init__(self, size: int) -> None:
        self._size, self.num_inputs = size, 2 * size

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        mean, log_deviation = self._parameters(inputs)
        standard = noise.normal(mean.shape)
        return mean + np.exp(log_deviation) * standard, _normal_logp(standard, log_deviation)

    def best(self, inputs: np.ndarray) -> np.ndarray:
        return inputs[:, : self._size]

    def logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_deviation = self._parameters(inputs)
        return _normal_logp((actions - mean) / np.exp(log_deviation), log_deviation)

    def _parameters(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return inputs[:, : self._size], inputs[:, self._size :]


class _SquashedGaussian(_Gaussian):
    def __init__(self, size: int, *, squashes_mean: bool) -> None:
        super().__init__(size)
        self._squashes_mean = squashes_mean

    def sample(self, inputs: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        drawn = np.tanh(super().sample(inputs, noise)[0])
        return drawn, self.logp(inputs, drawn)

    def best(self, inputs: np.ndarray) -> np.ndarray:
        mean = super().best(inputs)
        return np.tanh(mean) if self._squashes_mean else mean

    def logp(self, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        actions = np.clip(actions.astype(np.float32), -_SQUASH_LIMIT, _SQUASH_LIMIT).astype(float)
        return np.asarray(
            super().logp(inputs, np.arctanh(actions)) - np.log1p(-(actions**2)).sum(1)
        )

    def _parameters(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, log_deviation = super()._parameters(inputs)
        return mean, np.clip(log_deviation, *_LOG_DEVIATION_LIMITS)


def _normal_logp(standard: np.ndarray, log_deviation: np.ndarray) -> np.ndarray:
    return np.asarray(-(standard**2 / 2 + log_deviation + _LOG_SQRT_2_PI).sum(1))


def _part(space: Any, head: Head) -> _Part:
    if isinstance(space, spaces.Discrete):
        return _Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return _MultiCategorical(space.nvec.ravel().tolist())
    if head == "default":
        return _Gaussian(math.prod(space.shape))
    return _SquashedGaussian(math.prod(space.shape), squashes_mean=head == "squashed_mean")


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
