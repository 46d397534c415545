"""Writes files so that they are whole or absent, and checks a format's version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from external_env.errors import ConfigurationError


def require_version(file: object, version: object, newest: int) -> None:
    if not (isinstance(version, int) and 1 <= version <= newest):
        raise ConfigurationError(
            f"{file} has format version {version!r}, and this release reads up to {newest}. "
            "Upgrade external-env."
        )


@contextmanager
def atomic_write(file: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of ``file`` once it is complete and on the disk."""
    # Readers of Parquet folders pass over a name that begins with a dot.
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as opened:
            yield opened
            opened.flush()
            os.fsync(opened.fileno())
        partial.replace(file)
    finally:
        with suppress(OSError):
            partial.unlink()


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
