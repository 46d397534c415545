"""Serves RLlib's default networks without its connectors, on whichever thread asks for an action.

The training data is the same, to rounding. It is used only where that is known to hold.
"""

import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env._core import buffer
from external_env._core.records import (
    EpisodePart,
    Event,
    Observations,
    PolicyOutput,
    Trajectory,
)
from external_env._inference.actor import DIST_INPUTS, POLICY_LOGP, Actor
from external_env._inference.preprocessing import require_known_categories
from external_env._spaces.layout import Batch, join
from external_env._spaces.spaces import ONLY_AGENT
from external_env.rllib import internals
from external_env.rllib.runners.actions import as_sampled
from external_env.rllib.runners.new_stack import default_modules, episodes
from external_env.rllib.runners.new_stack.callbacks import EPISODE_CALLBACKS, has_callback
from external_env.rllib.runners.new_stack.exploration import Exploration
from external_env.rllib.runners.sampling import RunnerPolicy, Sampling


def can_serve(runner: Any, sampling: Sampling) -> bool:
    """Whether every part that RLlib's pipeline would run is one that this policy reproduces."""
    module, found = runner.module, default_modules.known_preprocessors(runner)
    (formats,) = sampling.formats.values()
    return (
        default_modules.is_default(module)
        and default_modules.head_of(module) is not None
        and not module.is_stateful()
        and next(module.parameters()).device.type == "cpu"
        and isinstance(found, dict)
        and ("FlattenObservations" in found or isinstance(formats.observation.space, spaces.Box))
        and all(
            each.shape is not None and len(each.shape) <= 1 for each in formats.action.policy_leaves
        )
        and runner.config.episodes_to_numpy
        and not any(has_callback(runner, name) for name in EPISODE_CALLBACKS)
    )


class _TorchNoise:
    """Draws from torch's global generator, as RLlib does, and so follows the config's seed."""

    def __init__(self) -> None:
        self._shape: tuple[int, ...] | None = None

    def exponential(self, shape: tuple[int, ...]) -> np.ndarray:
        if shape != self._shape:
            self._shape, self._tensor = shape, torch.empty(shape)
            self._array = self._tensor.numpy()
        self._tensor.exponential_()
        return self._array

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.randn(shape).numpy()

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.rand(shape).numpy()


class DirectPolicy(RunnerPolicy):
    """A stateless policy for one agent. All that it needs again is stored in the buffer's rows."""

    def __init__(self, runner: Any, sampling: Sampling, exploration: Exploration) -> None:
        self._runner, self._exploration = runner, exploration
        (formats,) = sampling.formats.values()
        self._format, self._scale = formats.observation, formats.action
        found = default_modules.known_preprocessors(runner)
        head = default_modules.head_of(runner.module)
        assert isinstance(found, dict)
        assert head is not None
        self._steps = list(self._format.steps)
        if "FlattenObservations" in found:
            self._steps.append(self._format.flatten_step(is_sorted=True))
        self._filter = found.get("MeanStdFilter")
        self._stores_inputs = bool(self._steps or self._filter)
        self._network = default_modules.TorchNetwork(runner.module).in_numpy
        self.actor = Actor(self._network, head, self._scale, _TorchNoise())
        self._episodes = episodes.EpisodeMaker(
            uuid.uuid4().hex[:20], internals.env_to_module(runner).observation_space, self._scale
        )
        self._weights: list[int] = []
        self._parameters = list(runner.module.parameters())

    def prepare(self) -> None:
        runner, module, actor = self._runner, self._runner.module, self.actor
        # The MLP shares torch's memory, so it is stale only if a tensor has been replaced.
        if (weights := [each.data_ptr() for each in self._parameters]) != self._weights:
            self._weights = weights
            mlp, scale = default_modules.mlp_of(module), default_modules.scale_of(module)
            actor.network = scale.before(mlp) if mlp and scale else mlp or self._network
        actor.explore, actor.version = self._exploration.is_on, internals.weights_version(runner)
        actor.epsilon = default_modules.epsilon_of(module, self._exploration.timestep)

    def networks(self) -> list[Any]:
        return [self._runner.module]

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        values, trajectories = observations[0].values, observations[0].trajectories
        if len(observations) > 1:
            values = join([each.values for each in observations])
            trajectories = [own for each in observations for own in each.trajectories]
        inputs = self.inputs(values, trajectories) if self._stores_inputs else values[0]
        if not self._exploration.is_random:
            output, _ = self.actor.act(inputs, [])
        else:
            actions = join([self._exploration.random_action(self._scale.layout) for _ in inputs])
            extras, _ = self.actor.score(inputs, [], actions)
            output = PolicyOutput(actions, version=self.actor.version, extras=extras)
        if self._stores_inputs:
            output.extras = {**output.extras, episodes.INPUTS: inputs}
        if len(observations) == 1:
            return [output]
        ends = itertools.accumulate((len(each.trajectories) for each in observations), initial=0)
        return [output.rows(start, stop) for start, stop in itertools.pairwise(ends)]

    def observe(self, events: Sequence[Event]) -> None:
        inputs = []
        for event in events:
            if event.observation is None or not (event.logged or self._stores_inputs):
                continue
            own = self.inputs(event.observation, [event.trajectory] * len(event.rows))
            event.extras = {episodes.INPUTS: own} if self._stores_inputs else {}
            inputs += [own] if event.logged else []
        if inputs:
            self._score([event for event in events if event.logged], np.concatenate(inputs))

    def inputs(self, values: Batch, trajectories: Sequence[Trajectory] = ()) -> np.ndarray:
        """Returns what the network takes. A filter learns from the trajectories that train."""
        require_known_categories(self._format.layout, values)
        for step in self._steps:
            values = step(values)
        if self._filter is None:
            return values[0]
        normalize = internals.filter_of(self._filter, ONLY_AGENT)
        is_learning = bool(internals.learning_filters([self._filter]))
        updates = [is_learning and each.episode.training_enabled for each in trajectories]
        rows = itertools.zip_longest(values[0], updates)
        return np.array([normalize(row, update=bool(update)) for row, update in rows])

    def to_samples(self, parts: list[EpisodePart]) -> list[SingleAgentEpisode | None]:
        """Returns an episode for each part, or ``None`` if the part has no step."""
        fragments = [part.fragments[0] for part in parts if part.fragments]
        observations = episodes.INPUTS if self._stores_inputs else (buffer.OBSERVATION, 0)
        made = iter(self._episodes.make(fragments, observations) if fragments else ())
        return [next(made) if part.fragments else None for part in parts]

    def _score(self, events: list[Event], inputs: np.ndarray) -> None:
        """Gives actions from elsewhere the columns that the policy's own have."""
        outputs = [event.logged for event in events if event.logged]
        columns, _ = self.actor.score(inputs, [], join([o.unclipped or o.actions for o in outputs]))
        start = 0
        for event, output in zip(events, outputs, strict=True):
            own = {
                name: column[start : start + len(event.rows)] for name, column in columns.items()
            }
            start += len(event.rows)
            if POLICY_LOGP in own:
                own[POLICY_LOGP], own[DIST_INPUTS] = as_sampled(
                    self._scale,
                    output,
                    own[POLICY_LOGP],
                    own[DIST_INPUTS],
                    is_greedy=self._exploration.is_greedy,
                )
            event.extras = {
                **(event.extras or {}),
                **own,
                episodes.SCORED_VERSION: self.actor.version,
            }
