"""Tools for testing serving envs: conformance checks, pytest suites, and real runners to sample.

Names are imported on first use, since pytest loads this package in everybody's test runs.
Hypothesis strategies are in ``external_env.testing.strategies``.
"""

from typing import TYPE_CHECKING

from external_env._importing import lazy_names

if TYPE_CHECKING:
    from external_env.testing._checks import check_adapter, check_recording, check_serving_env
    from external_env.testing._learning import assert_learns
    from external_env.testing._report import (
        ConformanceError,
        Report,
        Result,
        Status,
        SuspectWarning,
    )
    from external_env.testing._rig import Rig, SampledStep
    from external_env.testing._suites import AdapterSuite, ServingEnvSuite

__all__ = [
    "AdapterSuite",
    "ConformanceError",
    "Report",
    "Result",
    "Rig",
    "SampledStep",
    "ServingEnvSuite",
    "Status",
    "SuspectWarning",
    "assert_learns",
    "check_adapter",
    "check_recording",
    "check_serving_env",
]

__getattr__ = lazy_names(
    __name__,
    {
        "._checks": "check_adapter check_recording check_serving_env",
        "._learning": "assert_learns",
        "._report": "ConformanceError Report Result Status SuspectWarning",
        "._rig": "Rig SampledStep",
        "._suites": "AdapterSuite ServingEnvSuite",
    },
)
