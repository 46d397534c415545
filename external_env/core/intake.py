"""Turns the arguments of a call into values of our own, or into an error that says what to fix."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from external_env.core import values
from external_env.core.records import ONLY_AGENT, Agent
from external_env.errors import (
    InvalidAction,
    InvalidCall,
    InvalidInfo,
    InvalidObservation,
    InvalidReward,
)

# Learners compute in float32, where anything larger becomes infinity.
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
# The log of a probability of 1 can come out a little above zero.
_LOGP_ROUNDING = 1e-5


@dataclass(slots=True, eq=False)
class Call:
    """Which call, on which episode: how every message about it begins."""

    name: str
    episode_id: Hashable
    agent: Agent = ONLY_AGENT

    def __str__(self) -> str:
        agent = "" if self.agent is ONLY_AGENT else f", agent {values.brief(self.agent)}"
        return f"{self.name}(episode {values.brief(self.episode_id)}{agent})"

    def about(self, agent: Agent) -> "Call":
        return Call(self.name, self.episode_id, agent)


class Intake:
    """Checks and copies what callers pass. It keeps no state, so any thread may use it.

    ``on_out_of_bounds(call, what, problem)`` hears of each value that is kept although it lies
    outside its space; ``what`` is ``"observation"`` or ``"action"``.
    """

    def __init__(
        self,
        action_space: Space[Any],
        observation_space: Space[Any],
        *,
        strict: bool,
        on_out_of_bounds: Callable[[Call, str, str], None],
        largest: float | None = None,
    ) -> None:
        self._largest = min(largest or _LARGEST_NUMBER, _LARGEST_NUMBER)
        self._readers = {
            "action": values.reader(action_space, "action", largest),
            "observation": values.reader(observation_space, "observation", largest),
        }
        self._has_density = any(map(values.is_continuous, values.leaves(action_space)))
        self._strict = strict
        self._on_out_of_bounds = on_out_of_bounds

    def observation(self, call: Call, value: Any) -> Any:
        return self._read(call, "observation", value, InvalidObservation)

    def action(self, call: Call, value: Any) -> Any:
        return self._read(call, "action", value, InvalidAction)

    def action_logp(self, call: Call, value: Any) -> float | None:
        if value is None or (type(value) is float and -_LARGEST_NUMBER <= value <= 0):
            return value
        try:
            logp = _number(value, "action_logp", _LARGEST_NUMBER)
            if logp > _LOGP_ROUNDING and not self._has_density:
                raise values.Mismatch(f"action_logp is {logp}, but no probability is above 1")
        except values.Mismatch as problem:
            raise InvalidAction(
                _refusal(call, problem, "pass the log of the probability, or None if unknown")
            ) from None
        return logp

    def reward(self, call: Call, value: Any) -> float:
        if type(value) is float and -self._largest <= value <= self._largest:
            return value
        try:
            return _number(value, "reward", self._largest)
        except values.Mismatch as problem:
            raise InvalidReward(_refusal(call, problem, "pass one finite number")) from None

    @staticmethod
    def step(call: Call, value: Any) -> int:
        if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 0:
            return int(value)
        raise InvalidReward(
            _refusal(call, f"step is {values.brief(value)}", "pass an action's number, from 0")
        )

    def info(self, call: Call, value: Any) -> dict[Any, Any]:
        if value is None or (isinstance(value, str | dict) and not value):
            return {}
        if not isinstance(value, Mapping):
            raise InvalidInfo(
                _refusal(call, f"info is {values.brief(value)}", "pass a dict, or None")
            )
        try:
            return copy.deepcopy(dict(value))
        except Exception as error:
            raise InvalidInfo(
                _refusal(call, f"info cannot be copied ({error})", "put only plain data in it")
            ) from error

    def _read(self, call: Call, what: str, value: Any, error: type[InvalidCall]) -> Any:
        out_of_bounds: list[str] = []
        try:
            own = self._readers[what](value, out_of_bounds)
            if out_of_bounds and self._strict:
                raise values.Mismatch(f"{out_of_bounds[0]}, and strict=True")
        except values.Mismatch as problem:
            raise error(
                _refusal(call, problem, f"fix the value or the declared {what}_space")
            ) from None
        if out_of_bounds:
            self._on_out_of_bounds(call, what, out_of_bounds[0])
        return own


def _number(value: Any, name: str, largest: float) -> float:
    array = values.numbers(value, name)
    if array.shape != ():
        raise values.Mismatch(f"{name} has shape {array.shape}")
    number = float(array)
    if abs(number) > _LARGEST_NUMBER:
        raise values.Mismatch(f"{name} is {number}, which float32 cannot represent")
    if abs(number) > largest:
        raise values.Mismatch(f"{name} is {number}, beyond the limit of {largest:g}")
    return number


def _refusal(call: Call, problem: object, remedy: str) -> str:
    return f"{call}: {problem}. The episode is unchanged; {remedy}."
