"""What an env is told of its runner: the ``Runner`` for both API stacks."""

import json

import ray

from external_env._inference.actor import ExportedPolicy
from external_env.rllib import internals
from external_env.rllib.runners.sampling import Sampling


def introduce(sampling: Sampling, worker_index: int, num_workers: int, log_dir: str | None) -> None:
    """Tells an env that is a server which runner has built it."""
    if (server := sampling.state.server) is not None:
        server.meet_runner(_RunnerInGroup(sampling, worker_index, num_workers, log_dir))


class _RunnerInGroup:
    def __init__(
        self, sampling: Sampling, worker_index: int, num_workers: int, log_dir: str | None
    ) -> None:
        self._sampling, self._index = sampling, worker_index
        self.is_sampled = bool(worker_index or not num_workers)
        self.is_evaluation = bool(sampling.config.in_evaluation)
        self.group_size = max(num_workers, 1) if worker_index else 1
        # The folder is all that one algorithm's runners share, and no other's.
        self._prefix = f"external-env/{log_dir}/{self.is_evaluation}/"

    @property
    def weights_version(self) -> int:
        return self._sampling.weights_version()

    @property
    def policy_lag(self) -> int:
        return self._sampling.policy_lag

    def export_policy(self, *, for_one_row: bool = False) -> ExportedPolicy:
        return self._sampling.export_policy(for_one_row)

    def publish(self, host: str, port: int) -> None:
        if self.group_size > 1 and ray.is_initialized():
            place = json.dumps([host, port, ray.util.get_node_ip_address()])
            internals.publish(f"{self._prefix}{self._index}", place)

    def published(self) -> list[tuple[str, int]]:
        if not ray.is_initialized():
            return []
        places = []
        for index in range(1, self.group_size + 1):
            stored = index != self._index and internals.published(f"{self._prefix}{index}")
            if stored:
                host, port, node = json.loads(stored)
                if node == ray.util.get_node_ip_address():
                    places.append(("", port))
                elif not host:  # It listens everywhere, so a client can reach it there too.
                    places.append((node, port))
        return places
