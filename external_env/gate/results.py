"""How checks end, and what is known of one side."""

import enum
from dataclasses import dataclass, field
from typing import Any

from external_env.errors import ConfigurationError


class GateError(ConfigurationError):
    """The gate cannot run."""


class CheckStatus(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    TIMED_OUT = "timed out"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class CheckResult:
    status: CheckStatus
    detail: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    """What the check saw, as JSON. The two sides' values are compared key by key."""


@dataclass
class Side:
    spec: str
    """The side's name, as it would be given to ``--baseline``."""
    packages: dict[str, str]
    results: dict[str, CheckResult] = field(default_factory=dict)

    @property
    def ray(self) -> str:
        return self.packages["ray"]
