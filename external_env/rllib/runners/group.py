"""What a runner shares with the other runners of its algorithm, on either API stack."""

import functools
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec

import ray

from external_env._loading import LAUNCH
from external_env._messages import describe
from external_env._ray import store
from external_env.net.trainer import Runner, server_of
from external_env.rllib.runners.sampling import Sampling

_SECONDS_BETWEEN_COUNTS = 0.1

_Arguments = ParamSpec("_Arguments")


def introduce(sampling: Sampling, worker_index: int, num_workers: int, log_dir: str | None) -> None:
    """Tells an env that is a server which runner has built it, and has a run count its losses."""
    if (server := server_of(sampling.state)) is not None:
        server.meet_runner(_RunnerInGroup(sampling, worker_index, num_workers, log_dir))
    config = sampling.config
    if worker_index and sampling.is_in_run and not config.in_evaluation:
        _count_held_steps(sampling, _key(config, worker_index))


def reporting_failure(build: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Has a remote runner's constructor leave its error for the trainer, which RLlib only logs."""

    @functools.wraps(build)
    def build_or_report(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            build(*args, **kwargs)
        except Exception as error:
            if kwargs.get("worker_index") and (log_dir := kwargs.get("log_dir")):
                store.put(f"{log_dir}/failure", describe(error))
            raise

    return build_or_report


def reported_failure(log_dir: str) -> str | None:
    """Returns why one of an algorithm's remote runners could not be built."""
    stored = store.get(f"{log_dir}/failure")
    return None if stored is None else stored.decode()


def steps_last_held(config: Any, worker_index: int) -> int:
    """Returns how many steps a runner held when it was last heard of."""
    return sum(json.loads(store.get(_key(config, worker_index)) or "[null]")[1:])


def _key(config: Any, worker_index: int) -> str:
    return f"{config.env_config.get(LAUNCH)}/held/{worker_index}"


def _count_held_steps(sampling: Sampling, key: str) -> None:
    """Keeps in Ray's store what this process holds. If it dies, the next one reports that."""
    process = [ray.util.get_node_ip_address(), os.getpid()]
    owner, waiting, sampled = json.loads(store.get(key) or "[null, 0, 0]")
    if owner != process:
        sampling.progress.lost_steps += waiting
        sampling.progress.steps += sampled

    def keep_counting() -> None:
        collector, before = sampling.state.collector, None
        while not collector.is_closed:
            progress = sampling.progress
            counts = [collector.count_untaken() + progress.lost_steps, progress.steps]
            if counts != before:
                store.put(key, json.dumps([process, *(before := counts)]))
            time.sleep(_SECONDS_BETWEEN_COUNTS)

    threading.Thread(target=keep_counting, name="external-env: held steps", daemon=True).start()


class _RunnerInGroup(Runner):
    def __init__(
        self, sampling: Sampling, worker_index: int, num_workers: int, log_dir: str | None
    ) -> None:
        super().__init__(sampling.export_policy)
        self._sampling, self._index = sampling, worker_index
        self.is_sampled = bool(worker_index or not num_workers)
        self.is_evaluation = bool(sampling.config.in_evaluation)
        self.group_size = max(num_workers, 1) if worker_index else 1
        # The folder is all that one algorithm's runners share, and no other's.
        self._prefix = f"{log_dir}/{self.is_evaluation}/"

    @property
    def weights_version(self) -> int:
        return self._sampling.weights_version()

    @property
    def policy_lag(self) -> int:
        return self._sampling.policy_lag

    def publish(self, host: str, port: int) -> None:
        if self.group_size > 1:
            place = json.dumps([host, port, ray.util.get_node_ip_address()])
            store.put(f"{self._prefix}{self._index}", place)

    def published(self) -> list[tuple[str, int]]:
        places = []
        for index in range(1, self.group_size + 1):
            if stored := index != self._index and store.get(f"{self._prefix}{index}"):
                host, port, node = json.loads(stored)
                if node == ray.util.get_node_ip_address():
                    places.append(("", port))
                elif not host:  # It listens everywhere, so a client can reach it there too.
                    places.append((node, port))
        return places
