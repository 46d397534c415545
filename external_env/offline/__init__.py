"""Recordings, and judging a policy before it goes live. Only checkpoints and workers need Ray."""

from typing import TYPE_CHECKING

from external_env._importing import lazy_names

if TYPE_CHECKING:
    from external_env._evaluation.evaluate import evaluate
    from external_env._evaluation.results import Comparison, EpisodeResult, Evaluation, Scenario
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

# On first use, since estimates bring scikit-learn, and the importer DuckDB.
__getattr__ = lazy_names(
    __name__,
    {
        ".._evaluation.evaluate": "evaluate",
        ".._evaluation.results": "Comparison EpisodeResult Evaluation Scenario",
        "._estimate": "estimate_value",
        "._estimators": "Estimate Estimates",
        "._import_logs": "Imported import_logs",
        "._in_training": "add_estimates",
        "._read": "Recording",
        "._record": "record_only",
    },
)
