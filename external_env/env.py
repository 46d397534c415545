"""The calls that an outside system makes."""

import numbers
import os
import threading
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn, SupportsFloat, TypeVar, cast

from gymnasium import Space

from external_env.core.broker import Broker
from external_env.core.desk import Desk
from external_env.core.episodes import Episodes
from external_env.core.runner import Runner
from external_env.core.spaces import Spaces
from external_env.core.tap import tapped, watcher_of_new_envs
from external_env.errors import ConfigurationError, ExternalEnvWarning

_Id = TypeVar("_Id", bound=Hashable)

_CLOSE_PATIENCE_S = 5.0


class ExternalEnv:
    """An environment that runs its own loop and calls the trainer, instead of being stepped.

    Subclass it and write the loop in ``run()``, or leave ``run()`` alone and call from elsewhere.
    Every method may be called from any thread. Arguments are copied on receipt. A bad call raises
    an ``InvalidCall`` (a ``ValueError``) and changes nothing; after ``close()``, calls raise
    ``EnvClosed``.

    Args:
        action_space: Discrete, Box, MultiDiscrete, MultiBinary, or a Dict or Tuple of them.
        observation_space: Likewise.
        max_concurrent: How many episodes may be open at once; ``None`` for any number.
        strict: Refuse a value outside its space's bounds, instead of keeping it with a warning.
        action_timeout_s: How long ``get_action`` waits before it raises ``ActionTimeout``.
        episode_timeout_s: How long an episode may go without a call before it is truncated.
        record_to: A folder that gets every step, as Parquet.
        record_every_s: How often steps are written, and so the most that a crash loses.
        reward_window: How many of each episode's last steps are held back from the learner, so
            that ``log_returns(..., step=n)`` can still reach them.
        max_policy_lag: Above 0, the env is served while the learner trains too, until so many
            batches are waiting for it. The data then depends on timing.
        max_backlog: How many calls may be queued for the trainer before ``log_action`` and
            ``end_episode`` wait for it.
    """

    # Private attributes are name-mangled, so that a subclass is free to use any name.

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
        self.__broker = Broker(
            Episodes(
                max_concurrent, _seconds("episode_timeout_s", episode_timeout_s), reward_window
            ),
            max_backlog=max_backlog,
            max_policy_lag=max_policy_lag,
            action_timeout_s=_seconds("action_timeout_s", action_timeout_s),
        )
        self.__desk = Desk(self.__broker, self._declare_spaces(), strict=strict)
        if record_to is not None:
            record(self, record_to, record_every_s)
        self.__watcher = watcher_of_new_envs.get()

    def run(self) -> None:
        """Override this with your loop. It gets its own thread when a runner first samples.

        If it raises, ``sample()`` raises ``ServingFailed`` from that error. If it returns,
        ``sample()`` hands over what is left and then raises ``ServingFinished``.
        """

    @tapped
    def start_episode(
        self, episode_id: Hashable | None = None, training_enabled: bool = True
    ) -> Any:
        """Opens an episode and returns its id: the one given, or a new unique string.

        With ``training_enabled=False`` the episode is served and reported, but not trained on.
        """
        return self.__desk.start_episode(episode_id, training_enabled)

    @tapped
    def get_action(self, episode_id: Hashable, observation: Any) -> Any:
        """Returns the policy's action, which you then execute.

        Blocks until a runner is sampling. After ``ActionTimeout`` or ``PolicyFailed`` the episode
        is as it was before the call.
        """
        return self.__desk.get_action(episode_id, observation)

    @tapped
    def get_actions(self, observations: Mapping[_Id, Any]) -> dict[_Id, Any]:
        """``get_action`` for several episodes, by id, in one forward pass. All succeed or none."""
        return self.__desk.get_actions(observations)

    @tapped
    def log_action(
        self,
        episode_id: Hashable,
        observation: Any,
        action: Any,
        *,
        action_logp: float | None = None,
    ) -> None:
        """Records an action that you chose yourself. Blocks only while the backlog is full.

        ``action_logp`` is the log of the probability, or density, with which you chose it.
        """
        self.__desk.log_action(episode_id, observation, action, action_logp)

    @tapped
    def log_returns(
        self,
        episode_id: Hashable,
        reward: SupportsFloat,
        info: Mapping[Any, Any] | None = None,
        *,
        step: int | None = None,
    ) -> None:
        """Adds a reward to the latest action, and merges ``info`` into its step. Never blocks.

        With ``step=n`` both go to the episode's n-th action instead, counted from 0. That raises
        ``StepGone`` if the step has left the ``reward_window``.
        """
        self.__desk.log_returns(episode_id, reward, info, step)

    @tapped
    def end_episode(
        self, episode_id: Hashable, observation: Any, *, truncated: bool = False
    ) -> None:
        """Ends the episode with its last observation. Blocks only while the backlog is full.

        Pass ``truncated=True`` if it was cut off, by a time limit say, and could have gone on:
        the learner then bootstraps from this observation.
        """
        self.__desk.end_episode(episode_id, observation, truncated)

    @tapped
    def close(self) -> None:
        """Wakes every waiting call with ``EnvClosed``, and waits a moment for ``run()`` to end.

        Open episodes end as truncated. Safe to call twice. An override must call this too.
        """
        if not self.__broker.close(_CLOSE_PATIENCE_S):
            warnings.warn(
                f"{type(self).__name__}.run() is still going {_CLOSE_PATIENCE_S:g} s after "
                "close(). Let EnvClosed propagate out of it, or override close() to wake whatever "
                "it is waiting for.",
                ExternalEnvWarning,
                stacklevel=3,
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be pickled or copied. Build it inside the env "
            "creator: register_env(name, lambda ctx: MyEnv(...))."
        )

    def _meet_runner(self, runner: Runner) -> None:
        """Called when a runner has built this env, long before it samples."""

    def _patience_s(self) -> float | None:
        """How long a remote runner may keep the trainer waiting for this env's steps."""
        return None

    def _attach_sampler(self) -> Broker:
        """For the one runner that samples this env: starts ``run()``, if it is overridden."""
        has_loop = getattr(self.run, "__func__", None) is not ExternalEnv.run
        self.__broker.attach(self.run if has_loop else None, type(self).__name__)
        return self.__broker

    def _close_for_runner(self) -> None:
        """A subclass written for RLlib's class may have a ``close()`` that skips ours."""
        try:
            self.close()
        finally:
            if not self.__broker.is_closed:
                ExternalEnv.close(self)

    def _release_sampler(self) -> bool:
        """Stops serving without a subclass's help. Returns whether ``run()`` has ended."""
        return self.__broker.close(patience_s=0)

    def _is_initialised(self) -> bool:
        return "_ExternalEnv__broker" in vars(self)

    def _declare_spaces(self) -> Spaces:
        return Spaces.single(self.action_space, self.observation_space)


def desk_of(env: ExternalEnv) -> Desk:
    """For the rest of the package."""
    desk: Desk = vars(env)["_ExternalEnv__desk"]
    return desk


def record(env: ExternalEnv, folder: str | os.PathLike[str], every_s: float = 10.0) -> None:
    from external_env._recording.writer import Recorder  # Only now, since it brings pyarrow.

    interval_s = _seconds("record_every_s", every_s) or threading.TIMEOUT_MAX
    broker_of(env).witness = Recorder(folder, desk_of(env).spaces, interval_s)


def has_many_agents(env: object) -> bool:
    is_ready = isinstance(env, ExternalEnv) and env._is_initialised()
    return is_ready and desk_of(cast(ExternalEnv, env)).spaces.is_multi_agent


def broker_of(env: ExternalEnv) -> Broker:
    broker: Broker = vars(env)["_ExternalEnv__broker"]
    return broker


def _require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ConfigurationError(f"{name} is {value!r}. Pass a whole number, {least} or more.")


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigurationError(f"{name} is {value!r}. Pass seconds above 0, or None.")
    return float(value) if float(value) < threading.TIMEOUT_MAX else None
