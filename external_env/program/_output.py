"""Keeps what a program prints: all of it in a file, and its end for the report of a failure."""

import logging
from pathlib import Path

_TAIL_BYTES, _TAIL_LINES = 2000, 12
_LARGEST_FILE = 10 * 2**20

_log = logging.getLogger(__name__)


class ProgramOutput:
    """The output of one start. The token is left out, in case the program prints its environment.

    A file that has grown past 10 MiB gets the suffix ``.1``, in place of the one that had it.
    """

    def __init__(self, file: Path | None, token: str) -> None:
        self.file, self._token = file, token.encode()
        self._tail = self._pending = b""

    @property
    def tail(self) -> list[str]:
        text = (self._tail + self._pending).decode(errors="replace")
        lines = ["".join(c if c.isprintable() else " " for c in s) for s in text.splitlines()]
        return [line.rstrip() for line in lines if line.strip()][-_TAIL_LINES:]

    def add(self, data: bytes) -> None:
        text = (self._pending + data).replace(self._token, b"<token>")
        # The end of an unfinished line may be the start of the token.
        cut = max(text.rfind(b"\n") + 1, len(text) - len(self._token))
        self._tail, self._pending = (self._tail + text[:cut])[-_TAIL_BYTES:], text[cut:]
        self._write(text[:cut])

    def note(self, sentence: str) -> None:
        """Writes a line of our own into the file."""
        if self._pending:
            self.add(b"\n")
        self._write(f"[external-env] {sentence}\n".encode(errors="backslashreplace"))

    def _write(self, data: bytes) -> None:
        if self.file is None or not data:
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("ab") as opened:
                opened.write(data)
                is_full = opened.tell() > _LARGEST_FILE
            if is_full:
                self.file.replace(f"{self.file}.1")
        except OSError as error:
            _log.error("Cannot write the program's output to %s: %s.", self.file, error.strerror)
            self.file = None
