"""Checks the steps that a client with local inference has chosen with the server's own policy."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from external_env._core.arguments import Site
from external_env._core.calls import CallValidator
from external_env._core.records import Call, Observations, PolicyOutput
from external_env._inference.actor import DIST_INPUTS
from external_env._spaces.layout import Batch, ValidationError, Value
from external_env._spaces.spaces import ONLY_AGENT
from external_env.errors import BadRequest, InvalidAction
from external_env.net._wire import protocol as wire
from external_env.net._wire.codec import Codec, decode_columns
from external_env.net.server._clients import Key


class Uploads:
    """A policy's continuous action may lie outside its bounds, if the config does not clip it."""

    def __init__(self, calls: CallValidator, codec: Codec) -> None:
        self._calls, self._codec = calls, codec

    def one_step(
        self, key: Key, message: wire.LogAction, observation: Value, action: Value
    ) -> Call:
        codec, name = self._codec, "log_action"
        call = self._calls.observed(name, key, observation)
        actions = action if self._calls.spaces.is_multi_agent else {ONLY_AGENT: action}
        drawn: Any = {}
        if message.unclipped is not None:
            drawn = codec.decode("action", name, key, message.unclipped)
            drawn = drawn if self._calls.spaces.is_multi_agent else {ONLY_AGENT: drawn}
        observed = {each.agent: each for each in call.observations}
        if not all(isinstance(d, dict) and d.keys() <= observed.keys() for d in (actions, drawn)):
            problem = "an action has no observation"
            raise Site(name, key).refuse(InvalidAction, problem, "pass both for each agent")
        logps, distributions = (
            codec.by_agent(message.action_logp),
            codec.by_agent(message.distribution),
        )
        for agent, value in actions.items():
            site = Site(name, key, agent)
            observed[agent].output = PolicyOutput(
                self._action(site, value),
                self._calls.arguments(agent).logp(site, logps.get(agent)),
                message.weights_version or 0,
                self._action(site, drawn[agent]) if agent in drawn else None,
                _extras(distributions.get(agent), 1),
            )
        return call

    def steps(
        self, key: Key, message: wire.LogSteps, *, at_once: bool
    ) -> Iterator[tuple[Call, list[float]]]:
        """Checks every step. Then it yields them with their rewards, as one call or one each."""
        site, count = Site("log_steps", key), len(message.rewards)
        if self._calls.spaces.is_multi_agent or len(message.action_logps) != count:
            raise BadRequest("log_steps is for one agent, with a reward and a logp for each step.")
        arguments = self._calls.arguments(ONLY_AGENT)
        layouts = arguments.layouts
        observations = self._columns(site, "observation", message.observations, count)
        if not arguments.observations.holds(observations):
            for value in layouts.observation.values(observations):
                arguments.value(arguments.observations, value, *site)
        actions = self._columns(site, "action", message.actions, count)
        drawn = (
            self._columns(site, "action", message.unclipped, count) if message.unclipped else None
        )
        for batch in actions, drawn:
            if batch is not None and not arguments.actions.holds(batch):
                for value in layouts.action.values(batch):
                    self._action(site, value)
        logps = [arguments.logp(site, each) for each in message.action_logps]
        rewards = [arguments.reward(site, each) for each in message.rewards]
        output = PolicyOutput(
            actions,
            np.array(logps),
            message.weights_version,
            drawn,
            _extras(message.distributions, count),
        )
        size = count if at_once else 1
        for start in range(0, count, size):
            ids, part = (key,) * size, slice(start, start + size)
            values, own = [leaf[part] for leaf in observations], output.rows(start, start + size)
            yield (
                Call(site.call, ids, [Observations(ids, layouts, values, output=own)]),
                rewards[part],
            )

    def _columns(self, site: Site, what: str, columns: list[bytes], count: int) -> Batch:
        layout = getattr(self._calls.arguments(ONLY_AGENT).layouts, what)
        try:
            return decode_columns(layout, columns, count)
        except ValidationError as problem:
            raise site.refuse_value(layout, problem) from None

    def _action(self, site: Site, value: Value) -> Batch:
        validator = self._calls.arguments(site.agent).actions
        out_of_bounds: list[str] = []
        try:
            row = validator.check(value, out_of_bounds)
            pairs = zip(validator.layout.leaves, row, strict=True)
            if out_of_bounds and not all(f.is_continuous or f.contains(r)[0] for f, r in pairs):
                raise ValidationError(out_of_bounds[0])
        except ValidationError as problem:
            raise site.refuse_value(validator.layout, problem) from None
        return row


def by_episode(call: Call) -> dict[Any, list[Observations]]:
    """Returns an answered request's actions in the form in which each episode can log its own."""
    chosen: dict[Any, list[Observations]] = {key: [] for key in call.episode_ids}
    for each in call.observations:
        assert each.output is not None
        extras = {k: v for k, v in each.output.extras.items() if k == DIST_INPUTS}
        output = dataclasses.replace(each.output, extras=extras)
        for row, key in enumerate(each.episode_ids):
            values = [leaf[row : row + 1] for leaf in each.values]
            own = Observations((key,), each.layouts, values, each.agent, output.rows(row, row + 1))
            chosen[key].append(own)
    return chosen


def _extras(data: object, rows: int) -> dict[str, np.ndarray]:
    """The runner stores a distribution only if it is near its own, so any bytes are harmless."""
    if not isinstance(data, bytes) or not data or len(data) % (4 * rows):
        return {}
    return {DIST_INPUTS: np.frombuffer(data, "<f4").reshape(rows, -1)}
