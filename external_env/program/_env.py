"""The env whose loop is another program."""

import json
import numbers
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from external_env._messages import brief
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import state_of
from external_env.errors import ConfigurationError
from external_env.net.server.hosting import HostServer
from external_env.program._copies import SEEDS, Copies, ProgramPlan
from external_env.program._process import ProgramCommand

TIMEOUT_S = 60.0
_MOST_COPIES = 1000
# A program gets so long to end before its waiting call fails, which it would print.
_QUIET_EXIT_S = 0.25


class ProgramEnv(HostServer):
    """Starts a program in any language, and takes its calls as this env's.

    When a runner first samples the env, it listens on a free loopback port and starts the program
    with ``EXTERNAL_ENV_ADDRESS``, ``EXTERNAL_ENV_TOKEN``, ``EXTERNAL_ENV_SEED`` and
    ``EXTERNAL_ENV_CONFIG`` in its environment. A program that ends is started again with a new
    seed. ``close()`` ends it and all that it has started, and so does the end of this process.

    A program fails if its exit status is not 0, if it ends before its first action, or if it is
    silent for ``timeout_s``. In training, a copy that fails three times in a row makes sampling
    raise ``ServingFailed`` from a ``ProgramFailed``. In a check or an evaluation, the first
    failure does.

    Args:
        command: Text that is split into words by a shell's rules for quotes, or a list of words.
            It is never given to a shell.
        spaces: A spaces file, or the dict that such a file holds.
        seed: The first copy's seed, modulo 2**31. All other seeds follow from it.
        copies: How many copies run at once. With more than one, the data depends on timing.
        env_config: Is passed to the program as JSON.
        folder: Where the program runs. It defaults to the current folder.
        output_to: A folder that gets each copy's output, as ``copy-N.log``.
        timeout_s: How long the program may take to connect, and from one call to the next.
        **options: Those of ``PolicyServer`` that are not about the network, such as
            ``reward_window``. Here ``max_policy_lag`` defaults to 0.

    Raises:
        ConfigurationError: The program cannot be found, or an argument cannot work.

    Example:
        >>> class TestSimulator(ServingEnvSuite):
        ...     make = functools.partial(ProgramEnv, "./sim --fast", "spaces.json")
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        spaces: str | os.PathLike[str] | Mapping[str, Any],
        *,
        seed: int | None = None,
        copies: int = 1,
        env_config: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
        output_to: str | os.PathLike[str] | None = None,
        timeout_s: float = TIMEOUT_S,
        **options: Any,
    ) -> None:
        _refuse_mistakes(seed, copies, timeout_s, options)
        plan = ProgramPlan(
            ProgramCommand.parse(command, folder),
            secrets.randbelow(SEEDS) if seed is None else int(seed) % SEEDS,
            int(copies),
            _as_json(env_config),
            float(timeout_s),
            None if output_to is None else Path(output_to).absolute(),
        )
        options.setdefault("max_policy_lag", 0)
        options.setdefault("client_timeout_s", max(TIMEOUT_S, 2 * timeout_s))
        super().__init__(*_read(spaces).as_declared(), port=0, **options)
        state_of(self).collector.recording.is_optional = False
        self._command, self._copies = str(plan.command), Copies(plan, self)

    @property
    def command(self) -> str:
        """The command, quoted as for a shell."""
        return self._command

    @property
    def latest_output(self) -> list[str]:
        """The last lines that the program has printed since its latest start."""
        return self._copies.latest_output()

    def run(self) -> None:
        """Keeps the copies running until the env is closed."""
        collector = state_of(self).collector
        self._copies.run(lambda: collector.is_closed)

    def close(self) -> None:
        """Sends SIGTERM to the programs, and two seconds later SIGKILL. It waits for their end."""
        self._copies.stop(_QUIET_EXIT_S)
        super().close()


def _refuse_mistakes(seed: Any, copies: Any, timeout_s: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(seed, numbers.Integral | None):
        raise ConfigurationError(f"seed is {seed!r}. Pass a whole number, or None.")
    if not (isinstance(copies, numbers.Integral) and 1 <= int(copies) <= _MOST_COPIES):
        raise ConfigurationError(f"copies is {copies!r}. Pass a number from 1 to {_MOST_COPIES}.")
    if not (isinstance(timeout_s, numbers.Real) and float(timeout_s) > 0):
        raise ConfigurationError(f"The program's timeout is {timeout_s!r}. Pass seconds above 0.")
    for name in options.keys() & {"host", "port", "token", "tls", "agents"}:
        raise ConfigurationError(
            f"A ProgramEnv takes no {name}. It chooses its own address and token, and reads the "
            "agents from the spaces."
        )


def _as_json(env_config: Mapping[str, Any] | None) -> str:
    try:
        return json.dumps(dict(env_config or {}), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"A program gets its env config as JSON, but {error}.") from None


def _read(spaces: object) -> Spaces:
    if isinstance(spaces, str | os.PathLike):
        described = json_format.read_file(Path(spaces))
    elif isinstance(spaces, Mapping):
        described = json_format.from_users_json(dict(spaces))
    else:
        raise ConfigurationError(f"spaces is {brief(spaces)}. Pass a spaces file, or its dict.")
    if described.takes_any_agent:
        raise ConfigurationError('A program\'s agents must be known. List them under "agents".')
    return described
