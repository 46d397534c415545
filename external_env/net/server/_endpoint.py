"""Where a server listens, and from when."""

import errno
import logging
import socket
import ssl
import threading

from external_env.errors import ConfigurationError, EnvClosed
from external_env.net.server._handshake import Handshake
from external_env.net.server._listener import Listener
from external_env.net.trainer import Runner, TrainerStatus

# How long a remote runner keeps the trainer waiting, with clients and without.
_SAMPLE_TIMEOUT_S, _IDLE_SAMPLE_TIMEOUT_S = 1.0, 0.05

_log = logging.getLogger(__name__)


class Endpoint:
    """Listens once a runner that will sample the env is built, or once its address is read."""

    def __init__(
        self,
        handshake: Handshake,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        client_timeout_s: float,
    ) -> None:
        self.handshake, self._handler = handshake, handshake.handler
        self._host, self._port, self._tls = host, port, tls
        self._client_timeout_s = client_timeout_s
        self._is_everywhere = host in ("", "0.0.0.0", "::")
        self._listener: Listener | None = None
        self._lock = threading.Lock()

    def meet_runner(self, runner: Runner) -> None:
        self._handler.runner = runner
        if not runner.is_sampled:
            return
        try:
            runner.publish("" if self._is_everywhere else self._host, self.listen())
        except ConfigurationError as error:
            if not runner.is_evaluation:
                raise
            raise ConfigurationError(
                "Evaluation builds a second PolicyServer, which needs a port and clients of its "
                "own. Give it another port or another env in evaluation_config, or have clients "
                f"start some episodes with training_enabled=False instead. {error}"
            ) from error
        if runner.is_evaluation:
            _log.warning("Evaluation is going to wait for clients at %s", self.address())

    def sample_timeout_s(self) -> float:
        return _SAMPLE_TIMEOUT_S if self._handler.clients else _IDLE_SAMPLE_TIMEOUT_S

    def listen(self) -> int:
        """Returns the port."""
        with self._lock:
            if self._listener is None:
                if self._handler.collector.is_closed:
                    raise EnvClosed("The server was closed.")
                runner = self._handler.runner
                sock = _bind(self._host, self._port, runner.group_size if runner else 1)
                self._port = sock.getsockname()[1]
                self._listener = Listener(sock, self.handshake, self._tls, self._client_timeout_s)
            return self._port

    def address(self) -> str:
        host = "127.0.0.1" if self._is_everywhere else self._host
        scheme = "https" if self._tls else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self.listen()}"

    def report(self, status: TrainerStatus) -> None:
        self._handler.statistics.trainer = status

    def disconnect(self) -> None:
        with self._lock:
            if self._listener is not None:
                self._listener.close(answers_waiting=False)

    def close(self) -> None:
        with self._lock:
            if self._listener is not None:
                self._listener.close()


def _bind(host: str, port: int, tries: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    takes_both = host == "::" and socket.has_dualstack_ipv6()
    for each in range(port, port + tries):
        try:
            return socket.create_server(
                (host, each), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=takes_both
            )
        except (OSError, OverflowError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE or each == port + tries - 1:
                raise ConfigurationError(
                    f"Cannot listen on {host}:{each} ({getattr(error, 'strerror', error)}). Choose "
                    "another port, or 0 for any free one."
                ) from error
    raise AssertionError("There is always one try.")
