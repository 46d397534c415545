"""The calls of ``ExternalEnv``, made on a ``PolicyServer``."""

import functools
import math
import numbers
import os
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from external_env._core.calls import CallValidator, validator_for
from external_env._core.hooks import hook_of_new_envs, with_hook
from external_env._spaces import json_format
from external_env.errors import ConfigurationError, ExternalEnvError, InvalidCall
from external_env.net._client.local import LocalBackend
from external_env.net._client.pool import ConnectionPool
from external_env.net._client.remote import RemoteBackend
from external_env.net._client.waiting import deadline

# With many agents, an env's calls have other names for these arguments. A client takes both.
_NAMES_FOR_MANY_AGENTS = {
    "observation_dict": "observation",
    "action_dict": "action",
    "reward_dict": "reward",
    "info_dict": "info",
}

# Closing takes a few round trips, so it is given this long even if the calls' timeout is shorter.
_LEAST_CLOSING_S = 1.0

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _client_call(method: _Method) -> _Method:
    """Starts a call's deadline, and lets it take either name for an argument."""

    @functools.wraps(method)
    def call(client: "PolicyClient", /, *args: Any, **kwargs: Any) -> Any:
        timeout_s = client._external_env.timeout_s
        if kwargs:
            for name in kwargs.keys() & _NAMES_FOR_MANY_AGENTS:
                if _NAMES_FOR_MANY_AGENTS[name] not in kwargs:
                    kwargs[_NAMES_FOR_MANY_AGENTS[name]] = kwargs.pop(name)
            timeout_s = _checked_timeout(kwargs.get("timeout_s"), InvalidCall) or timeout_s
        if timeout_s is None:
            return method(client, *args, **kwargs)
        token = deadline.set(time.monotonic() + timeout_s)
        try:
            return method(client, *args, **kwargs)
        finally:
            deadline.reset(token)

    return cast(_Method, call)


def _checked_timeout(value: Any, kind: type[ExternalEnvError]) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        raise kind(f"timeout_s is {value!r}. Pass seconds above 0, or None.")
    return None if value is None else float(value)


class _ClientState:
    """All that a client holds. It learns the spaces from the server, and so connects for them."""

    def __init__(
        self,
        make_pool: Callable[[], ConnectionPool],
        local_options: tuple[float | None, int | None] | None,
        timeout_s: float | None,
    ) -> None:
        self._make_pool, self._local_options, self.timeout_s = make_pool, local_options, timeout_s
        self._hook = hook_of_new_envs.get()
        self._begin()
        _clients.add(self)

    def _begin(self) -> None:
        self.pool = self._make_pool()
        self.backend: RemoteBackend | None = None
        self._calls: CallValidator | None = None
        self._lock = threading.Lock()
        self.num_forks, self.is_in_block = 0, False

    def begin_in_child(self) -> None:
        """Makes this copy a client of its own, with its own identity and its own exploration."""
        self.pool.forget_sockets()
        was_closed = self.pool.monitor.closed.is_set()
        if self._local_options is not None and (seed := self._local_options[1]) is not None:
            self._local_options = self._local_options[0], abs(hash((seed, self.num_forks)))
        self._begin()
        if was_closed:
            self.pool.close()

    @property
    def calls(self) -> CallValidator:
        return self._calls or self._connect()

    def _connect(self) -> CallValidator:
        welcome = self.pool.welcome()
        spaces = json_format.from_json(welcome.spaces)
        with self._lock:
            if self._calls is None:
                if self._local_options is None:
                    self.backend = RemoteBackend(self.pool, spaces, welcome)
                else:
                    self.backend = LocalBackend(
                        self.pool, spaces, welcome, *self._local_options, lambda: self.is_in_block
                    )
                calls = validator_for(
                    self.backend, spaces, strict=welcome.strict, largest=welcome.limits.magnitude
                )
                self._calls = with_hook(calls, self._hook)
            return self._calls


_clients: "weakref.WeakSet[_ClientState]" = weakref.WeakSet()


def _before_fork() -> None:
    for state in list(_clients):
        state.num_forks += 1


def _after_fork() -> None:
    for state in list(_clients):
        state.begin_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class PolicyClient:
    """Connects a simulator in any process to a ``PolicyServer``.

    It has the calls of ``ExternalEnv``, with dicts by agent if the server has many agents.

    Any thread may use it. It connects with its first call, and again whenever the connection is
    lost; every call counts once. ``close()`` it, or use it in a ``with`` block. After a
    ``fork()``, the child's copy is a new client that has no episodes.

    Args:
        address: Such as ``"http://127.0.0.1:9900"``. With several runners, the first one's. By
            default it is ``EXTERNAL_ENV_ADDRESS``, and the token is then ``EXTERNAL_ENV_TOKEN``.
        inference_mode: ``"remote"`` asks the server for each action. ``"local"`` runs a copy of the
            policy here.
        update_interval: With local inference, the most seconds between two fetches of the weights.
            They are also fetched as soon as the server is seen to be ``max_policy_lag`` ahead.
        session: RLlib's client took a ``requests.Session``. This one keeps its own connections
            open, and does not use it. Pass credentials as ``token`` and ``tls``.
        token: The token that the server was started with.
        tls: For an ``https`` address whose certificate the system does not trust.
        retry_timeout_s: How long the server may show no sign of life before a waiting call raises
            ``ServerUnreachable``. A server that is only busy is waited for.
        timeout_s: The longest that any call takes. ``get_action`` then raises ``ActionTimeout``
            and leaves the episode unchanged. A call that needs no answer returns, and is
            delivered in the background.
        seed: For the exploration of local inference.

    Raises:
        ConfigurationError: The address or an option cannot work.

    Example:
        >>> with PolicyClient("http://127.0.0.1:9900", timeout_s=0.5) as client:
        ...     episode = client.start_episode()
        ...     action = client.get_action(episode, observation)
    """

    _external_env: _ClientState

    def __init__(
        self,
        address: str | None = None,
        inference_mode: str = "remote",
        update_interval: float | None = 10.0,
        session: object = None,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        retry_timeout_s: float = 60.0,
        timeout_s: float | None = None,
        seed: int | None = None,
    ) -> None:
        if address is None:
            address = os.environ.get("EXTERNAL_ENV_ADDRESS")
            token = os.environ.get("EXTERNAL_ENV_TOKEN") if token is None else token
            if not address:
                raise ConfigurationError(
                    "There is no address. Pass one, set EXTERNAL_ENV_ADDRESS, or have "
                    "external-env start this program with --command."
                )
        if inference_mode not in ("remote", "local"):
            raise ConfigurationError(
                f"inference_mode is {inference_mode!r}. Choose 'remote' or 'local'."
            )
        if not (isinstance(retry_timeout_s, numbers.Real) and retry_timeout_s >= 0):
            raise ConfigurationError(f"retry_timeout_s is {retry_timeout_s!r}. Pass 0 or more.")
        self._external_env = _ClientState(
            functools.partial(ConnectionPool, address, token, tls, retry_timeout_s),
            (update_interval, seed) if inference_mode == "local" else None,
            _checked_timeout(timeout_s, ConfigurationError),
        )

    @property
    @_client_call
    def action_space(self) -> Any:
        """The server's action space. Reading it connects to the server."""
        return self._external_env.calls.spaces.as_declared()[0]

    @property
    @_client_call
    def observation_space(self) -> Any:
        """The server's observation space. Reading it connects to the server."""
        return self._external_env.calls.spaces.as_declared()[1]

    @property
    def lost_episodes(self) -> int:
        """How many episodes were cut short here, as by a restart, and may have lost steps."""
        backend = self._external_env.backend
        return 0 if backend is None else backend.sender.lost_episodes

    @_client_call
    def start_episode(
        self, episode_id: Hashable | None = None, training_enabled: bool = True
    ) -> Any:
        """Opens an episode and returns its id. Another client may use the same id."""
        return self._external_env.calls.start_episode(episode_id, training_enabled)

    @_client_call
    def get_action(
        self, episode_id: Hashable, observation: Any, *, timeout_s: float | None = None
    ) -> Any:
        """Returns the policy's action. ``timeout_s`` replaces the client's for this call.

        Raises:
            ActionTimeout: No action came in time. The episode is unchanged, so you can act
                yourself and call ``log_action``.
            EpisodeEnded: The server has restarted since the episode began. Any call may raise it.
        """
        return self._external_env.calls.get_action(episode_id, observation)

    @_client_call
    def get_actions(
        self, observations: Mapping[Any, Any], *, timeout_s: float | None = None
    ) -> dict[Any, Any]:
        """Returns an action for each episode, by its id. All get an action, or none does."""
        return self._external_env.calls.get_actions(observations)

    @_client_call
    def log_action(
        self, episode_id: Hashable, observation: Any, action: Any, *, action_logp: Any = None
    ) -> None:
        """Reports an action that you chose yourself, as ``ExternalEnv.log_action`` does."""
        self._external_env.calls.log_action(episode_id, observation, action, action_logp)

    @_client_call
    def log_returns(
        self,
        episode_id: Hashable,
        reward: Any,
        info: Any = None,
        multiagent_done_dict: Mapping[Any, bool] | None = None,
        *,
        truncated_dict: Mapping[Any, bool] | None = None,
        step: int | None = None,
    ) -> None:
        """Adds a reward to the latest action, as ``ExternalEnv.log_returns`` does.

        It is checked at once, and sent with the episode's next call. ``info`` may hold only
        numbers, text, arrays, lists and dicts.
        """
        self._external_env.calls.log_returns(
            episode_id, reward, info, step, multiagent_done_dict, truncated_dict
        )

    @_client_call
    def end_episode(
        self, episode_id: Hashable, observation: Any, *, truncated: bool = False
    ) -> None:
        """Waits until the server has the whole episode.

        It returns sooner at ``timeout_s``. With local inference it waits only if eight earlier
        episodes are still on their way, and the server is not away. What it has not waited for is
        delivered in the background. In a daemon process it waits unless it is in a ``with`` block.
        """
        self._external_env.calls.end_episode(episode_id, observation, truncated)

    @_client_call
    def update_policy_weights(self) -> None:
        """Fetches the weights now. With remote inference there is nothing to do."""
        state = self._external_env
        if state.calls and isinstance(state.backend, LocalBackend):
            state.backend.update_policy()

    def close(self) -> None:
        """Ends the open episodes as truncated, and wakes waiting calls with ``EnvClosed``.

        It first delivers what is left, until no episode has got through for ``timeout_s``, or
        without one for ``retry_timeout_s``. It allows at least a second.
        """
        state = self._external_env
        if state.backend is not None:
            timeout_s = min(state.timeout_s or math.inf, state.pool.monitor.retry_timeout_s)
            state.backend.close(max(timeout_s, _LEAST_CLOSING_S))
        state.pool.close()

    def __enter__(self) -> "PolicyClient":
        self._external_env.is_in_block = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
