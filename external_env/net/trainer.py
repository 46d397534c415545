"""What a server and whoever answers its calls know of each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

from external_env._core.state import EnvState, Server
from external_env._inference.actor import ExportedPolicy


class Runner:
    """What samples a server, by default alone and with fixed weights. Any thread may use it."""

    is_sampled = True
    """False for a runner that is built only for its spaces."""
    is_evaluation = False
    group_size = 1
    """How many runners sample for the same trainer."""

    def __init__(self, export_policy: Callable[[], ExportedPolicy]) -> None:
        self.export_policy = export_policy

    @property
    def weights_version(self) -> int:
        return 0

    @property
    def policy_lag(self) -> int:
        """By how many versions the oldest action of the last batch was behind."""
        return 0

    def publish(self, host: str, port: int) -> None:
        """Tells the group where this runner's server listens."""

    def published(self) -> list[tuple[str, int]]:
        """Returns where the other runners' servers listen."""
        return []


@dataclass
class TrainerStatus:
    """What a training loop tells its servers, for their readiness route and their metrics."""

    learner_problem: str | None = None
    checkpoint_problem: str | None = None
    checkpoint_time: float | None = None
    """When the latest checkpoint was written, in Unix time."""
    steps_trained: int = 0
    steps_dropped: int = 0
    """The steps that were sampled for an update that failed."""
    steps_lost: int = 0
    """The steps that a remote runner held when its process died."""
    findings: list[str] = field(default_factory=list)
    """The ids of what diagnosis finds at present."""


class TrainersServer(Server, Protocol):
    def meet_runner(self, runner: Runner) -> None:
        """Hears of the runner that has built the env, long before that samples it."""

    def report(self, status: TrainerStatus) -> None: ...

    def sample_timeout_s(self) -> float:
        """Returns how long a remote runner may keep the trainer waiting for this env's steps."""


def server_of(state: EnvState) -> TrainersServer | None:
    return cast(TrainersServer | None, state.server)
