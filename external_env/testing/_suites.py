"""Base classes that turn a conformance check into one pytest test for each rule."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import pytest

from external_env.testing._report import (
    ADAPTER_RULES,
    SERVING_RULES,
    Report,
    Status,
    SuspectWarning,
)


class ServingEnvSuite:
    """Subclass it as ``Test...`` and set ``make``; see ``check_serving_env``.

    A rule that was not exercised is skipped. ``options`` are the check's keyword arguments.
    """

    make: ClassVar[Callable[..., Any]]
    options: ClassVar[Mapping[str, Any]] = MappingProxyType({})

    @pytest.mark.parametrize("rule", SERVING_RULES)
    def test_rule(self, rule: str) -> None:
        _conclude(_report(self, "make", "check_serving_env"), rule)


class AdapterSuite:
    """Subclass it as ``Test...`` and set ``wrap``; see ``check_adapter``.

    A rule that was not exercised is skipped. ``options`` are the check's keyword arguments.
    """

    wrap: ClassVar[Callable[..., Any]]
    options: ClassVar[Mapping[str, Any]] = MappingProxyType({})

    @pytest.mark.parametrize("rule", ADAPTER_RULES)
    def test_rule(self, rule: str) -> None:
        _conclude(_report(self, "wrap", "check_adapter"), rule)


_reports: dict[type, Report] = {}


def _report(suite: Any, factory_name: str, check_name: str) -> Report:
    """The check runs once for all the tests of a class."""
    cls = type(suite)
    if cls not in _reports:
        from external_env.testing import _checks  # Only now, since it brings Ray.

        _reports[cls] = getattr(_checks, check_name)(_factory(suite, factory_name), **cls.options)
    return _reports[cls]


def _factory(suite: object, name: str) -> Any:
    factory = getattr(type(suite), name, None)
    if factory is None:
        pytest.fail(f"Set {type(suite).__name__}.{name} to what builds your env.", pytrace=False)
    # A class, a lambda and a static method are used as they are; a method gets an instance.
    if inspect.isfunction(factory) and list(inspect.signature(factory).parameters)[:1] == ["self"]:
        return getattr(suite, name)
    return factory


def _conclude(report: Report, rule: str) -> None:
    result = report[rule]
    if result in report.failures:
        pytest.fail(str(result), pytrace=False)
    if result.status is Status.SUSPECT:
        warnings.warn(str(result), SuspectWarning, stacklevel=1)
    if result.status is Status.NOT_EXERCISED:
        pytest.skip(f"{rule} was not exercised. {result.reason}")
