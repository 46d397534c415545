"""Starts a Ray that stays on this machine. It works from Ray 2.38 on, as the gate's probes do."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray import _raylet
from ray._private import ray_constants, services
from ray._private import utils as ray_utils
from ray.rllib.algorithms import algorithm
from ray.tune.trainable import trainable

from external_env._process.environ import variables
from external_env._ray.on_demand import started_on_demand
from external_env._ray.patches import setting
from external_env.errors import ConfigurationError


@contextmanager
def private_ray(address: str | None = None, *, num_cpus: int | None = None) -> Iterator[None]:
    """Provides a Ray for the length of a ``with`` block.

    ``ray.init()``, which ``build_algo()`` calls by itself, listens on the outward address and asks
    cloud metadata services where it is. The Ray started here listens on loopback, contacts nothing
    and writes nothing to your home folder; your own code, in actors too, sees the usual ``HOME``.

    A Ray that is running already (in this process, from ``ray start``, or at ``address`` or
    ``RAY_ADDRESS``) is used as it is, and left running.

    Args:
        address: The address of a running cluster.
        num_cpus: How many CPUs a new Ray declares. Each remote runner takes one.

    Example:
        >>> with private_ray():
        ...     algo = recipe("ppo").environment(Plant).build_algo()
    """
    with _provided(address, partial(_start, num_cpus=num_cpus), is_needed=True):
        yield


def ray_for_run(address: str | None, num_cpus: int) -> AbstractContextManager[Callable[[], None]]:
    """Is ``private_ray``, but a new Ray starts only when something first asks for one.

    The block gets a function that starts it at once.

    A signal to this process group does not reach that Ray, so this process can save its work
    before Ray goes. Ray's daemons still end when it does.
    """

    def start(home: Path) -> None:
        in_own_session = partial(services.ConsolePopen, start_new_session=True)
        with setting(services, "ConsolePopen", in_own_session):
            _start(home, num_cpus)

    return _provided(address, start, is_needed=False)


@contextmanager
def _provided(
    address: str | None, start: Callable[[Path], None], *, is_needed: bool
) -> Iterator[Callable[[], None]]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="external-env-")))
        # Every Algorithm makes itself a log folder under ~/ray_results; no setting moves that.
        for module in trainable, algorithm:
            stack.enter_context(setting(module, "DEFAULT_STORAGE_PATH", str(scratch)))
        if not ray.is_initialized():
            _forget_auth_token()
            stack.callback(_forget_auth_token)
            stack.callback(ray.shutdown)
            address = address or os.environ.get("RAY_ADDRESS") or _started_cluster()
            if address and address != "local":
                _require_listening(address)
                ray.init(address, logging_level=logging.ERROR)
            else:
                # Ray read its environment variable when it was imported.
                stack.enter_context(setting(ray_constants, "ENABLE_RAY_CLUSTER", False))
                # Ray Data would gather usage statistics, and ask a Prometheus server for more.
                stack.enter_context(variables(RAY_DATA_USAGE_DISABLED="1"))
                if is_needed:
                    start(scratch)
                else:
                    yield stack.enter_context(started_on_demand(partial(start, scratch)))
                    return
        yield lambda: None


def _forget_auth_token() -> None:
    """Makes Ray read its token anew. Early releases have no tokens."""
    if loader := getattr(_raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()


def _started_cluster() -> str | None:
    """The address that ``ray start`` has left behind, if its cluster is still alive."""
    address = ray_utils.read_ray_address()
    return address if address and address in services.find_gcs_addresses() else None


def _require_listening(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        if parts.port is None:
            raise ValueError("it has no port")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"No Ray cluster answers at {address!r}: {error}") from error


def _start(home: Path, num_cpus: int | None) -> None:
    # Ray's daemons skip the cloud metadata services only if this file is in their home.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = home / "token"
    token.write_text(secrets.token_hex(32))
    usual = {"HOME": str(Path.home())}
    for_daemons = {
        "HOME": str(home),
        # Python finds what `pip install --user` installed through HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        # Ray's would be in HOME, where actors, which get the usual one back, would not find it.
        "RAY_AUTH_TOKEN_PATH": str(token),
        # Despite its name, this makes Ray bind 127.0.0.1 on every system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray lowers its workers' priority, so a busy simulator would starve the runner it calls.
        "RAY_worker_niceness": "0",
    }
    with variables(**for_daemons):
        ray.init(
            "local",
            num_cpus=num_cpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": usual},
        )
