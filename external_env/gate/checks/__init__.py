"""The checks, which run inside a side. One passes by returning; ``catalogue`` lists them."""

from typing import Any

import numpy as np

from external_env._messages import brief
from external_env.gate.results import CheckStatus


class Verdict(Exception):
    """Ends a check without a pass. Any other exception ends it as an error."""

    def __init__(self, detail: str, status: CheckStatus = CheckStatus.FAILED) -> None:
        super().__init__(detail)
        self.status = status


def expect(what: str, actual: Any, expected: Any) -> None:
    try:
        np.testing.assert_equal(actual, expected)
    except AssertionError:
        raise Verdict(f"{what}: expected {_show(expected)}, got {_show(actual)}") from None


def expect_close(what: str, actual: Any, expected: Any) -> None:
    if np.shape(actual) != np.shape(expected) or not np.allclose(actual, expected, atol=5e-5):
        raise Verdict(f"{what}: expected {_show(expected)}, got {_show(actual)}")


def _show(value: Any) -> str:
    return brief(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
