"""Changes what Ray has no setting for."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def setting(module: object, name: str, value: object) -> Iterator[None]:
    """Changes a name in one of Ray's modules for a while."""
    before = getattr(module, name, None)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
