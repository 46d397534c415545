"""The outcome of a run, and ``report.json``, in which it is stored."""

import dataclasses
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from external_env._messages import describe
from external_env._storage.files import require_version
from external_env.errors import ConfigurationError
from external_env.gate.catalogue import PYTEST, kind_of
from external_env.gate.findings import Finding, Severity
from external_env.gate.results import GateError, Side

FORMAT_VERSION = 1


@dataclass
class GateReport:
    baseline: Side
    candidate: Side
    findings: list[Finding]
    options: list[str] = field(default_factory=list)
    """What a command needs, beside the two sides, to run a check as this run did."""
    test_paths: list[str] = field(default_factory=list)
    stale_allowances: list[str] = field(default_factory=list)

    def count(self, severity: Severity) -> int:
        return sum(finding.counts_as(severity) for finding in self.findings)

    @property
    def exit_status(self) -> int:
        if self.count(Severity.REGRESSION) or self.count(Severity.FAULT):
            return 1
        return 2 if self.count(Severity.UNJUDGED) else 0

    def reproduce(self, finding: Finding) -> str:
        sides = "--baseline", self.baseline.spec, "--candidate", self.candidate.spec
        paths = self.test_paths if kind_of(finding.check) == PYTEST else []
        arguments = *sides, *self.options, "--only", finding.check, *paths
        return shlex.join(["external-env", "gate", *arguments])

    def to_json(self) -> str:
        stored = {"format_version": FORMAT_VERSION, "exit_status": self.exit_status}
        fields = dataclasses.asdict(self)
        for row, finding in zip(fields["findings"], self.findings, strict=True):
            row["reproduce"] = self.reproduce(finding)
        return json.dumps(stored | fields, indent=1) + "\n"


def read(path: Path) -> GateReport:
    try:
        stored = json.loads(path.read_bytes())
        require_version(path, stored["format_version"], FORMAT_VERSION)
        report = msgspec.convert(stored, GateReport)
        if not (report.baseline.ray and report.candidate.ray):
            raise ValueError("it names no Ray")
    except ConfigurationError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise GateError(f"{path} is not a report of the gate ({describe(error)}).") from error
    return report
