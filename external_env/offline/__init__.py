"""Recordings, and judging a policy before it goes live. Only checkpoints and workers need Ray."""

from external_env._evaluation.evaluate import (
    Comparison,
    EpisodeResult,
    Evaluation,
    Scenario,
    evaluate,
)
from external_env.offline._estimate import estimate_value
from external_env.offline._estimators import Estimate, Estimates
from external_env.offline._import_logs import Imported, import_logs
from external_env.offline._in_training import add_estimates
from external_env.offline._read import Recording
from external_env.offline._record import record_only

__all__ = [
    "Comparison",
    "EpisodeResult",
    "Estimate",
    "Estimates",
    "Evaluation",
    "Imported",
    "Recording",
    "Scenario",
    "add_estimates",
    "estimate_value",
    "evaluate",
    "import_logs",
    "record_only",
]
