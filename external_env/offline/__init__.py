"""Judging a policy before it goes live. Ray is imported only for a checkpoint, or for workers."""

from external_env.offline._estimate import estimate_value
from external_env.offline._estimators import Estimate, Estimates
from external_env.offline._evaluate import Comparison, EpisodeResult, Evaluation, Scenario, evaluate
from external_env.offline._in_training import add_estimates
from external_env.offline._read import Recording
from external_env.offline._record import record_only

__all__ = [
    "Comparison",
    "EpisodeResult",
    "Estimate",
    "Estimates",
    "Evaluation",
    "Recording",
    "Scenario",
    "add_estimates",
    "estimate_value",
    "evaluate",
    "record_only",
]
