"""Runs the user's pytest files inside a worker, and reports each test as it starts and ends."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

from external_env.gate.catalogue import PYTEST, Selection
from external_env.gate.results import CheckResult, CheckStatus
from external_env.testing.plugin import GATE_METRIC


def run(say: Callable[..., None], paths: list[str], only: list[str], done: list[str]) -> None:
    """The last message is the result of the run as a whole, under the id ``PYTEST``."""
    reporter = _Reporter(say, Selection(only=tuple(only)), set(done))
    try:
        import pytest
    except ImportError:
        reporter.report(PYTEST, CheckResult(CheckStatus.ERROR, "pytest is not installed"))
        return
    options = ["-p", "no:cacheprovider", "--maxfail=0", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        options.append("-n0")  # One at a time, so that a hang or a crash has a name.
    status = pytest.main([*options, "--", *paths], plugins=[reporter])
    # A failing test has a result of its own. So has each test that an earlier worker ran.
    if status == pytest.ExitCode.TESTS_FAILED and reporter.has_failures:
        status = pytest.ExitCode.OK
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and (done or only):
        status = pytest.ExitCode.OK
    if status == pytest.ExitCode.OK:
        reporter.report(PYTEST, CheckResult(CheckStatus.PASSED))
    else:
        name = getattr(status, "name", status)
        reporter.report(PYTEST, CheckResult(CheckStatus.ERROR, f"pytest ended with {name}"))


class _Reporter:
    """A pytest plugin."""

    def __init__(self, say: Callable[..., None], selection: Selection, done: set[str]) -> None:
        self.has_failures = False
        self._say, self._selection, self._done = say, selection, done
        self._result: CheckResult | None = None

    def report(self, check_id: str, result: CheckResult) -> None:
        self.has_failures |= result.status in (CheckStatus.FAILED, CheckStatus.ERROR)
        self._say(ended=check_id, result=dataclasses.asdict(result))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.report(
                f"{PYTEST}/{report.nodeid}", CheckResult(CheckStatus.ERROR, _reason(report))
            )

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        ids = {item: f"{PYTEST}/{item.nodeid}" for item in items}
        items[:] = [
            i for i in items if self._selection.includes(ids[i]) and ids[i] not in self._done
        ]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._result = None
        self._say(started=f"{PYTEST}/{nodeid}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._result is not None and self._result.status is CheckStatus.FAILED:
            return
        if report.failed:
            status = CheckStatus.FAILED if report.when == "call" else CheckStatus.ERROR
            self._result = CheckResult(status, _reason(report))
        elif report.skipped:
            self._result = CheckResult(CheckStatus.UNSUPPORTED, _reason(report))
        elif report.when == "call":
            metrics = dict(each for name, each in report.user_properties if name == GATE_METRIC)
            self._result = CheckResult(CheckStatus.PASSED, values=metrics)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        never_ran = CheckResult(CheckStatus.UNSUPPORTED, "it was not run")
        self.report(f"{PYTEST}/{nodeid}", self._result or never_ran)


def _reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}"
    if isinstance(report.longrepr, tuple):  # A skip's file, line and reason.
        return str(report.longrepr[-1])
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message)
    return str(report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip())
