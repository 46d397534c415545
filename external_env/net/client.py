"""The calls of ``ExternalEnv``, made on a ``PolicyServer``."""

import functools
import ssl
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from external_env._core import space_format
from external_env._core.calls import CallValidator, validator_for
from external_env._core.hooks import hook_of_new_envs, with_hook
from external_env.errors import ConfigurationError
from external_env.net._client.local import LocalBackend
from external_env.net._client.pool import ConnectionPool
from external_env.net._client.remote import RemoteBackend

# With many agents, an env's calls have other names for these arguments. A client takes both.
_NAMES_FOR_MANY_AGENTS = {
    "observation_dict": "observation",
    "action_dict": "action",
    "reward_dict": "reward",
    "info_dict": "info",
}

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _takes_either_name(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(client: "PolicyClient", /, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & _NAMES_FOR_MANY_AGENTS if kwargs else ():
            if _NAMES_FOR_MANY_AGENTS[name] not in kwargs:
                kwargs[_NAMES_FOR_MANY_AGENTS[name]] = kwargs.pop(name)
        return method(client, *args, **kwargs)

    return cast(_Method, call)


class _ClientState:
    """All that a client holds. It learns the spaces from the server, and so connects for them."""

    def __init__(
        self, pool: ConnectionPool, local_options: tuple[float | None, int | None] | None
    ) -> None:
        self.pool, self._local_options = pool, local_options
        self._hook = hook_of_new_envs.get()
        self.backend: RemoteBackend | None = None
        self._calls: CallValidator | None = None
        self._lock = threading.Lock()

    @property
    def calls(self) -> CallValidator:
        return self._calls or self._connect()

    def _connect(self) -> CallValidator:
        welcome = self.pool.welcome()
        spaces = space_format.from_json(welcome.spaces)
        with self._lock:
            if self._calls is None:
                if self._local_options is None:
                    self.backend = RemoteBackend(self.pool, spaces, welcome)
                else:
                    self.backend = LocalBackend(self.pool, spaces, welcome, *self._local_options)
                calls = validator_for(
                    self.backend, spaces, strict=welcome.strict, largest=welcome.limits.magnitude
                )
                self._calls = with_hook(calls, self._hook)
            return self._calls


class PolicyClient:
    """Has the calls of ``ExternalEnv``, with dicts by agent if the server has many agents.

    Any thread may use it. It connects with its first call, and again whenever the connection is
    lost; every call counts once. ``close()`` it, or use it in a ``with`` block.

    Args:
        address: Such as ``"http://127.0.0.1:9900"``. With several runners, the first one's.
        inference_mode: ``"remote"`` asks the server for each action. ``"local"`` runs a copy of the
            policy here.
        update_interval: With local inference, the most seconds between two fetches of the weights.
            They are also fetched as soon as the server is seen to be ``max_policy_lag`` ahead.
        token: The server's.
        tls: For an ``https`` address whose certificate the system does not trust.
        retry_timeout_s: How long the server may be away before ``ServerUnreachable`` is raised.
        seed: For the exploration of local inference.
    """

    def __init__(
        self,
        address: str,
        inference_mode: str = "remote",
        update_interval: float | None = 10.0,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        retry_timeout_s: float = 60.0,
        seed: int | None = None,
    ) -> None:
        if inference_mode not in ("remote", "local"):
            raise ConfigurationError(
                f"inference_mode is {inference_mode!r}. Choose 'remote' or 'local'."
            )
        self._external_env = _ClientState(
            ConnectionPool(address, token, tls, retry_timeout_s),
            (update_interval, seed) if inference_mode == "local" else None,
        )

    @property
    def action_space(self) -> Any:
        """The server's. Reading it connects."""
        return self._external_env.calls.spaces.as_declared()[0]

    @property
    def observation_space(self) -> Any:
        return self._external_env.calls.spaces.as_declared()[1]

    def start_episode(
        self, episode_id: Hashable | None = None, training_enabled: bool = True
    ) -> Any:
        """Ids are this client's own: another may use the same."""
        return self._external_env.calls.start_episode(episode_id, training_enabled)

    @_takes_either_name
    def get_action(self, episode_id: Hashable, observation: Any) -> Any:
        """Like every call, raises ``EpisodeEnded`` if the server has restarted since the start."""
        return self._external_env.calls.get_action(episode_id, observation)

    def get_actions(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        return self._external_env.calls.get_actions(observations)

    @_takes_either_name
    def log_action(
        self, episode_id: Hashable, observation: Any, action: Any, *, action_logp: Any = None
    ) -> None:
        self._external_env.calls.log_action(episode_id, observation, action, action_logp)

    @_takes_either_name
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
        """Checked at once, and sent with the episode's next call. ``info`` must be plain data."""
        self._external_env.calls.log_returns(
            episode_id, reward, info, step, multiagent_done_dict, truncated_dict
        )

    @_takes_either_name
    def end_episode(
        self, episode_id: Hashable, observation: Any, *, truncated: bool = False
    ) -> None:
        """When it returns, the server has the whole episode."""
        self._external_env.calls.end_episode(episode_id, observation, truncated)

    def update_policy_weights(self) -> None:
        """Fetches the weights now. With remote inference there is nothing to do."""
        state = self._external_env
        if state.calls and isinstance(state.backend, LocalBackend):
            state.backend.update_policy()

    def close(self) -> None:
        """Ends the open episodes as truncated, and wakes waiting calls with ``EnvClosed``."""
        state = self._external_env
        if state.backend is not None:
            state.backend.close()
        state.pool.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
