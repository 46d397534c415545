"""The parts that error messages and warnings are made of."""

import difflib
import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

from external_env.errors import ExternalEnvError

_Error = TypeVar("_Error", bound=ExternalEnvError)


def brief(value: object) -> str:
    """Returns a ``repr`` that fits on part of one line."""
    text = repr(value)
    if not isinstance(value, str):
        text = " ".join(text.split())
    return text if len(text) <= 80 else f"{text[:77]}..."


def number(value: float, precision: float = 0.0) -> str:
    """Writes four significant digits without an exponent, and more to show the ``precision``."""
    if not (value and math.isfinite(value)):
        return f"{value:g}"
    decimals = 3 - math.floor(math.log10(abs(value)))
    if 0 < precision < math.inf:
        decimals = min(max(decimals, 1 - math.floor(math.log10(precision))), decimals + 6)
    text = f"{value:,.{min(max(decimals, 0), 20)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def counted(count: int, noun: str) -> str:
    """Returns for example "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe(error: BaseException) -> str:
    """Returns a cause in words, because logs and other processes do not see ``__cause__``."""
    return f"{type(error).__name__}: {error}"


def where(call: str, episode_id: Hashable, agent: Hashable = None) -> str:
    """Returns how every message about a call begins, such as ``get_action(episode 'a')``."""
    of_agent = "" if agent is None else f", agent {brief(agent)}"
    return f"{call}(episode {brief(episode_id)}{of_agent})"


def call_error(
    kind: type[_Error], call: str, episode_id: Hashable, text: str, agent: Hashable = None
) -> _Error:
    """Returns an error that names the call, and carries the episode's id as data too."""
    error = kind(f"{where(call, episode_id, agent)}: {text}")
    error.episode_id = episode_id
    return error


def unchanged(problem: object, remedy: str) -> str:
    """Returns the text of a refusal that has left the episode as it was."""
    return f"{problem}. The episode is unchanged; {remedy}."


def nearest(word: object, known: Iterable[object], least_likeness: float = 0.6) -> str:
    """Returns a sentence that suggests the known name most like a misspelt one, or nothing."""
    names = {str(name).lower(): name for name in known}
    matches = difflib.get_close_matches(str(word).lower(), names, 1, least_likeness)
    return f" Did you mean {names[matches[0]]!r}?" if matches else ""
