"""What counts as a regression, what an allow file does to it, and where bisection lands."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from external_env.gate import allow
from external_env.gate.bisection import first_showing
from external_env.gate.catalogue import Selection
from external_env.gate.findings import Finding, Severity, compare
from external_env.gate.report import GateReport
from external_env.gate.results import CheckResult, CheckStatus, GateError, Side

CHECK, DATA, KEYS = (
    "contract/new/end-flags",
    "fingerprint/new/sample",
    "fingerprint/new/metric-keys",
)


def report_of(check, old, new):
    sides = [Side("", {"ray": "2"}, {check: result} if result else {}) for result in (old, new)]
    return GateReport(*sides, compare(*sides))


def passing(**values):
    return CheckResult(CheckStatus.PASSED, values=values)


@pytest.mark.parametrize(("old", "new"), list(itertools.product([*CheckStatus, None], repeat=2)))
def test_the_exit_status_for_every_pair_of_endings(old, new):
    if old is CheckStatus.PASSED:
        expected = 0 if new is CheckStatus.PASSED else 1
    else:
        expected = 2 if new in (CheckStatus.ERROR, CheckStatus.TIMED_OUT) else 0
    report = report_of(CHECK, old and CheckResult(old), new and CheckResult(new))
    assert report.exit_status == expected
    assert bool(report.findings) == (old != new or expected == 2)


@pytest.mark.parametrize(
    ("new", "summary"),
    [
        ({"dtype": "float64", "values": [1.0, 2.0]}, 'dtype was "float32", is "float64"'),
        ({"dtype": "float32", "values": [1.0, 2.01]}, "values[1] was 2, is 2.01"),
        ({"dtype": "float32", "values": [1.0, None]}, "values[1] was 2, is null"),
        ({"dtype": "float32", "values": [1.0]}, "values was [1.0, 2.0], is [1.0]"),
    ],
)
def test_changed_training_data_is_a_regression_though_both_sides_pass(new, summary):
    old = passing(rewards={"dtype": "float32", "values": [1.0, 2.0]})
    findings = report_of(DATA, old, passing(rewards=new)).findings
    assert findings == [Finding(DATA, Severity.REGRESSION, summary, "rewards")]


def test_rounding_is_no_change():
    assert report_of(DATA, passing(x=[0.1, 0.0]), passing(x=[0.1000001, 1e-8])).findings == []


def test_a_lost_column_is_a_regression_but_a_new_one_or_a_metric_is_only_listed():
    def severities(check):
        findings = report_of(check, passing(lost=1), passing(new=1)).findings
        return {finding.key: finding.severity for finding in findings}

    assert severities(DATA) == {"lost": Severity.REGRESSION, "new": Severity.CHANGE}
    assert severities(KEYS) == {"lost": Severity.CHANGE, "new": Severity.CHANGE}


def test_an_entry_allows_what_it_names_and_nothing_else():
    report = report_of(DATA, passing(a=1, b=1), passing(a=2, b=2))
    report.findings = allow.apply([allow.Allowance(f"{DATA}:a", "known")], report.findings)
    assert [finding.allowed_because for finding in report.findings] == ["known", ""]
    assert report.exit_status == 1
    report.findings = allow.apply([allow.Allowance("fingerprint/*/sample", "all")], report.findings)
    assert report.exit_status == 0


def test_brackets_in_a_test_id_are_just_text():
    finding = Finding("pytest/t.py::test[a]", Severity.REGRESSION, "")
    assert allow.Allowance("pytest/t.py::test[a]", "x").covers(finding)
    assert not allow.Allowance("pytest/t.py::test[ab]", "x").covers(finding)


def test_an_entry_is_stale_unless_it_is_used_or_its_check_was_left_out():
    names = [CHECK, "contract/old/*", "learning/*", "contract/tf2/*", "probe/misspelt"]
    entries = [allow.Allowance(name, "x") for name in names]
    findings = [Finding(CHECK, Severity.REGRESSION, "")]
    stale = allow.stale(entries, findings, Selection(quick=True))
    assert stale == ["contract/old/*", "probe/misspelt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_allow_file_opens_however_an_editor_saved_it(tmp_path, encoding):
    text = '[[allow]]\r\ncheck = " probe/* "\r\nreason = "geprüft"\r\n'
    (tmp_path / "allow.toml").write_bytes(text.encode(encoding))
    assert allow.read(tmp_path / "allow.toml") == [allow.Allowance("probe/*", "geprüft")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[allow]]\ncheck = "a"', "Entry 1 .* needs a check and a reason"),
        ('[[allow]]\ncheck = "a"\nreason = " "', "Entry 1 .* needs a check and a reason"),
        ('[[alow]]\ncheck = "a"\nreason = "b"', r"only \[\[allow\]\] tables"),
        ("probe/policy-server: gone", "as TOML.*line 1"),
    ],
)
def test_a_bad_allow_file_is_refused(tmp_path, text, message):
    (tmp_path / "allow.toml").write_text(text)
    with pytest.raises(GateError, match=message):
        allow.read(tmp_path / "allow.toml")


@given(st.data())
def test_bisection_finds_the_release_or_every_one_that_it_may_be(data):
    releases = range(data.draw(st.integers(1, 40)))
    first = data.draw(st.sampled_from(releases))
    broken, tried = data.draw(st.sets(st.sampled_from(releases))), []

    def shows(release):
        tried.append(release)
        return None if release in broken else release >= first

    suspects = first_showing(releases, shows)
    assert first in suspects
    assert set(suspects[:-1]) <= broken
    assert len(set(tried) - broken) <= 6
