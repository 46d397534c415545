"""The calls that an outside system makes."""

import logging
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, SupportsFloat, TypeVar

from gymnasium import Space

from external_env._core.agents import table_for
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.calls import callers_stack_level, validator_for
from external_env._core.collector import Collector
from external_env._core.policy import BasePolicy
from external_env._core.records import EpisodePart
from external_env._core.sampler import Sampler
from external_env._core.state import EnvState
from external_env._messages import brief
from external_env._spaces.spaces import Spaces
from external_env.errors import (
    ConfigurationError,
    ExternalEnvWarning,
    PolicyFailed,
    ServingFinished,
)

_Id = TypeVar("_Id", bound=Hashable)

_CLOSE_TIMEOUT_S = 5.0

_log = logging.getLogger(__name__)


class ExternalEnv:
    """An environment that runs its own loop and calls the trainer, instead of being stepped.

    Subclass it and write the loop in ``run()``, or leave ``run()`` alone and call from elsewhere.
    Every method may be called from any thread. Arguments are copied on receipt. A bad call raises
    an ``InvalidCall`` (a ``ValueError``) and changes nothing; after ``close()``, calls raise
    ``EnvClosed``.

    Args:
        action_space: Discrete, Box, MultiDiscrete, MultiBinary, or a Dict or Tuple of them.
        observation_space: The same kinds of space.
        max_concurrent: How many episodes may be open at once; ``None`` for any number.
        strict: Refuse a value outside its space's bounds, instead of keeping it with a warning.
        action_timeout_s: How long ``get_action`` waits before it raises ``ActionTimeout``.
        episode_timeout_s: How long an episode may go without a call before it is truncated.
        record_to: A folder that gets every step, as Parquet.
        record_every_s: How often steps are written, and so the most that a crash loses.
        reward_window: How many of each episode's last steps are held back from the learner, so
            that ``log_returns(..., step=n)`` can still reach them.
        max_policy_lag: With N > 0, ``get_action`` keeps answering during training until N batches
            are queued. The data then depends on timing.
        max_backlog: How many calls may be queued for the trainer before ``log_action`` and
            ``end_episode`` wait for it.

    Raises:
        ConfigurationError: A space or an option cannot work.

    Example:
        >>> class Plant(ExternalEnv):
        ...     def run(self):
        ...         episode = self.start_episode()
        ...         action = self.get_action(episode, read_sensors())
        ...         self.log_returns(episode, apply(action))
        ...         self.end_episode(episode, read_sensors(), truncated=True)
    """

    # Our only attribute besides the spaces, so that a subclass is free to use any other name.
    _external_env: EnvState

    def __init__(
        self,
        action_space: Space[Any],
        observation_space: Space[Any],
        max_concurrent: int | None = None,
        *,
        strict: bool = False,
        action_timeout_s: float | None = None,
        episode_timeout_s: float | None = None,
        record_to: str | os.PathLike[str] | None = None,
        record_every_s: float = 10.0,
        reward_window: int = 0,
        max_policy_lag: int = 0,
        max_backlog: int = 10_000,
    ) -> None:
        if max_concurrent is not None:
            _require_count("max_concurrent", max_concurrent)
        _require_count("max_backlog", max_backlog)
        _require_count("reward_window", reward_window, least=0)
        _require_count("max_policy_lag", max_policy_lag, least=0)
        self.action_space = action_space
        self.observation_space = observation_space
        spaces = vars(self).get("_external_env")
        if not isinstance(spaces, Spaces):
            spaces = Spaces.single(action_space, observation_space)
        episodes = table_for(
            spaces,
            max_concurrent=max_concurrent,
            timeout_s=_seconds("episode_timeout_s", episode_timeout_s),
            reward_window=int(reward_window),
        )
        collector = Collector(
            episodes,
            max_backlog=max_backlog,
            action_timeout_s=_seconds("action_timeout_s", action_timeout_s),
        )
        calls = validator_for(collector, spaces, strict=strict)
        self._external_env = EnvState(calls, collector, int(max_policy_lag))
        if record_to is not None:
            record(self, record_to, record_every_s)

    def run(self) -> None:
        """Override this with your loop. It gets its own thread when a runner first samples.

        If it raises, ``sample()`` raises ``ServingFailed`` from that error. If it returns,
        ``sample()`` hands over what is left and then raises ``ServingFinished``.
        """

    def start_episode(
        self, episode_id: Hashable | None = None, training_enabled: bool = True
    ) -> Any:
        """Opens an episode. It never blocks.

        Args:
            episode_id: Any hashable value that is not the id of an open episode.
            training_enabled: With False, the episode is served and reported, but not trained on.

        Returns:
            The id that was given, or else a new unique string.

        Raises:
            DuplicateEpisode: An open episode has this id.
            TooManyEpisodes: ``max_concurrent`` episodes are open.
        """
        return self._external_env.calls.start_episode(episode_id, training_enabled)

    def get_action(self, episode_id: Hashable, observation: Any) -> Any:
        """Asks the policy for an action, and blocks until a runner is sampling.

        If it raises, the episode is as it was before the call.

        Args:
            episode_id: An open episode.
            observation: What the system observes now.

        Returns:
            A member of the action space, which you must then execute.

        Raises:
            InvalidObservation: The observation does not fit its space.
            ActionTimeout: No action came within ``action_timeout_s``.
            PolicyFailed: The policy raised, or its output was not a number.
        """
        return self._external_env.calls.get_action(episode_id, observation)

    def get_actions(self, observations: Mapping[_Id, Any]) -> dict[_Id, Any]:
        """Does what ``get_action`` does for several episodes, in one forward pass.

        Args:
            observations: Each episode's observation, by its id.

        Returns:
            Each episode's action, by its id. If the call raises, no episode has changed.

        Example:
            >>> actions = self.get_actions({"kitchen": [19.5], "hall": [21.0]})
        """
        return self._external_env.calls.get_actions(observations)

    def log_action(
        self,
        episode_id: Hashable,
        observation: Any,
        action: Any,
        *,
        action_logp: float | None = None,
    ) -> None:
        """Reports an action that you chose yourself. It blocks only while the backlog is full.

        Args:
            episode_id: An open episode.
            observation: What the system observed before the action.
            action: The action that is executed.
            action_logp: The logarithm of the probability, or density, with which you chose it.

        Raises:
            InvalidObservation: The observation does not fit its space.
            InvalidAction: The action does not fit its space.

        Example:
            >>> self.log_action(episode, observation, 0, action_logp=math.log(0.9))
        """
        self._external_env.calls.log_action(episode_id, observation, action, action_logp)

    def log_returns(
        self,
        episode_id: Hashable,
        reward: SupportsFloat,
        info: Mapping[Any, Any] | None = None,
        *,
        step: int | None = None,
    ) -> None:
        """Adds a reward to the episode's latest action. It never blocks.

        Args:
            episode_id: An open episode.
            reward: A finite number. Several rewards for one action add up.
            info: It is merged into that step's info.
            step: Credit this action of the episode instead, counted from 0.

        Raises:
            InvalidReward: The reward is not a finite number.
            StepGone: That step has left the ``reward_window``.
        """
        self._external_env.calls.log_returns(episode_id, reward, info, step)

    def end_episode(
        self, episode_id: Hashable, observation: Any, *, truncated: bool = False
    ) -> None:
        """Ends the episode. It blocks only while the backlog is full.

        Args:
            episode_id: An open episode.
            observation: What the system observes after the last action.
            truncated: Pass True if the episode was cut off, as by a time limit, and could have gone
                on. The learner then bootstraps from this observation.

        Raises:
            InvalidObservation: The observation does not fit its space.
        """
        self._external_env.calls.end_episode(episode_id, observation, truncated)

    def close(self) -> None:
        """Wakes every waiting call with ``EnvClosed``, and waits a moment for ``run()`` to end.

        Open episodes end as truncated. You may call it twice, and an override must call it.
        """
        if (hook := self._external_env.hook) is not None:
            hook.on_close()
        if not self._external_env.close(_CLOSE_TIMEOUT_S):
            warnings.warn(
                f"{type(self).__name__}.run() is still going {_CLOSE_TIMEOUT_S:g} s after "
                "close(). Let EnvClosed propagate out of it, or override close() to wake whatever "
                "it is waiting for.",
                ExternalEnvWarning,
                stacklevel=callers_stack_level(),
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be pickled or copied. Build it inside the env "
            "creator: register_env(name, lambda ctx: MyEnv(...))."
        )


def declare_spaces(env: ExternalEnv, spaces: Spaces) -> None:
    """Gives an env its agents. A subclass of ours calls this before ``ExternalEnv.__init__``."""
    vars(env)["_external_env"] = spaces


def is_initialised(env: object) -> bool:
    """Whether it is an ``ExternalEnv`` whose constructor has called ours."""
    return isinstance(env, ExternalEnv) and isinstance(vars(env).get("_external_env"), EnvState)


def require_external_env(env: Any) -> ExternalEnv:
    if isinstance(env, ExternalEnv):
        if not is_initialised(env):
            raise ConfigurationError(
                f"{type(env).__name__}.__init__ must call "
                "super().__init__(action_space, observation_space)."
            )
        return env
    remedy = (
        "It is built on RLlib's class: change the import to `from external_env import ...`."
        if "ExternalEnv" in [cls.__name__ for cls in type(env).__mro__]
        else "Wrap a gymnasium env in serving_adapters.SimpleServing, or use RLlib's own runner."
    )
    raise ConfigurationError(f"The env is {brief(env)}, not an external_env.ExternalEnv. {remedy}")


def state_of(env: ExternalEnv) -> EnvState:
    return env._external_env


def has_many_agents(env: Any) -> bool:
    return is_initialised(env) and state_of(env).spaces.is_multi_agent


def record(env: ExternalEnv, folder: str | os.PathLike[str], every_s: float = 10.0) -> None:
    from external_env._recording.writer import ParquetRecorder  # Only now: it brings pyarrow.

    interval_s = _seconds("record_every_s", every_s) or threading.TIMEOUT_MAX
    collector = state_of(env).collector
    collector.record_with(ParquetRecorder(folder, collector, interval_s))


def start_loop(env: ExternalEnv) -> None:
    """Starts ``run()`` if it is overridden. The one runner that samples the env calls this."""
    has_loop = getattr(env.run, "__func__", None) is not ExternalEnv.run
    state_of(env).start(env.run if has_loop else None, type(env).__name__)


def drive(
    env: ExternalEnv, policy: BasePolicy, until: Callable[[EpisodePart], bool] | None = None
) -> bool:
    """Starts the env's loop and answers its calls, without a trainer. It leaves the env open.

    Args:
        until: Gets the steps as they become final, and returns True to stop. Without it, no step
            is kept, and an error of the policy's goes only to the log and to the call that met it.

    Returns:
        True if ``until`` has stopped it, and False if the loop has ended or the env was closed.

    Raises:
        ServingFailed: ``run()`` raised.
        PolicyFailed: The policy raised.
    """
    rules = BatchRules(keeps=() if until is None else (True, False))
    sampler = Sampler(state_of(env).collector, policy, rules)
    start_loop(env)
    while True:
        try:
            parts = sampler.sample(BatchSize(1, Unit.STEPS))
        except ServingFinished:
            return False
        except PolicyFailed as error:
            if until is not None:
                raise
            _log.error("%s", error)
        else:
            if until is not None and any(map(until, parts)):
                return True


def close_for_runner(env: ExternalEnv) -> None:
    """Closes an env whose own ``close()`` may skip ours, if it was written for RLlib's class."""
    try:
        env.close()
    finally:
        if not state_of(env).collector.is_closed:
            ExternalEnv.close(env)


def _require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ConfigurationError(f"{name} is {value!r}. Pass a whole number, {least} or more.")


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigurationError(f"{name} is {value!r}. Pass seconds above 0, or None.")
    return float(value) if float(value) < threading.TIMEOUT_MAX else None
