"""The calls of ``ExternalEnv``, made on a ``PolicyServer``."""

import ssl
import threading
from collections.abc import Hashable, Mapping
from typing import Any

from external_env.core import space_format
from external_env.core.desk import Desk
from external_env.core.tap import tapped, watcher_of_new_envs
from external_env.errors import ConfigurationError
from external_env.net import local
from external_env.net.connection import Link
from external_env.net.local_policy import require_onnxruntime
from external_env.net.mirror import Mirror


class PolicyClient:
    """Has the calls of ``ExternalEnv``, with dicts by agent if the server has many agents.

    Any thread may use it. It connects with its first call, and again whenever the connection is
    lost; every call counts once. ``close()`` it, or use it in a ``with`` block.

    Args:
        address: Such as ``"http://127.0.0.1:9900"``. With several runners, the first one's.
        inference_mode: ``"remote"`` asks the server for each action. ``"local"`` runs a copy of the
            policy here, with ONNX Runtime.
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
        if inference_mode == "local":
            require_onnxruntime()
        self._link = Link(address, token, tls, retry_timeout_s)
        self._local_options = (update_interval, seed) if inference_mode == "local" else None
        self._mirror: Mirror | None = None
        self._own_desk: Desk | None = None
        self._lock = threading.Lock()
        self._ExternalEnv__watcher = watcher_of_new_envs.get()

    @property
    def action_space(self) -> Any:
        """The server's. Reading it connects."""
        return self._desk().spaces.as_declared()[0]

    @property
    def observation_space(self) -> Any:
        return self._desk().spaces.as_declared()[1]

    @tapped
    def start_episode(
        self, episode_id: Hashable | None = None, training_enabled: bool = True
    ) -> Any:
        """Ids are this client's own: another may use the same."""
        return self._desk().start_episode(episode_id, training_enabled)

    @tapped
    def get_action(self, episode_id: Hashable, observation: Any) -> Any:
        """Like every call, raises ``EpisodeEnded`` if the server has restarted since the start."""
        return self._desk().get_action(episode_id, observation)

    @tapped
    def get_actions(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        return self._desk().get_actions(observations)

    @tapped
    def log_action(
        self, episode_id: Hashable, observation: Any, action: Any, *, action_logp: Any = None
    ) -> None:
        self._desk().log_action(episode_id, observation, action, action_logp)

    @tapped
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
        self._desk().log_returns(
            episode_id, reward, info, step, multiagent_done_dict, truncated_dict
        )

    @tapped
    def end_episode(
        self, episode_id: Hashable, observation: Any, *, truncated: bool = False
    ) -> None:
        """When it returns, the server has the whole episode."""
        self._desk().end_episode(episode_id, observation, truncated)

    def update_policy_weights(self) -> None:
        """Fetches the weights now. With remote inference there is nothing to do."""
        self._desk()
        if isinstance(self._mirror, local.LocalMirror):
            self._mirror.update_policy()

    def close(self) -> None:
        """Ends the open episodes as truncated, and wakes waiting calls with ``EnvClosed``."""
        if self._mirror is not None:
            self._mirror.close()
        self._link.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _desk(self) -> Desk:
        if self._own_desk is None:
            welcome = self._link.welcome()
            spaces = space_format.from_json(welcome.spaces)
            with self._lock:
                if self._mirror is None:
                    if self._local_options is None:
                        self._mirror = Mirror(self._link, spaces, welcome)
                    else:
                        self._mirror = local.LocalMirror(
                            self._link, spaces, welcome, *self._local_options
                        )
                    largest = welcome.limits.magnitude
                    self._own_desk = Desk(
                        self._mirror, spaces, strict=welcome.strict, largest=largest
                    )
        assert self._own_desk is not None
        return self._own_desk
