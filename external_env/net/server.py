"""An ``ExternalEnv`` whose calls come over the network."""

import errno
import ipaddress
import socket
import ssl
import threading
from collections.abc import Iterable
from typing import Any

from external_env.core import space_format
from external_env.core.broker import Broker
from external_env.core.runner import Runner
from external_env.core.spaces import Spaces
from external_env.env import ExternalEnv, broker_of
from external_env.errors import ConfigurationError, EnvClosed
from external_env.net import protocol as wire
from external_env.net.dispatcher import Dispatcher
from external_env.net.listener import Listener
from external_env.net.reception import Reception

# How long a remote runner keeps the trainer waiting, with clients and without.
_PATIENCE_S, _IDLE_PATIENCE_S = 1.0, 0.05


class PolicyServer(ExternalEnv):
    """Register it and train on it like any other env; ``PolicyClient``s feed it.

    It listens once a runner that will sample it is built, or once ``address`` is read.

    Args:
        action_space: A space, or for many agents a dict with each one's.
        observation_space: Likewise.
        host: Any but loopback needs a ``token``.
        port: 0 picks a free one. Several runners take this one and those after it.
        token: What clients must show.
        agents: Names many agents that share the spaces.
        tls: A server context with its certificate loaded.
        client_timeout_s: A client with no connection and no request for this long has vanished,
            and its episodes end as truncated.
        limits: Changes to the fields of ``Limits``, by name.
        options: Those of ``ExternalEnv``, with other defaults: ``strict=True``,
            ``max_policy_lag=1``, ``max_backlog=1000`` and ``max_concurrent=10_000``.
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
        tls: ssl.SSLContext | None = None,
        client_timeout_s: float = 60.0,
        limits: dict[str, float] | None = None,
        **options: Any,
    ) -> None:
        _refuse_mistakes(host, port, token, client_timeout_s)
        is_many = agents is not None or any(
            isinstance(s, dict) for s in (action_space, observation_space)
        )
        self.__spaces = spaces = (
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
        super().__init__(action_space, observation_space, **options)
        broker = broker_of(self)
        broker.slows_callers = False
        strict, own_limits = bool(options["strict"]), _limits(limits or {})
        welcome = wire.Welcome(
            wire.VERSION,
            space_format.to_json(spaces),
            strict,
            int(options.get("reward_window", 0)),
            int(broker.max_policy_lag),
            own_limits,
        )
        self.__dispatcher = Dispatcher(broker, spaces, own_limits, strict=strict)
        self.__reception = Reception(self.__dispatcher, welcome, token)
        self.__host, self.__port, self.__tls = host, port, tls
        self.__client_timeout_s = client_timeout_s
        self.__listener: Listener | None = None
        self.__lock = threading.Lock()

    @property
    def port(self) -> int:
        """The one that it listens on."""
        self.__listen()
        return self.__port

    @property
    def address(self) -> str:
        """What to give a ``PolicyClient``."""
        host = "127.0.0.1" if self.__is_everywhere() else self.__host
        scheme = "https" if self.__tls else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def close(self) -> None:
        """Tells waiting clients, and frees the port."""
        try:
            super().close()
        finally:
            with self.__lock:
                if self.__listener is not None:
                    self.__listener.close()

    def _declare_spaces(self) -> Spaces:
        return self.__spaces

    def _meet_runner(self, runner: Runner) -> None:
        self.__dispatcher.runner = runner
        if runner.is_sampled:
            self.__listen()
            runner.publish("" if self.__is_everywhere() else self.__host, self.__port)

    def _attach_sampler(self) -> Broker:
        if not broker_of(self).is_closed:
            self.__listen()
        return super()._attach_sampler()

    def _patience_s(self) -> float | None:
        return _PATIENCE_S if self.__dispatcher.num_clients else _IDLE_PATIENCE_S

    def __is_everywhere(self) -> bool:
        return self.__host in ("", "0.0.0.0", "::")

    def __listen(self) -> None:
        with self.__lock:
            if self.__listener is not None:
                return
            if broker_of(self).is_closed:
                raise EnvClosed("The server was closed.")
            runner = self.__dispatcher.runner
            sock = _bind(self.__host, self.__port, runner.group_size if runner else 1)
            self.__port = sock.getsockname()[1]
            self.__listener = Listener(sock, self.__reception, self.__tls, self.__client_timeout_s)


def _bind(host: str, port: int, tries: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for each in range(port, port + tries):
        try:
            return socket.create_server((host, each), family=family, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE or each == port + tries - 1:
                raise ConfigurationError(
                    f"Cannot listen on {host}:{each} ({getattr(error, 'strerror', error)}). Choose "
                    "another port, or 0 for any free one."
                ) from error
    raise AssertionError("There is always one try.")


def _refuse_mistakes(host: str, port: int, token: str | None, client_timeout_s: float) -> None:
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


def _limits(changes: dict[str, Any]) -> wire.Limits:
    known = vars(wire.Limits())
    for name, value in changes.items():
        if name not in known or not (isinstance(value, int | float) and 0 < value < 1e38):
            raise ConfigurationError(
                f"limits has {name}={value!r}. Pass numbers above 0, for any of {list(known)}."
            )
    return wire.Limits(**{name: type(known[name])(value) for name, value in changes.items()})
