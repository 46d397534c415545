"""An ``ExternalEnv`` whose calls come over the network."""

import ipaddress
import ssl
from collections.abc import Iterable
from typing import Any, Literal, cast

from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import ExternalEnv, declare_spaces, state_of
from external_env.errors import ConfigurationError
from external_env.net._wire import protocol as wire
from external_env.net.server._endpoint import Endpoint
from external_env.net.server._handler import RequestHandler
from external_env.net.server._handshake import Handshake


class PolicyServer(ExternalEnv):
    """An env whose calls come from clients over the network. Train on it like any other env.

    It listens once a runner that will sample it is built, or once ``address`` is read.

    Args:
        action_space: A space, or for many agents a dict with each one's.
        observation_space: The same for the observations.
        host: The address to listen on. Any address but loopback needs a ``token``.
        port: 0 picks a free one. Several runners take this one and those after it.
        token: A secret that every client must send.
        agents: Names many agents that share the spaces.
        tls: A server context with its certificate loaded. Any host but loopback needs one, unless
            ``False`` says that a proxy or the network protects the token.
        client_timeout_s: A client with no connection and no request for this long has vanished,
            and its episodes end as truncated.
        limits: Changes to the fields of ``Limits``, by name.
        **options: Those of ``ExternalEnv``, with other defaults: ``strict=True``,
            ``max_policy_lag=1``, ``max_backlog=1000`` and ``max_concurrent=10_000``.

    Raises:
        ConfigurationError: A space or an option cannot work.

    Example:
        >>> register_env("plant", lambda context: PolicyServer(actions, observations, port=9900))
        >>> algo = recipe("ppo").environment("plant").build_algo()
    """

    def __init__(
        self,
        action_space: Any,
        observation_space: Any,
        *,
        host: str = "127.0.0.1",
        port: int = 9900,
        token: str | None = None,
        agents: Iterable[str | int] | None = None,
        tls: ssl.SSLContext | Literal[False] | None = None,
        client_timeout_s: float = 60.0,
        limits: dict[str, float] | None = None,
        **options: Any,
    ) -> None:
        _refuse_mistakes(host, port, token, tls, client_timeout_s)
        is_many = agents is not None or any(
            isinstance(s, dict) for s in (action_space, observation_space)
        )
        spaces = (
            Spaces.multi(action_space, observation_space, agents)
            if is_many
            else Spaces.single(action_space, observation_space)
        )
        defaults = {
            "strict": True,
            "max_policy_lag": 1,
            "max_backlog": 1000,
            "max_concurrent": 10_000,
        }
        options = defaults | options
        declare_spaces(self, spaces)
        super().__init__(action_space, observation_space, **options)
        state = state_of(self)
        state.collector.slows_callers = False
        state.collector.recording.is_optional = True
        strict, own_limits = bool(options["strict"]), _limits(limits or {})
        welcome = wire.Welcome(
            wire.VERSION,
            json_format.to_json(spaces),
            strict,
            state.collector.episodes.reward_window,
            state.max_policy_lag,
            own_limits,
            features=wire.FEATURES,
        )
        state.server = self._make_endpoint(
            welcome, token, host, port, tls or None, client_timeout_s
        )

    def _make_endpoint(self, welcome: wire.Welcome, token: str | None, *place: Any) -> Endpoint:
        handler = RequestHandler(state_of(self).collector, welcome.limits, strict=welcome.strict)
        return Endpoint(Handshake(handler, welcome, token), *place)

    @property
    def port(self) -> int:
        """The one that it listens on."""
        return _endpoint(self).listen()

    @property
    def address(self) -> str:
        """What to give a ``PolicyClient``."""
        return _endpoint(self).address()

    def close(self) -> None:
        """Gives waiting clients their error, and frees the port."""
        try:
            super().close()
        finally:
            _endpoint(self).close()


def _endpoint(server: PolicyServer) -> Endpoint:
    return cast(Endpoint, state_of(server).server)


def _refuse_mistakes(
    host: str, port: int, token: str | None, tls: object, client_timeout_s: float
) -> None:
    if not (isinstance(port, int) and 0 <= port < 2**16):
        raise ConfigurationError(f"port is {port!r}. Pass a number from 0 to 65535.")
    if token is not None and not (isinstance(token, str) and token):
        raise ConfigurationError("The token is empty, or no string. Pass a long secret, or None.")
    if not client_timeout_s > 0:
        raise ConfigurationError(f"client_timeout_s is {client_timeout_s!r}. Pass seconds above 0.")
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if token is None and not is_loopback:
        raise ConfigurationError(
            f"host={host!r} can be reached from other machines, so the server needs a token."
        )
    if tls is None and not is_loopback:
        raise ConfigurationError(
            f"On host={host!r} the token would be sent unencrypted. Give the server a certificate "
            "(--tls-cert, or tls=), or pass --no-tls (tls=False) if a proxy or the network "
            "protects it."
        )


def _limits(changes: dict[str, Any]) -> wire.Limits:
    known = vars(wire.Limits())
    for name, value in changes.items():
        if name not in known or not (isinstance(value, int | float) and 0 < value < 1e38):
            raise ConfigurationError(
                f"limits has {name}={value!r}. Pass numbers above 0, for any of {list(known)}."
            )
    return wire.Limits(**{name: type(known[name])(value) for name, value in changes.items()})
