"""Imports by name: a user's class or function, and our own public names on their first use."""

import importlib
import sys
from collections.abc import Callable
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from external_env._messages import describe
from external_env.errors import ConfigurationError

ENTRY_POINT_GROUP = "external_env.serving"


def load(name: str) -> Callable[..., Any]:
    """Resolves an entry point's name or ``module:attribute``, looking in the current folder too."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    target = installed[name].value if name in installed.names else name
    module_name, _, attribute = target.partition(":")
    if not (module_name and attribute):
        raise ConfigurationError(
            f"{name!r} is neither module:attribute nor one of {', '.join(sorted(installed.names))}."
        )
    search_current_folder()
    try:
        found: Any = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except Exception as error:
        raise ConfigurationError(f"Cannot load {name!r}: {describe(error)}") from error
    if not callable(found):
        raise ConfigurationError(f"{name!r} is neither a class nor a function.")
    return found


def lazy_names(package: str, names_by_module: dict[str, str]) -> Callable[[str], Any]:
    """Returns a ``__getattr__`` for a package."""

    def find(name: str) -> Any:
        for module, names in names_by_module.items():
            if name in names.split():
                return getattr(importlib.import_module(module, package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def search_current_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
