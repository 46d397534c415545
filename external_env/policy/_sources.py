"""The ways in which a policy's actions are computed. Only a checkpoint needs Ray and torch."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from external_env._core.records import PolicyOutput
from external_env._inference.actor import Actor, ExportedActor
from external_env._inference.distributions import NumpyNoise
from external_env._inference.preprocessing import require_known_categories
from external_env._messages import brief
from external_env._spaces.layout import Batch, ValidationError, Value
from external_env._spaces.sampling import random_action
from external_env._spaces.spaces import Agent, Layouts, Spaces
from external_env._spaces.validation import Validator
from external_env.errors import CannotExport, InvalidAction
from external_env.multi_agent import env_without_loop

if TYPE_CHECKING:
    from external_env.rllib.checkpoints.checkpoint import Checkpoint


class Source(abc.ABC):
    """Chooses one agent's action for one observation.

    ``memory`` is ``None`` at the start of an episode, and then whatever the last step returned.
    """

    spaces: Spaces | None = None
    """``None`` if it fits any env."""

    @abc.abstractmethod
    def step(
        self,
        agent: Agent,
        layouts: Layouts,
        row: Batch,
        memory: Any,
        explore: bool,
        noise: NumpyNoise,
    ) -> tuple[PolicyOutput, Any]: ...

    def reward(self, memory: Any, reward: float) -> None:
        """Hears the reward of the last step, which some networks take as an input."""

    def forget(self, memory: Any) -> None:
        """Hears that an episode is over."""


class Rule(Source):
    """A user's function from an observation to an action."""

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self._function = function
        self._validators: dict[Layouts, Validator] = {}

    def step(
        self,
        agent: Agent,
        layouts: Layouts,
        row: Batch,
        memory: Any,
        explore: bool,
        noise: NumpyNoise,
    ) -> tuple[PolicyOutput, Any]:
        if layouts not in self._validators:
            self._validators[layouts] = Validator(layouts.action)
        action, problems = self._function(layouts.observation.value(row)), list[str]()
        try:
            actions = self._validators[layouts].check(action, problems)
        except ValidationError as problem:
            problems.append(str(problem))
        if problems:
            raise InvalidAction(f"The rule returned {brief(action)}, but {problems[0]}.")
        return PolicyOutput(actions, 0.0, 0), None


class Chance(Source):
    def step(
        self,
        agent: Agent,
        layouts: Layouts,
        row: Batch,
        memory: Any,
        explore: bool,
        noise: NumpyNoise,
    ) -> tuple[PolicyOutput, Any]:
        action = random_action(layouts, layouts.observation.value(row), noise.rng)
        return PolicyOutput(layouts.action.batch(action), version=0), None


class Networks(Source):
    """Networks that run outside RLlib. A subclass computes their outputs."""

    def __init__(
        self, spaces: Spaces, actors: list[ExportedActor], actor_of_agent: list[int]
    ) -> None:
        self.spaces, self.actors = spaces, actors
        self.actor_of_agent = dict(zip(spaces.layouts, actor_of_agent, strict=True))
        self._heads: dict[tuple[int, NumpyNoise | None], Actor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_heads": {}}

    def outputs(
        self, number: int, layouts: Layouts, rows: Batch, state: Any
    ) -> tuple[np.ndarray, Batch]:
        """Returns the inputs of the action distribution, and the next recurrent state."""
        actor = self.actors[number]
        inputs = actor.inputs(rows).astype(np.float32, copy=False)
        return actor.network(inputs, actor.initial_state if state is None else state)

    def step(
        self,
        agent: Agent,
        layouts: Layouts,
        row: Batch,
        memory: Any,
        explore: bool,
        noise: NumpyNoise,
    ) -> tuple[PolicyOutput, Any]:
        assert self.spaces is not None
        key = self.spaces.key(agent)
        # The env's spaces may have other bounds and types than those that the policy was trained
        # on.
        number, own = self.actor_of_agent[key], self.spaces.layouts[key]
        row = [
            each.astype(f.dtype, copy=False)
            for each, f in zip(row, own.observation.leaves, strict=True)
        ]
        require_known_categories(own.observation, row)
        outputs, state = self.outputs(number, own, row, memory)
        head = self.head(number, noise)
        head.explore = explore
        return head.act(outputs, [])[0], state

    def head(self, number: int, noise: NumpyNoise | None) -> Actor:
        """Returns an actor that takes the network's outputs as its inputs."""
        assert self.spaces is not None
        if (number, noise) not in self._heads:
            agent = next(a for a, own in self.actor_of_agent.items() if own == number)
            head = self.actors[number].build(
                self.spaces.layouts[agent].action, noise or NumpyNoise(0)
            )
            head.network, self._heads[number, noise] = _unchanged, head
        return self._heads[number, noise]

    def follow(self, rows: Batch) -> np.ndarray:
        """Returns the network's outputs for one agent's observations of one episode."""
        assert self.spaces is not None
        (layouts,) = self.spaces.layouts.values()
        rows = [
            each.astype(f.dtype) for each, f in zip(rows, layouts.observation.leaves, strict=True)
        ]
        first, state = self.outputs(0, layouts, [each[:1] for each in rows], None)
        if not state:
            return self.outputs(0, layouts, rows, None)[0]
        outputs = [first]
        for t in range(1, len(rows[0])):
            output, state = self.outputs(0, layouts, [each[t : t + 1] for each in rows], state)
            outputs.append(output)
        return np.concatenate(outputs)


def _unchanged(outputs: np.ndarray, state: Batch) -> tuple[np.ndarray, Batch]:
    return outputs, state


class InRllib(Source):
    """A checkpoint's policy on RLlib's own modules and connectors."""

    def __init__(self, checkpoint: "Checkpoint", spaces: Spaces) -> None:
        self.spaces, self._checkpoint = spaces, checkpoint
        self._runners: dict[bool, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def step(
        self,
        agent: Agent,
        layouts: Layouts,
        row: Batch,
        memory: Any,
        explore: bool,
        noise: NumpyNoise,
    ) -> tuple[PolicyOutput, Any]:
        from external_env.rllib._player import Player

        if memory is None:
            player = Player(self.runner(explore), agent)
            memory = player, player.begin()
        return memory[0].step(memory[1], row), memory

    def runner(self, explore: bool) -> Any:
        import torch

        if explore not in self._runners:
            assert self.spaces is not None
            with torch.random.fork_rng([]):  # Building a network must not use up random numbers.
                env = env_without_loop(self.spaces)
                self._runners[explore] = self._checkpoint.runner(
                    env, explore=explore, may_be_direct=False
                )
        return self._runners[explore]

    def reward(self, memory: Any, reward: float) -> None:
        memory[0].reward(memory[1], reward)

    def forget(self, memory: Any) -> None:
        memory[0].end(memory[1])


def of_checkpoint(checkpoint: "Checkpoint", spaces: Spaces) -> Source:
    try:
        exported = checkpoint.export(spaces)
    except CannotExport:  # It has a connector or a distribution of the user's.
        return InRllib(checkpoint, spaces)
    return Networks(spaces, exported.actors, exported.actor_of_agent)
