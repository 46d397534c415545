"""A command, and one start of it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from external_env._messages import brief
from external_env.errors import ConfigurationError
from external_env.program import _keeper
from external_env.program._output import ProgramOutput

_SHELL_WORDS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_CHUNK_BYTES = 2**16
# A pipe holds no more than this, so whatever comes later is not from the program that has ended.
_LAST_CHUNKS = 16


@dataclass(frozen=True)
class ProgramCommand:
    words: tuple[str, ...]
    folder: Path

    @classmethod
    def parse(cls, command: object, folder: str | os.PathLike[str] | None) -> "ProgramCommand":
        """Raises ``ConfigurationError`` unless the first word is a program that can be run."""
        if os.name != "posix":
            raise ConfigurationError(
                "Programs can be started only on Linux and macOS. On Windows, use WSL, or start "
                "the program yourself and connect it to `external-env serve`."
            )
        words, home = _words(command), Path(folder or "").absolute()
        if not home.is_dir():
            raise ConfigurationError(f"The program's folder {home} does not exist.")
        name = words[0]
        if shutil.which(home / name if os.sep in name else name) is None:
            raise ConfigurationError(f"Cannot run {name!r}: {_why_not(name, home)}")
        return cls(words, home)

    def __str__(self) -> str:
        return shlex.join(self.words)


def _words(command: object) -> tuple[str, ...]:
    words: list[Any]
    if isinstance(command, str):
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise ConfigurationError(f"Cannot split {command!r} into words: {error}.") from None
        for word in _SHELL_WORDS.intersection(words, command.split()):
            raise ConfigurationError(
                f"The command has {word!r}, but it is never given to a shell. Put the line into a "
                "script, or quote the word if the program should get it."
            )
    else:
        given = command if isinstance(command, Sequence) else [command]
        words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    if not (words and all(isinstance(each, str) and "\0" not in each for each in words)):
        raise ConfigurationError(
            f'The command is {brief(command)}. Pass text such as "./sim --fast", or its words.'
        )
    return tuple(words)


def _why_not(name: str, folder: Path) -> str:
    if os.sep not in name and (folder / name).is_file():
        return f"it is not on the PATH. Write ./{name} for the file in {folder}."
    if (folder / name).is_file():
        return "it is not executable. Use chmod +x, or put its interpreter before it."
    if "=" in name:
        return "the command is never given to a shell. To set a variable, begin it with `env`."
    return f"there is no such file in {folder}." if os.sep in name else "it is not on the PATH."


class ProgramProcess:
    """A running program under its keeper. Only ``ask_to_stop`` is for other threads."""

    def __init__(
        self, command: ProgramCommand, variables: Mapping[str, str], output: ProgramOutput
    ) -> None:
        import tty  # Windows has none, and gets a refusal before this.

        self.output, self.started_at = output, time.monotonic()
        self._asking = threading.Lock()
        self.status_fd, status_end = os.pipe()
        # Into a pipe, most programs write in blocks, and a crash would lose their last lines.
        self.output_fd, self._terminal = os.openpty()
        tty.setraw(self._terminal)
        os.set_blocking(self.output_fd, False)
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _keeper.__file__, str(status_end), *command.words],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._terminal,
                stderr=subprocess.STDOUT,
                cwd=command.folder,
                env={**os.environ, "TERM": "dumb", "NO_COLOR": "1", **variables},
                pass_fds=[status_end],
                start_new_session=True,
            )
        except BaseException:
            for descriptor in self.status_fd, self.output_fd, self._terminal:
                os.close(descriptor)
            raise
        finally:
            os.close(status_end)

    def read_output(self) -> bool:
        """Returns False if there was nothing to read."""
        with suppress(BlockingIOError):
            self.output.add(data := os.read(self.output_fd, _CHUNK_BYTES))
            return bool(data)
        return False

    def ask_to_stop(self) -> None:
        """The program gets SIGTERM, and two seconds later SIGKILL."""
        assert self._keeper.stdin is not None
        with self._asking, suppress(OSError, ValueError), self._keeper.stdin as pipe:
            pipe.write(b"\n")  # Closing is not enough, if a fork of this process has the pipe too.

    def finish(self) -> int | str:
        """Waits for the end. Returns the exit status, or why the program could not start."""
        self.ask_to_stop()
        with os.fdopen(self.status_fd, "rb") as pipe:
            status = pipe.read().decode()
        with suppress(OSError):  # The keeper has done this, unless somebody has killed it.
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.wait()
        for _ in range(_LAST_CHUNKS):
            if not self.read_output():
                break
        os.close(self.output_fd)
        os.close(self._terminal)
        with suppress(ValueError):
            return int(status or -signal.SIGKILL)
        return status


def how_it_ended(status: int | str) -> str:
    if isinstance(status, str):
        return f"could not be started ({status})"
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-status).name}"
    return f"was ended by signal {-status}"
