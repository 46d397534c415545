"""Medians and ratios of the raw rows. Pure."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from external_env.bench.workloads import WORKLOADS

PHASES = ("env", "inference", "transport", "batch_building", "learning")


@dataclass(frozen=True)
class Summary:
    workload: str
    backend: str
    steps_per_s: float
    p50_ms: float | None
    p99_ms: float | None
    peak_mb: float
    """The peak memory of the trainer's process."""
    seconds: dict[str, float]
    """One iteration's time by phase. Transport is the rest: checks, hand-offs and the wire."""
    speed_up: float | None
    """The speed divided by that of RLlib's own runner."""
    hours_per_1000_iterations: float


@dataclass(frozen=True)
class Ratio:
    name: str
    value: float
    target: float

    @property
    def is_met(self) -> bool:
        return self.value >= self.target


def summarise(rows: Sequence[dict[str, Any]]) -> list[Summary]:
    cases: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        if not row["is_warmup"]:
            cases.setdefault((row["workload"], row["backend"]), []).append(row)
    speeds = {
        case: statistics.median(r["steps"] / r["seconds"] for r in own)
        for case, own in cases.items()
    }
    summaries = []
    for (workload, backend), own in cases.items():
        scale = WORKLOADS[workload].steps / own[0]["steps"]
        seconds = {
            phase: (_median(own, f"{phase}_s") or 0.0) * (1 if phase == "learning" else scale)
            for phase in PHASES
        }
        speed, stock = speeds[workload, backend], speeds.get((workload, "stock"))
        hours = (WORKLOADS[workload].steps / speed + seconds["learning"]) * 1000 / 3600
        latencies = _median(own, "p50_ms"), _median(own, "p99_ms")
        peak_mb, speed_up = max(row["peak_mb"] for row in own), stock and speed / stock
        summaries.append(
            Summary(workload, backend, speed, *latencies, peak_mb, seconds, speed_up, hours)
        )
    return summaries


def ratios(summaries: Sequence[Summary]) -> Iterator[Ratio]:
    """The project's targets, where both sides were measured."""
    found = {(each.workload, each.backend): each for each in summaries}
    for name, workload, ours, theirs, target in _TARGETS:
        mine, other = found.get((workload, ours)), found.get((workload, theirs))
        if mine and other:
            yield Ratio(name, mine.steps_per_s / other.steps_per_s, target)


def _median(rows: list[dict[str, Any]], key: str) -> float | None:
    return None if rows[0][key] is None else float(statistics.median(row[key] for row in rows))


# A name, the workload, our back end, the one that it is compared with, and the least ratio.
_TARGETS = (
    ("In process, 1 episode, against bare torch", "cartpole-1", "in-process", "bare", 1.2),
    ("In process, 64 episodes, against bare torch", "cartpole-64", "in-process", "bare", 0.6),
    ("In process, 512 episodes, against bare torch", "cartpole-512", "in-process", "bare", 0.7),
    ("4 agents, against bare torch", "4-agents", "in-process", "bare", 0.25),
    ("100 agents, against bare torch", "100-agents", "in-process", "bare", 0.15),
    ("With on_episode_end, against bare torch", "callback", "in-process", "bare", 0.5),
    ("On a RolloutWorker, against bare torch", "free", "rollout-worker", "bare", 0.3),
    ("With an LSTM, against bare torch", "lstm", "in-process", "bare", 1.5),
    ("Remote, 1 client, against the least server", "cartpole-1", "remote", "least-server", 0.5),
    ("Remote, 16 clients, against the least server", "16-clients", "remote", "least-server", 0.35),
    ("Local, 1 client, against in process", "cartpole-1", "local", "in-process", 0.75),
    ("DQN, against stock", "dqn", "in-process", "stock", 6),
    ("Dict observations, against stock", "dict", "in-process", "stock", 6),
    ("Remote, 1 client, against 2.38", "cartpole-1", "remote", "2.38 remote", 20),
    ("Remote, 16 clients, against 2.38", "16-clients", "remote", "2.38 remote", 35),
    ("Local, 1 client, against 2.38", "cartpole-1", "local", "2.38 local", 20),
    ("Recording 1 episode, against not recording", "cartpole-1", "recorded", "in-process", 0.7),
    ("Recording 64 episodes, against not recording", "cartpole-64", "recorded", "in-process", 0.7),
    ("Recording images, against not recording", "images", "recorded", "in-process", 0.5),
    ("10,000 open episodes, against 64", "10000-open", "in-process", "uncrowded", 0.9),
)
