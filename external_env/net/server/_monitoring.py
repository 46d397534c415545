"""What an operator can see of a server: its readiness, and its metrics."""

import bisect
import itertools
import time
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from external_env._core.collector import Collector
from external_env._core.records import EpisodeState
from external_env.net._wire import protocol as wire
from external_env.net.trainer import TrainerStatus

_LATENCY_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_RETURN_WINDOW = 100
_PREFIX = "external_env_"


class Statistics:
    """What the server counts as it answers. Only ``trainer`` is set from another thread."""

    def __init__(self) -> None:
        self.trainer: TrainerStatus | None = None
        self.latencies = [0] * (len(_LATENCY_BOUNDS_S) + 1)
        self.latency_sum_s = 0.0
        self.num_episodes = self.steps_of_unknown_episodes = 0
        self.returns: deque[float] = deque(maxlen=_RETURN_WINDOW)

    def note_latency(self, seconds: float) -> None:
        self.latencies[bisect.bisect_left(_LATENCY_BOUNDS_S, seconds)] += 1
        self.latency_sum_s += seconds

    def note_ending(self, episode: EpisodeState) -> None:
        if episode.training_enabled and episode.length:
            self.num_episodes += 1
            self.returns.append(episode.total_reward)

    def note_unknown_episode(self, call: wire.CallMessage) -> None:
        """Counts the steps that a call has brought for an episode that is not open here."""
        if isinstance(call, wire.LogSteps):
            self.steps_of_unknown_episodes += len(call.rewards)
        elif isinstance(call, wire.LogAction | wire.ConfirmAction):
            self.steps_of_unknown_episodes += 1


def readiness(collector: Collector, statistics: Statistics) -> dict[str, str]:
    """Returns a word for each part. The causes go to the log, since this needs no token."""

    def word(is_on: bool, problem: str | None) -> str:
        return "failing" if problem else "ok" if is_on else "off"

    trainer, has_trainer = statistics.trainer or TrainerStatus(), statistics.trainer is not None
    policy = "closed" if collector.is_closed else "ok" if collector.is_sampled else "starting"
    return {
        "policy": policy,
        "learner": word(has_trainer or collector.batcher.num_taken > 0, trainer.learner_problem),
        "checkpoints": word(has_trainer, trainer.checkpoint_problem),
        "recorder": word(collector.buffer.is_recorded, collector.recording.problem),
    }


def is_ready(parts: Mapping[str, str]) -> bool:
    return set(parts.values()) <= {"ok", "off"}


def metrics(
    collector: Collector,
    statistics: Statistics,
    gauges: Mapping[str, float],
    calls: Mapping[str, int],
    errors: Mapping[str, int],
) -> bytes:
    """Returns Prometheus's text format, with these gauges too. No label holds a client's text."""
    trainer = statistics.trainer or TrainerStatus(steps_trained=collector.batcher.num_taken)
    values = {
        **gauges,
        "open_episodes": len(collector.episodes.open),
        "backlog": collector.backlog,
        "steps_waiting": collector.count_untaken(),
        "steps_trained_total": trainer.steps_trained,
        "steps_recorded_total": collector.recording.steps_written,
        "episodes_total": statistics.num_episodes,
    }
    if statistics.returns:
        values["episode_return_mean"] = sum(statistics.returns) / len(statistics.returns)
    if trainer.checkpoint_time is not None:
        values["checkpoint_age_seconds"] = round(time.time() - trainer.checkpoint_time, 3)
    dropped = {
        "update_failed": trainer.steps_dropped,
        "runner_died": trainer.steps_lost,
        "left_out": collector.batcher.num_discarded,
        "unknown_episode": statistics.steps_of_unknown_episodes,
        "not_recorded": collector.recording.steps_dropped,
    }
    failing = {part: word == "failing" for part, word in readiness(collector, statistics).items()}
    bounds = map(str, (*_LATENCY_BOUNDS_S, "+Inf"))
    buckets = list(zip(bounds, itertools.accumulate(statistics.latencies), strict=True))
    families = [
        *(_family(name, value=value) for name, value in values.items()),
        _labelled("steps_dropped_total", "reason", dropped),
        _labelled("failing", "part", failing),
        _labelled("finding", "id", dict.fromkeys(trainer.findings, 1)),
        _labelled("calls_total", "call", calls),
        _labelled("errors_total", "code", errors),
        HistogramMetricFamily(
            f"{_PREFIX}action_latency_seconds", "", buckets, statistics.latency_sum_s
        ),
    ]
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _family(name: str, **content: Any) -> Any:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(_PREFIX + name, "", **content)


def _labelled(name: str, label: str, values: Mapping[str, float]) -> Any:
    family = _family(name, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family
