"""Reads a checkpoint's pickles, although some of the classes that they name are not installed."""

import io
import pickle
from typing import Any


class Missing:
    """Stands for a class or a function that cannot be imported, such as the simulator's."""

    name = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, missing: list[str]) -> None:
        super().__init__(io.BytesIO(data))
        self._missing = missing

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            self._missing.append(f"{module}.{name}")
            return type(name, (Missing,), {"name": f"{module}.{name}"})


def load(data: bytes, missing: list[str]) -> Any:
    """Unpickles, and adds the names that could not be imported to ``missing``."""
    return _Unpickler(data, missing).load()
