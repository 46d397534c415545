"""Puts preprocessing, a network, a distribution and an action scale together into a policy."""

from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces
from msgspec import Struct

from external_env._core.records import PolicyOutput
from external_env._inference.action_scale import ActionForm, ActionScale
from external_env._inference.distributions import (
    Distribution,
    Head,
    Noise,
    epsilon_greedy,
    epsilon_greedy_logp,
    require_numbers,
    sample_one,
)
from external_env._inference.networks import Mlp, Network, Onnx
from external_env._inference.preprocessing import Step
from external_env._spaces.layout import Batch, Layout

# The columns that an actor adds to its output. The first two have RLlib's names.
DIST_INPUTS, POLICY_LOGP = "action_dist_inputs", "action_logp"
_FEW_ACTIONS = 32


def drawn_column(leaf: int) -> str:
    """Returns the name of the column that holds one leaf of an action on the policy's scale."""
    return f"drawn {leaf}"


class Actor:
    """Chooses and scores actions from a network's inputs. Only one thread may use it at a time."""

    def __init__(self, network: Network, head: Head, scale: ActionScale, noise: Noise) -> None:
        self.network, self.scale = network, scale
        self.explore, self.epsilon, self.version = True, 0.0, 0
        self.keeps_action_values = False
        """Whether action values are stored, with a greedy action's probability of 1."""
        self._noise = noise
        self._distribution = None if head == "q_values" else Distribution(scale, head)
        self._drawn_columns = list(map(drawn_column, range(len(scale.layout.leaves))))
        # The commonest request by far is for one action of a small Discrete space.
        self._choices: list[tuple[Batch, np.ndarray]] = []
        space: Any = scale.policy_space
        if (
            isinstance(space, spaces.Discrete)
            and int(space.n) <= _FEW_ACTIONS
            and self._distribution
        ):
            every = [np.array([i]) for i in range(int(space.n))]
            self._choices = [(scale.to_env([drawn]), drawn) for drawn in every]

    def act(self, inputs: np.ndarray, state: Batch) -> tuple[PolicyOutput, Batch]:
        """Returns the actions, and the next recurrent state."""
        outputs, state = self.network(inputs.astype(np.float32, copy=False), state)
        return self.choose(outputs), state

    def choose(self, outputs: np.ndarray) -> PolicyOutput:
        """Returns the actions for the network's outputs."""
        if len(outputs) == 1 and self._choices and self.explore:
            index, own_logp = sample_one(outputs.tolist()[0], self._noise)
            actions, action = self._choices[index]
            columns = {DIST_INPUTS: outputs, POLICY_LOGP: own_logp, self._drawn_columns[0]: action}
            return PolicyOutput(actions, own_logp, self.version, None, columns)
        require_numbers(outputs)
        scale, extras = self.scale, {}
        logp: Any = np.nan
        if self._distribution is None:
            explore = self.explore
            drawn = [
                epsilon_greedy(outputs, self.epsilon, self._noise) if explore else outputs.argmax(1)
            ]
            if self.keeps_action_values:
                extras, logp = {DIST_INPUTS: outputs}, np.nan if explore else 0.0
        else:
            if self.explore:
                drawn, logp = self._distribution.sample(outputs, self._noise)
            else:
                drawn, logp = self._distribution.best(outputs), np.zeros(len(outputs), np.float32)
            extras = {DIST_INPUTS: outputs, POLICY_LOGP: logp}
            logp = scale.to_env_logp(logp, is_greedy=not self.explore)
        extras.update(zip(self._drawn_columns, drawn, strict=True))
        unsquashed = scale.unsquash(drawn)
        actions, unclipped = scale.to_env(unsquashed), scale.unclipped(unsquashed)
        return PolicyOutput(actions, logp, self.version, unclipped, extras)

    def logp(self, outputs: np.ndarray, actions: Batch) -> np.ndarray:
        """Returns how likely exploring is to give these env actions, as a log-density there."""
        require_numbers(outputs)
        drawn = self.scale.to_policy(actions)
        if self._distribution is None:
            logp = epsilon_greedy_logp(outputs, self.epsilon, drawn[0])
        else:
            logp = self._distribution.logp(outputs, drawn) - self.scale.log_unsquash
        return np.where(self.scale.exists(actions), logp, -np.inf)

    def score(
        self, inputs: np.ndarray, state: Batch, actions: Batch
    ) -> tuple[dict[str, np.ndarray], Batch]:
        """Returns the columns that ``act`` would have added, had it drawn these env actions."""
        outputs, state = self.network(inputs.astype(np.float32, copy=False), state)
        require_numbers(outputs)
        drawn = self.scale.to_policy(actions)
        extras = dict(zip(self._drawn_columns, drawn, strict=True))
        if self._distribution is not None:
            logp = np.where(
                self.scale.exists(actions), self._distribution.logp(outputs, drawn), -np.inf
            )
            extras |= {DIST_INPUTS: outputs, POLICY_LOGP: logp}
        elif self.keeps_action_values:
            extras[DIST_INPUTS] = outputs
        return extras, state


class ExportedActor(Struct):
    """All that it takes to act elsewhere for the agents that share one policy."""

    preprocessing: list[Step]
    network: Mlp | Onnx
    head: Head
    action_forms: list[ActionForm]
    normalize_actions: bool
    clip_actions: bool
    explore: bool
    epsilon: float
    version: int

    def build(self, action_layout: Layout, noise: Noise) -> Actor:
        scale = ActionScale(
            action_layout,
            self.action_forms,
            normalize=self.normalize_actions,
            clip=self.clip_actions,
        )
        actor = Actor(self.network, self.head, scale, noise)
        actor.explore, actor.epsilon, actor.version = self.explore, self.epsilon, self.version
        return actor

    def forward(self, observations: Batch, state: Batch) -> tuple[np.ndarray, Batch]:
        for step in self.preprocessing:
            observations = step(observations)
        return self.network(observations[0].astype(np.float32, copy=False), state)

    @property
    def initial_state(self) -> Batch:
        """Has one row, and is empty unless the network is recurrent."""
        return self.network.initial_state if isinstance(self.network, Onnx) else []


class ExportedPolicy(Struct):
    """A runner's policies, as a client with local inference gets them."""

    version: int
    actors: list[ExportedActor]
    actor_of_agent: list[int]
    """Each agent's place in ``actors``, in the order in which the env's spaces list them."""

    def to_builtins(self) -> Any:
        return msgspec.to_builtins(self, enc_hook=Tensor.of, builtin_types=(bytes,))

    @classmethod
    def from_builtins(cls, value: Any) -> "ExportedPolicy":
        return msgspec.convert(value, cls, dec_hook=lambda _, v: msgspec.convert(v, Tensor).array())


class Tensor(Struct):
    """An array in a message."""

    dtype: str
    shape: list[int]
    data: bytes

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        array = np.asarray(value)
        return cls(array.dtype.name, list(array.shape), array.tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()
