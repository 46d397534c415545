"""The public class, and what the rest of the package does with it."""

import os
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from external_env import _loading
from external_env._core.records import PolicyOutput
from external_env._inference.distributions import NumpyNoise
from external_env._messages import brief, nearest
from external_env._spaces.layout import Batch, ValidationError, Value
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts, Spaces, builtin_id
from external_env._spaces.validation import Validator
from external_env.errors import ConfigurationError, InvalidObservation, UnknownAgent
from external_env.policy import _sources, onnx_file

if TYPE_CHECKING:
    from external_env.rllib.checkpoints.checkpoint import Checkpoint


class Policy:
    """A trained policy that acts in your own process. Get one from ``Policy.load``.

    Any thread may use it. An exported file needs neither Ray nor torch.

    Example:
        >>> policy = Policy.load("policy.onnx")
        >>> action = policy.act(observation)
    """

    def __init__(
        self, source: _sources.Source, path: Path | None = None, seed: int | None = None
    ) -> None:
        self._source, self._path, self._noise = source, path, NumpyNoise(seed)
        self._memories: dict[Hashable, dict[Agent, Any]] = {}
        self._validators: dict[Layouts, Validator] = {}
        self._acting = threading.RLock()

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
        path = Path(path)
        return cls(_read(path, None), path, seed)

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
        rows = {builtin_id(agent): self._checked(agent, each) for agent, each in given.items()}
        actions = {
            agent: layouts.action.value(
                step(self, episode_id, agent, layouts, row, explore).actions
            )
            for agent, (layouts, row) in rows.items()
        }
        return actions if spaces.is_multi_agent else actions[ONLY_AGENT]

    def reset(self, episode_id: Hashable = None) -> None:
        """Clears a recurrent policy's memory of an episode. Call it when the episode ends."""
        with self._acting:
            for memory in self._memories.pop(episode_id, {}).values():
                self._source.forget(memory)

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
        from external_env.rllib.checkpoints.export import export

        if self._path is None or self._path.is_file():
            raise ConfigurationError("Only the policy of a run or a checkpoint can be exported.")
        export(self._path, self._spaces, Path(file), agent)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._path)

    @property
    def _spaces(self) -> Spaces:
        assert self._source.spaces is not None
        return self._source.spaces

    def _checked(self, agent: Any, observation: Value) -> tuple[Layouts, Batch]:
        known = self._spaces.layouts
        if (layouts := known.get(self._spaces.key(agent))) is None:
            raise UnknownAgent(f"There is no agent {brief(agent)}. The agents are {list(known)}.")
        if layouts not in self._validators:
            self._validators[layouts] = Validator(layouts.observation)
        try:
            return layouts, self._validators[layouts].check(observation, [])
        except ValidationError as problem:
            raise InvalidObservation(f"act: {problem}.") from None


def step(
    policy: Policy,
    episode: Hashable,
    agent: Agent,
    layouts: Layouts,
    row: Batch,
    explore: bool = False,
) -> PolicyOutput:
    """Chooses for an observation that has been checked already."""
    with policy._acting:
        memory = policy._memories.get(episode, {}).get(agent)
        try:
            output, memory = policy._source.step(
                agent, layouts, row, memory, explore, policy._noise
            )
        except ValidationError as problem:
            raise InvalidObservation(f"The policy cannot act: {problem}.") from None
        if memory:
            policy._memories.setdefault(episode, {})[agent] = memory
        return output


def reward(policy: Policy, episode: Hashable, agent: Agent, amount: float) -> None:
    if memory := policy._memories.get(episode, {}).get(agent):
        policy._source.reward(memory, amount)


def reseed(policy: Policy, seed: int) -> None:
    policy._noise.reseed(seed)


def source_of(policy: Policy) -> _sources.Source:
    return policy._source


def portable(given: Any) -> Any:
    """Reads what ``as_policy`` takes into an object that a worker on another machine can use."""
    if isinstance(given, str | os.PathLike) and given != "random" and Path(given).is_dir():
        return _checkpoint(Path(given))
    return as_policy(given)


def as_policy(given: Any, spaces: Spaces | None = None) -> Policy:
    """Takes a ``Policy``, a path, ``"random"``, ``"module:function"`` or a function.

    With ``spaces``, the policy must fit them.
    """
    if isinstance(given, Policy):
        policy = given
    elif callable(given):
        policy = Policy(_sources.Rule(given))
    elif hasattr(given, "stored_spaces"):
        policy = Policy(_restore(given, spaces))
    elif not isinstance(given, str | os.PathLike):
        raise ConfigurationError(f"{brief(given)} is neither a policy, a path nor a function.")
    elif (text := os.fspath(given)) == "random":
        policy = Policy(_sources.Chance(), seed=0)
    elif ":" in text and not Path(text).exists() and not Path(text).drive:
        policy = Policy(_sources.Rule(_loading.load(text)))
    else:
        policy = Policy(_read(Path(text), spaces), Path(text))
    if spaces is not None and (own := source_of(policy).spaces) is not None:
        require_fit(own, spaces)
    return policy


def require_fit(own: Spaces, spaces: Spaces, *, is_exact: bool = False) -> None:
    """The bounds of an observation may differ, since a network takes any number.

    Unless ``is_exact`` is set, the env may also allow more actions than the policy knows.
    """

    def fits(trained: Layouts, layouts: Layouts) -> bool:
        forms = [
            [(f.path, f.shape, f.is_categorical and f.space) for f in each.observation.leaves]
            + [(f.path, f.shape, f.is_continuous) for f in each.action.leaves]
            for each in (trained, layouts)
        ]
        pairs = list(zip(trained.action.leaves, layouts.action.leaves, strict=False))
        at_most = np.equal if is_exact else np.less_equal
        return forms[0] == forms[1] and all(
            at_most(b.low, a.low).all() and at_most(a.high, b.high).all() for a, b in pairs
        )

    for agent, layouts in spaces.layouts.items():
        trained = own.layouts.get(own.key(agent))
        if own.is_multi_agent != spaces.is_multi_agent or not (trained and fits(trained, layouts)):
            given, stored = (
                "actions in {} and observations in {}".format(*each.as_declared())
                for each in (spaces, own)
            )
            raise ConfigurationError(
                f"The policy cannot be restored for the spaces here, which have {given}. It was "
                f"trained with {stored}. If it comes from a log, import that with --spaces."
            )


def _read(path: Path, spaces: Spaces | None) -> _sources.Source:
    if path.is_file():
        return onnx_file.read(path)
    if not path.is_dir():
        others = path.parent.glob("*") if path.parent.is_dir() else ()
        raise ConfigurationError(
            "There is no checkpoint, run or exported file at "
            f"{path}.{nearest(path, map(str, others))}"
        )
    return _restore(_checkpoint(path), spaces)


def _checkpoint(path: Path) -> "Checkpoint":
    try:
        from external_env.rllib.checkpoints.checkpoint import Checkpoint
    except ImportError as error:
        raise ConfigurationError(
            f"A checkpoint needs Ray and torch ({error}). Turn it into a file with `external-env "
            "export`, where they are installed."
        ) from error
    return Checkpoint.read(path)


def _restore(checkpoint: "Checkpoint", spaces: Spaces | None) -> _sources.Source:
    if spaces is None or (own := checkpoint.stored_spaces()) is None:
        return _sources.of_checkpoint(checkpoint, spaces or checkpoint.spaces())
    require_fit(own, spaces)
    return _sources.of_checkpoint(checkpoint, own)
