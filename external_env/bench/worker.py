"""Holds one back end on one workload, and runs an iteration whenever it is asked to."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import numpy as np

from external_env.bench.loops import peak_mb
from external_env.bench.workloads import PEERS, WORKLOADS
from external_env.gate.worker import serve_requests, versions


class _BenchWorker:
    def __init__(self, say: Callable[..., None], cleanup: ExitStack) -> None:
        self._say = say

    def set_up(self, workload: str, backend: str, seed: int) -> None:
        arguments = WORKLOADS[workload], seed
        self._backend: Any
        if backend in PEERS:
            from external_env.bench.peer import Peer

            self._backend = Peer(backend.split()[1], *arguments)
        else:
            from external_env.bench import backends, references

            alone: dict[str, Any] = {
                "in-process": backends.InProcess,
                "rollout-worker": backends.OnRolloutWorker,
                "least-server": references.Least,
                "uncrowded": backends.Uncrowded,
                "recorded": backends.Recorded,
                "bare-numpy": references.BareNumpy,
                "stock": references.Stock,
                "bare": references.Bare,
            }
            is_alone = backend in alone
            self._backend = (
                alone[backend](*arguments)
                if is_alone
                else backends.OverNetwork(backend, *arguments)
            )
        gc.freeze()  # As a run does, once its runner is built.
        self._say(packages=versions())

    def iterate(self, steps: int) -> None:
        self._backend.seconds.clear()
        start = perf_counter()
        timing = self._backend.iterate(steps)
        seconds, phases = perf_counter() - start, self._backend.seconds
        phases["env"] += timing.env_s
        phases["inference"] += timing.inference_s
        p50, p99 = (
            np.percentile(timing.latencies, [50, 99]) * 1000 if timing.latencies else (None, None)
        )
        self._say(
            steps=steps,
            seconds=seconds,
            env_s=phases["env"],
            inference_s=phases["inference"],
            batch_building_s=phases["batch_building"],
            transport_s=max(0.0, seconds - sum(phases.values())),
            p50_ms=p50,
            p99_ms=p99,
            peak_mb=peak_mb(),
            client_peak_mb=timing.peak_mb or None,
        )

    def learn(self) -> None:
        self._say(learning_s=self._backend.learn())

    def soak(self, rounds: int, steps: int, batch: int) -> None:
        sizes, pause_ms = self._backend.soak(rounds, steps, batch)
        self._say(resident_mb=sizes, longest_gc_pause_ms=pause_ms)


if __name__ == "__main__":
    serve_requests(_BenchWorker)
