"""What an env is told of its runner: the ``core.runner.Runner`` for both API stacks."""

import json
from typing import Any

import ray
from ray.experimental import internal_kv

from external_env.core.runner import ExportedPolicy
from external_env.rllib._bridge import Bridge


class RunnerInGroup:
    def __init__(self, bridge: Bridge, config: Any, worker_index: int, log_dir: str | None) -> None:
        self._bridge, self._index = bridge, worker_index
        self.is_sampled = not config.in_evaluation and bool(
            worker_index or not config.num_env_runners
        )
        self.group_size = max(config.num_env_runners, 1) if worker_index else 1
        # The folder is all that one algorithm's runners share, and no other's.
        self._prefix = f"external-env/{log_dir}/"

    @property
    def weights_version(self) -> int:
        return self._bridge.weights_version

    @property
    def policy_lag(self) -> int:
        return self._bridge.policy_lag

    def export_policy(self) -> ExportedPolicy:
        return self._bridge.export_policy()

    def publish(self, host: str, port: int) -> None:
        if self.group_size > 1 and ray.is_initialized():
            place = json.dumps([host, port, ray.util.get_node_ip_address()])
            internal_kv._internal_kv_put(f"{self._prefix}{self._index}", place, overwrite=True)

    def published(self) -> list[tuple[str, int]]:
        if not ray.is_initialized():
            return []
        places = []
        for index in range(1, self.group_size + 1):
            stored = index != self._index and internal_kv._internal_kv_get(f"{self._prefix}{index}")
            if stored:
                host, port, node = json.loads(stored)
                if node == ray.util.get_node_ip_address():
                    places.append(("", port))
                elif not host:  # It listens everywhere, so a client can reach it there too.
                    places.append((node, port))
        return places
