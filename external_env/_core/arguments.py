"""Checks and copies the arguments of a call. An error names the call, the value and the remedy."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from external_env import errors
from external_env._core.records import Info
from external_env._messages import brief, call_error, unchanged
from external_env._spaces.layout import Batch, Layout, ValidationError
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts
from external_env._spaces.validation import BeyondLimit, Validator, numbers

# Learners compute in float32, where anything larger becomes infinity.
LARGEST_NUMBER = float(np.finfo(np.float32).max)
# The log of a probability of 1 can come out a little above zero.
_LOGP_ROUNDING = 1e-5


class Site(NamedTuple):
    """The call, the episode and the agent that an argument belongs to."""

    call: str
    episode_id: Hashable
    agent: Agent = ONLY_AGENT

    def refuse(
        self, kind: type[errors.InvalidCall], problem: object, remedy: str
    ) -> errors.InvalidCall:
        if isinstance(problem, BeyondLimit):
            remedy = "fix the value, or raise the server's limits={'magnitude': ...}"
        return call_error(kind, self.call, self.episode_id, unchanged(problem, remedy), self.agent)

    def refuse_value(self, layout: Layout, problem: object) -> errors.InvalidCall:
        kind = errors.InvalidAction if layout.name == "action" else errors.InvalidObservation
        return self.refuse(kind, problem, f"fix the value or the declared {layout.name}_space")


class Arguments:
    """Checks the values of the agents that share their spaces. Any thread may use it.

    Args:
        largest: No reward, and no number where its space has no bound, may be further from 0.
        on_out_of_bounds: Hears the site, ``"observation"`` or ``"action"``, and the problem, for
            each value that is kept although it lies outside its space.
    """

    def __init__(
        self,
        layouts: Layouts,
        *,
        strict: bool,
        largest: float | None,
        on_out_of_bounds: Callable[[Site, str, str], None],
    ) -> None:
        self.layouts = layouts
        self.observations = Validator(layouts.observation, largest)
        self.actions = Validator(layouts.action, largest)
        self.largest_reward = min(largest or LARGEST_NUMBER, LARGEST_NUMBER)
        self._strict, self._on_out_of_bounds = strict, on_out_of_bounds

    def value(
        self,
        validator: Validator,
        value: Any,
        call: str,
        episode_id: Hashable,
        agent: Agent = ONLY_AGENT,
    ) -> Batch:
        """Returns a copy of an observation or an action, as one row."""
        out_of_bounds: list[str] = []
        try:
            row = validator.check(value, out_of_bounds)
            if out_of_bounds and self._strict:
                raise ValidationError(f"{out_of_bounds[0]}, and strict=True")
        except ValidationError as problem:
            raise Site(call, episode_id, agent).refuse_value(validator.layout, problem) from None
        if out_of_bounds:
            site = Site(call, episode_id, agent)
            self._on_out_of_bounds(site, validator.layout.name, out_of_bounds[0])
        return row

    def logp(self, site: Site, value: Any) -> float:
        """Returns NaN for an unknown log-probability."""
        if value is None:
            return np.nan
        if type(value) is float and -LARGEST_NUMBER <= value <= 0:
            return value
        try:
            logp = _number(value, "action_logp", LARGEST_NUMBER)
            if logp > _LOGP_ROUNDING and not self.layouts.action.has_continuous:
                raise ValidationError(f"action_logp is {logp}, but no probability is above 1")
        except ValidationError as problem:
            remedy = "pass the log of the probability, or None if unknown"
            raise site.refuse(errors.InvalidAction, problem, remedy) from None
        return logp

    def reward(self, site: Site, value: Any) -> float:
        largest = self.largest_reward
        if isinstance(value, float | int | np.floating) and -largest <= value <= largest:
            return float(value)
        try:
            return _number(value, "reward", largest)
        except ValidationError as problem:
            raise site.refuse(errors.InvalidReward, problem, "pass one finite number") from None


def check_step(site: Site, value: Any) -> int:
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 0:
        return int(value)
    problem = f"step is {brief(value)}"
    raise site.refuse(errors.InvalidReward, problem, "pass an action's number, from 0")


def copy_info(site: Site, value: Any) -> Info:
    if is_absent(value):
        return {}
    if not isinstance(value, Mapping):
        raise site.refuse(errors.InvalidInfo, f"info is {brief(value)}", "pass a dict, or None")
    try:
        return copy.deepcopy(dict(value))
    except Exception as error:
        problem = f"info cannot be copied ({error})"
        raise site.refuse(errors.InvalidInfo, problem, "put only plain data in it") from error


def is_absent(value: Any) -> bool:
    """RLlib's own class took an empty string for no info."""
    return value is None or (isinstance(value, str | dict) and not value)


def _number(value: Any, name: str, largest: float) -> float:
    array = numbers(value, name)
    if array.size != 1:
        raise ValidationError(f"{name} has shape {array.shape}")
    number = float(array.item())
    if abs(number) > LARGEST_NUMBER:
        raise ValidationError(f"{name} is {number}, which float32 cannot represent")
    if abs(number) > largest:
        raise BeyondLimit(f"{name} is {number}, beyond the limit of {largest:g}")
    return number
