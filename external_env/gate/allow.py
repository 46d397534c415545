"""The allow file: findings that a team knows of and accepts."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from external_env.gate.catalogue import CHECKS, Selection, matches
from external_env.gate.findings import Finding
from external_env.gate.results import GateError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Allowance:
    check: str
    """A check's id or a finding's name, with ``*`` for any text."""
    reason: str

    def covers(self, finding: Finding) -> bool:
        return matches(self.check, finding.name) or matches(self.check, finding.check)


def read(path: Path) -> list[Allowance]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GateError(f"Cannot read the allow file {path} as TOML in UTF-8: {error}") from error
    tables = document.pop("allow", [])
    if document or not isinstance(tables, list):
        raise GateError(f"{path} may hold only [[allow]] tables, each with a check and a reason.")
    for number, table in enumerate(tables, 1):
        is_whole = isinstance(table, dict) and table.keys() == {"check", "reason"}
        if not (is_whole and all(isinstance(v, str) and v.strip() for v in table.values())):
            raise GateError(
                f"Entry {number} of {path} is {table!r}. It needs a check and a reason, both text."
            )
    return [Allowance(table["check"].strip(), table["reason"].strip()) for table in tables]


def apply(entries: Sequence[Allowance], findings: Sequence[Finding]) -> list[Finding]:
    def reason(finding: Finding) -> str:
        return next((entry.reason for entry in entries if entry.covers(finding)), "")

    return [dataclasses.replace(each, allowed_because=reason(each)) for each in findings]


def stale(
    entries: Sequence[Allowance], findings: Sequence[Finding], selection: Selection
) -> list[str]:
    """Entries that cover nothing, but for those whose checks this run left out."""

    def was_left_out(entry: Allowance) -> bool:
        named = [check for check in CHECKS if matches(entry.check.partition(":")[0], check)]
        return not any(map(selection.includes, named or [entry.check]))

    return [e.check for e in entries if not (any(map(e.covers, findings)) or was_left_out(e))]
