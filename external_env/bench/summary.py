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
    """Of the trainer's process."""
    seconds: dict[str, float]
    """Of one iteration, by phase. Transport is all the rest: checks, hand-offs and the wire."""
    speed_up: float | None
    """Over RLlib's stock runner."""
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
    for name, ours, theirs, target in _TARGETS:
        if ours in found and theirs in found:
            mine, other = found[ours], found[theirs]
            yield Ratio(name, mine.steps_per_s / other.steps_per_s, target)
            if ours[0] == "16-clients" and mine.p99_ms and other.p99_ms:
                yield Ratio("The same: its p99 over ours", other.p99_ms / mine.p99_ms, 20)


def _median(rows: list[dict[str, Any]], key: str) -> float | None:
    return None if rows[0][key] is None else float(statistics.median(row[key] for row in rows))


_ONE, _MANY, _CROWD, _OPEN = "cartpole-1", "cartpole-64", "16-clients", "10000-open"
_TARGETS = (
    ("In process, 1 episode, against stock", (_ONE, "in-process"), (_ONE, "stock"), 4),
    ("In process, 64 episodes, against stock", (_MANY, "in-process"), (_MANY, "stock"), 2.5),
    ("Remote, 1 client, against 2.38", (_ONE, "remote"), (_ONE, "2.38 remote"), 10),
    ("Remote, 16 clients, against 2.38", (_CROWD, "remote"), (_CROWD, "2.38 remote"), 20),
    ("Local, 1 client, against 2.38", (_ONE, "local"), (_ONE, "2.38 local"), 8),
    ("10,000 open episodes, against 64", (_OPEN, "in-process"), (_OPEN, "uncrowded"), 0.9),
)
