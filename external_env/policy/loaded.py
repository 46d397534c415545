"""What a policy has besides the core's interface when it acts outside training, and two such."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from external_env._core.policy import BasePolicy
from external_env._core.records import Observations, PolicyOutput
from external_env._inference.actor import ExportedPolicy
from external_env._messages import brief
from external_env._spaces.layout import Batch, ValidationError, Value, join
from external_env._spaces.sampling import MASK, random_action, random_logp
from external_env._spaces.spaces import Layouts, Spaces
from external_env._spaces.validation import Validator
from external_env.errors import CannotExport, InvalidAction


class LoadedPolicy(BasePolicy):
    """A policy whose weights no longer change. It can be pickled, without its memory."""

    name = ""
    """What recordings call it."""
    spaces: Spaces | None = None
    """``None`` if it fits any env."""
    explore = False
    """Whether it draws its actions as in training, instead of taking the best."""

    @property
    def is_deterministic(self) -> bool:
        return not self.explore

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        """Seeds the draws."""

    def score(self, request: Observations) -> np.ndarray:
        """Returns the log-probability, or log-density, of each action in the request's output.

        Like ``compute_actions``, it is followed by ``commit`` or ``rollback``.
        """
        assert request.output is not None
        pairs = zip(self.compute_actions([request])[0].actions, request.output.actions, strict=True)
        is_same = [np.isclose(a, b).reshape(len(a), -1).all(axis=1) for a, b in pairs]
        return np.where(np.all(is_same, axis=0), 0.0, -np.inf)

    def export(self) -> ExportedPolicy:
        """Returns what a client with local inference needs."""
        raise CannotExport(
            'Only the networks of a run or a checkpoint are sent to clients. Use inference_mode="'
            'remote", or load an exported file in the client with Policy.load.'
        )


class RulePolicy(LoadedPolicy):
    """A user's function from one agent's observation to its action."""

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self.name, self._function = getattr(function, "__qualname__", "a rule"), function
        self._validators: dict[Layouts, Validator] = {}

    @property
    def is_deterministic(self) -> bool:
        return True

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        return [
            PolicyOutput(
                join([self._action(each.layouts, seen) for seen in _values(each)]),
                math.nan if each.layouts.action.has_continuous else 0.0,
                version=0,
            )
            for each in observations
        ]

    def _action(self, layouts: Layouts, observation: Value) -> Batch:
        if layouts not in self._validators:
            self._validators[layouts] = Validator(layouts.action)
        action, problems = self._function(observation), list[str]()
        try:
            row = self._validators[layouts].check(action, problems)
        except ValidationError as problem:
            problems.append(str(problem))
        if problems:
            raise InvalidAction(f"The rule returned {brief(action)}, but {problems[0]}.")
        return row


class RandomPolicy(LoadedPolicy):
    name = "random"

    def __init__(self, mask: str = MASK) -> None:
        self._mask = mask
        self.reseed(0)

    @property
    def is_deterministic(self) -> bool:
        return False

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        self._rng = np.random.default_rng(seed)

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        outputs = []
        for each in observations:
            layout = each.layouts.action
            rows = [random_action(layout, seen, self._rng, self._mask) for seen in _values(each)]
            outputs.append(PolicyOutput(join(rows), self._logps(each, join(rows)), version=0))
        return outputs

    def score(self, request: Observations) -> np.ndarray:
        assert request.output is not None
        return self._logps(request, request.output.actions)

    def _logps(self, request: Observations, actions: Batch) -> np.ndarray:
        layout = request.layouts.action
        return np.array(
            [
                random_logp(layout, seen, [leaf[i : i + 1] for leaf in actions], self._mask)
                for i, seen in enumerate(_values(request))
            ]
        )


def _values(request: Observations) -> Iterator[Value]:
    layout = request.layouts.observation
    return (layout.value(request.values, row) for row in range(len(request.values[0])))
