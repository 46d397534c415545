"""The public class."""

import copy
import os
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from external_env._core.records import Observations
from external_env._messages import brief
from external_env._spaces.layout import ValidationError, Value
from external_env._spaces.spaces import ONLY_AGENT, Spaces, builtin_id
from external_env._spaces.validation import Validator
from external_env.errors import ConfigurationError, InvalidObservation, UnknownAgent
from external_env.policy.loaded import LoadedPolicy
from external_env.policy.loading import PolicySource, export_policy, load_policy, read_policy
from external_env.policy.player import Player


class Policy:
    """A trained policy that acts in your own process. Get one from ``Policy.load``.

    Any thread may use it. An exported file needs neither Ray nor torch.

    Example:
        >>> policy = Policy.load("policy.onnx")
        >>> action = policy.act(observation)
    """

    def __init__(self, source: LoadedPolicy | PolicySource, seed: int | None = None) -> None:
        self._source, self._policy = source, load_policy(source)
        if self._policy.spaces is None:
            raise ConfigurationError("Policy.load takes a run, a checkpoint or an exported file.")
        self._policy.reseed(seed)
        self._spaces, self._player = self._policy.spaces, Player(self._policy)
        self._validators = {
            each: Validator(each.observation) for each in self._spaces.layouts.values()
        }
        self._acting = threading.Lock()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, seed: int | None = None) -> "Policy":
        """Loads an exported file, a run's folder, or a checkpoint.

        A checkpoint holds pickles, so load only those that you trust. It may also be a torch
        checkpoint of Ray 2.38.

        Args:
            path: Where the policy is.
            seed: For the actions that ``act`` draws with ``explore=True``.

        Returns:
            A policy that is ready to act.

        Raises:
            ConfigurationError: There is no policy at ``path``, or it cannot be restored.
        """
        return cls(read_policy(Path(path)), seed)

    @property
    def action_space(self) -> Any:
        """The env's action space. With listed agents, it is a dict by agent."""
        return self._spaces.as_declared()[0]

    @property
    def observation_space(self) -> Any:
        """The env's observation space. With listed agents, it is a dict by agent."""
        return self._spaces.as_declared()[1]

    def act(self, observation: Any, *, explore: bool = False, episode_id: Hashable = None) -> Any:
        """Chooses an action, on the env's own scale.

        Args:
            observation: As the env would pass it to ``get_action``. With many agents it is a dict
                by agent, and so is the result.
            explore: Draw the action as in training, instead of taking the best.
            episode_id: Keeps apart the memories of a recurrent policy in several open episodes.

        Returns:
            A member of the action space.

        Raises:
            InvalidObservation: The observation does not fit the observation space.
            UnknownAgent: The policy has no such agent.
        """
        spaces = self._spaces
        if spaces.is_multi_agent and not isinstance(observation, Mapping):
            raise InvalidObservation("This policy has many agents. Pass a dict by agent id.")
        given = observation if spaces.is_multi_agent else {ONLY_AGENT: observation}
        requests = [self._request(builtin_id(agent), each) for agent, each in given.items()]
        with self._acting:
            self._policy.explore = explore
            try:
                outputs = self._player.act(episode_id, requests) if requests else []
            except ValidationError as problem:
                raise InvalidObservation(f"The policy cannot act: {problem}.") from None
        pairs = zip(requests, outputs, strict=True)
        actions = {each.agent: each.layouts.action.value(own.actions) for each, own in pairs}
        return actions if spaces.is_multi_agent else actions[ONLY_AGENT]

    def reset(self, episode_id: Hashable = None) -> None:
        """Clears a recurrent policy's memory of an episode. Call it when the episode ends."""
        with self._acting:
            self._player.end(episode_id)

    def export(self, file: str | os.PathLike[str], *, agent: str | int | None = None) -> None:
        """Writes one ONNX file, after checking that it gives the checkpoint's actions.

        Args:
            file: It is replaced only if the check passes.
            agent: Write only this agent's policy, as that of an env with one agent.

        Raises:
            CannotExport: The policy has a part, such as a connector of yours, that cannot be
                written.
            ConfigurationError: The policy was not loaded from a run or a checkpoint.
        """
        export_policy(self._source, Path(file), agent)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def _external_env_policy(self, spaces: Spaces | None) -> LoadedPolicy:
        """Returns a copy, so that whoever plays it disturbs neither the memory nor the draws."""
        return copy.copy(self._policy)

    def _request(self, agent: Any, observation: Value) -> Observations:
        known = self._spaces.layouts
        if (layouts := known.get(self._spaces.key(agent))) is None:
            raise UnknownAgent(f"There is no agent {brief(agent)}. The agents are {list(known)}.")
        try:
            row = self._validators[layouts].check(observation, [])
        except ValidationError as problem:
            raise InvalidObservation(f"act: {problem}.") from None
        return Observations((), layouts, row, agent)
