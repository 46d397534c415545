"""Runs the back ends of each workload in turns, and collects the raw rows."""

import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from external_env.bench.workloads import PEER_RAY, PEERS, WORKLOADS, Workload
from external_env.errors import ConfigurationError
from external_env.gate.environments import Environments, default_cache
from external_env.gate.process import Worker, WorkerLost, copy_our_packages

FORMAT_VERSION = 1
_LIMIT_S = 900.0
# Ray 2.38 takes minutes for what the others do in seconds, so it does a share, and is scaled up.
_PEERS_SHARE = 8
# A million steps of agents, in episodes of ten env steps.
_SOAK = {"rounds": 10, "steps": 1000, "batch": 10}
_NOTED_PACKAGES = ("python", "external-env", "ray", "torch", "gymnasium", "numpy", "onnxruntime")


@dataclass(frozen=True)
class BenchSettings:
    workloads: list[str]
    backends: list[str]
    iterations: int
    """The number of iterations, the warm-up included."""
    warmup: int
    seed: int
    soak: bool


@dataclass
class BenchRun:
    settings: BenchSettings
    format_version: int = FORMAT_VERSION
    machine: str = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    soak_resident_mb: list[float] = field(default_factory=list)
    soak_longest_gc_pause_ms: float | None = None


def measure(settings: BenchSettings, log: Path, say: Callable[[str], object]) -> BenchRun:
    run, pythons = BenchRun(settings), {False: Path(sys.executable)}
    if set(settings.backends) & set(PEERS):
        pythons[True] = Environments(default_cache(), (), "torch", say).python(Version(PEER_RAY))
    with tempfile.TemporaryDirectory() as name, ExitStack() as cleanup:
        copy_our_packages(Path(name))

        def start(workload: str, backend: str) -> Worker:
            worker = Worker(
                pythons[backend in PEERS], Path(name), Path(name), log, "external_env.bench.worker"
            )
            cleanup.callback(worker.kill)
            worker.send(do="set_up", workload=workload, backend=backend, seed=settings.seed)
            return worker

        try:
            for workload in map(WORKLOADS.__getitem__, settings.workloads):
                names = [each for each in workload.backends if each in settings.backends]
                workers = {backend: start(workload.name, backend) for backend in names}
                for backend, worker in workers.items():
                    packages = worker.receive(_LIMIT_S)["packages"]
                    noted = {each: packages[each] for each in _NOTED_PACKAGES if each in packages}
                    run.versions["peer" if backend in PEERS else "ours"] = noted
                run.rows += _rounds(workload, workers, settings, say)
                cleanup.close()
            if settings.soak:
                say("A million steps")
                worker = start("100-agents", "in-process")
                worker.receive(_LIMIT_S)
                soaked = _request(worker, do="soak", **_SOAK)
                run.soak_resident_mb = soaked["resident_mb"]
                run.soak_longest_gc_pause_ms = soaked["longest_gc_pause_ms"]
        except WorkerLost as lost:
            raise ConfigurationError(f"A back end failed: {lost} in {log.parent}.") from None
    return run


def _rounds(
    workload: Workload,
    workers: dict[str, Worker],
    settings: BenchSettings,
    say: Callable[[str], object],
) -> Iterator[dict[str, Any]]:
    for iteration in range(settings.iterations):
        say(f"{workload.name}: iteration {iteration + 1} of {settings.iterations}")
        rows = {
            backend: _request(
                worker,
                do="iterate",
                steps=workload.steps // (_PEERS_SHARE if backend in PEERS else 1),
            )
            for backend, worker in workers.items()
        }
        learner = workers.get("in-process")
        shared = _request(learner, do="learn") if learner else {"learning_s": None}
        shared |= {"iteration": iteration, "is_warmup": iteration < settings.warmup}
        yield from (
            {"workload": workload.name, "backend": b, **shared, **row} for b, row in rows.items()
        )


def _request(worker: Worker, **request: Any) -> dict[str, Any]:
    worker.send(**request)
    return worker.receive(_LIMIT_S)
