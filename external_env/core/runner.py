"""What an env may know of the runner that samples it. A server needs it; other envs do not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Normalise:
    """A step of preprocessing: ``clip((x - mean) / deviation)``."""

    mean: Any
    deviation: Any
    clip: float | None


@dataclass(frozen=True)
class ExportedPolicy:
    """All that it takes to choose actions elsewhere, exactly as the runner would."""

    version: int
    graph: bytes
    """ONNX. Its inputs are ``obs``, a batch of one, and the weights."""
    weights: dict[str, Any]
    preprocessing: Sequence[Literal["flatten"] | Normalise]
    head: Literal["categorical", "gaussian", "q_values"]
    explore: bool
    epsilon: float
    normalize_actions: bool
    clip_actions: bool


class Runner(Protocol):
    """Any thread may use it."""

    @property
    def is_sampled(self) -> bool:
        """False for a runner that is built only for its spaces."""

    @property
    def group_size(self) -> int:
        """How many runners sample for the same trainer."""

    @property
    def weights_version(self) -> int: ...

    @property
    def policy_lag(self) -> int:
        """By how many versions the oldest action of the last batch was behind."""

    def publish(self, host: str, port: int) -> None:
        """Tells the group where this runner's server listens."""

    def published(self) -> list[tuple[str, int]]:
        """Where the other runners' servers listen."""

    def export_policy(self) -> ExportedPolicy:
        """Raises ``CannotExport``."""
