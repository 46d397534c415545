"""The four outputs, and the stored format."""

import io
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from external_env import ConfigurationError
from external_env.gate import render, report
from external_env.gate.findings import compare
from external_env.gate.results import CheckResult, CheckStatus, Side

SAMPLE = Path(__file__).parents[1] / "samples" / "gate-report-v1.json"
AWKWARD = "a|b <img src=x> [/red] ``` $(x) 'q' @team *é*"
TEST_ID = f"pytest/t.py::test[{AWKWARD}]"


@pytest.fixture
def awkward():
    passed = CheckResult(CheckStatus.PASSED)
    old = {TEST_ID: passed, "probe/policy-server": passed}
    new = {
        TEST_ID: CheckResult(CheckStatus.FAILED, f"{AWKWARD}\n\x1b[2J\x00"),
        "probe/policy-server": passed,
        "contract/new/shutdown": CheckResult(CheckStatus.ERROR, "boom"),
        "probe/offline-estimators": CheckResult(CheckStatus.UNSUPPORTED, "absent"),
    }
    sides = Side("old dir/python", {"ray": "2.1"}, old), Side("2.2", {"ray": "2.2"}, new)
    return report.GateReport(*sides, compare(*sides), ["--with", "x<2"], ["t.py"], ["probe/gone"])


def test_the_command_that_reproduces_a_finding_survives_a_shell(awkward):
    assert shlex.split(awkward.reproduce(awkward.findings[0])) == [
        *("external-env", "gate", "--baseline", "old dir/python", "--candidate", "2.2"),
        *("--with", "x<2", "--only", TEST_ID, "t.py"),
    ]


def test_the_terminal_shows_text_as_text(awkward):
    console = Console(file=io.StringIO(), width=60)
    render.terminal(awkward, console)
    text = console.file.getvalue()
    assert f"{TEST_ID}  passed -> failed: {AWKWARD}" in text
    assert "\x1b" not in text
    assert "probe/gone is allowed, but was not found" in text
    assert "Ray 2.1 to 2.2: 1 regression, and 1 could not run" in text


def test_markdown_shows_text_as_text(awkward):
    tokens = MarkdownIt("commonmark").enable("table").parse(render.markdown(awkward))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert TEST_ID in [child.content for child in inline]
    commands = next(token.content for token in tokens if token.type == "fence")
    assert commands.splitlines()[0] == awkward.reproduce(awkward.findings[0])


def test_junit_has_a_case_for_each_check(awkward):
    (suite,) = ElementTree.fromstring(render.junit(awkward))
    cases = {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}
    assert cases == {
        TEST_ID: ["failure"],
        "contract/new/shutdown": ["error"],
        "probe/policy-server": [],
        "probe/offline-estimators": ["skipped", "system-out"],
    }
    counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["4", "1", "1", "1"]
    assert suite.find("properties/property[@name='candidate.ray']").get("value") == "2.2"


def test_a_report_comes_back_as_it_was_stored(awkward, tmp_path):
    (tmp_path / "report.json").write_text(awkward.to_json())
    assert report.read(tmp_path / "report.json") == awkward


def test_a_report_of_format_1_opens_whole():
    stored, opened = json.loads(SAMPLE.read_text()), report.read(SAMPLE)
    assert (opened.baseline.ray, opened.candidate.ray, opened.exit_status) == (
        "2.38.0",
        "2.61.0",
        1,
    )
    assert json.loads(opened.to_json()) | {"format_version": 1} == stored


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 99}', "Upgrade external-env"), ("[]", "not a report"), ("", "not a rep")],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ConfigurationError, match=message):
        report.read(tmp_path / "report.json")


def test_the_compatibility_table_has_a_row_for_each_release(run):
    header, _, old, new = run("gate-table", SAMPLE).stdout.splitlines()
    column = header.split("|").index(" stock-external-env ")
    assert [row.split("|")[1 :: column - 1][:2] for row in (old, new)] == [
        [" 2.38.0 ", " yes "],
        [" 2.61.0 ", " no "],
    ]


def report_of(old, new):
    sides = Side("a", {"ray": "2.1"}, old), Side("b", {"ray": "2.2"}, new)
    return report.GateReport(*sides, compare(*sides))


def printed(outcome):
    console = Console(file=io.StringIO())
    render.terminal(outcome, console)
    return console.file.getvalue().splitlines()


def test_a_report_begins_with_the_earliest_difference_and_has_one_line_for_each_check():
    def results(number):
        names = "weights after resuming", "term loss", "value_targets", "weights after two updates"
        values = {name: [number] for name in names}
        checks = "update/new/ppo-discrete", "update/new/ppo-camera"
        return dict.fromkeys(checks, CheckResult(CheckStatus.PASSED, values=values))

    lines = printed(report_of(results(1.0), results(2.0)))
    assert lines[:2] == [
        "Ray 2.1 to 2.2: 2 regressions",
        "  Likely cause: advantages and value targets, in PPO, on the new API stack (2 checks). "
        "update/new/ppo-discrete:value_targets: [0] was 1, is 2",
    ]
    assert [line.endswith("(and 3 more)") for line in lines if line.startswith("regr")] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("recipe", "exit_status"), [(CheckStatus.PASSED, 0), (CheckStatus.FAILED, 1)]
)
def test_a_fault_of_both_sides_fails_the_gate_only_if_our_recipe_has_it(recipe, exit_status):
    results = {
        "known/new/impala-stock": CheckResult(CheckStatus.FAILED, "the value is 1.5"),
        "known/new/impala-recipe": CheckResult(recipe, "the value is 1.5"),
    }
    outcome = report_of(results, results)
    text = "\n".join(printed(outcome)[:3])
    assert outcome.exit_status == exit_status
    assert "RLlib's own class learns a wrong answer for IMPALA (new stack)." in text
    assert ("Our recipe learns the right one." in text) == (not exit_status)
