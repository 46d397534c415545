"""Runs the selected checks on a baseline and a candidate."""

import dataclasses
import functools
import shutil
import statistics
import sys
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from external_env.gate.catalogue import (
    WORKLOAD_POLICY,
    WORKLOAD_SAMPLE,
    WORKLOAD_UPDATE,
    Check,
    Selection,
)
from external_env.gate.environments import Environments
from external_env.gate.installs import Install
from external_env.gate.results import CheckResult, CheckStatus, GateError, Side
from external_env.gate.sides import Saved, Source

ROLES = ("baseline", "candidate")

_SPEED_ROUNDS = 7
# Well below what a busy machine does to the median of paired runs.
_SLOWEST_RATIO = 2 / 3


@dataclass(frozen=True)
class Setup:
    """What all comparisons of one run share."""

    environments: Environments
    packages: Path
    limit_s: float | None
    on_progress: Callable[[str, str], object]
    """Hears each side's role with the check that it starts."""
    candidate_changes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Party:
    role: str
    side: Side
    checkpoints: Path
    install: Install | None
    """``None`` for a saved report."""


def run(
    setup: Setup,
    sources: Sequence[Source],
    selection: Selection,
    test_paths: Sequence[str],
    folder: Path,
) -> tuple[Side, Side]:
    """The sides work at the same time, but for the checks that they do together."""
    with ThreadPoolExecutor(len(ROLES)) as threads, ExitStack() as cleanup:
        installs = [
            _install(setup, role, source, selection, folder, cleanup)
            for role, source in zip(ROLES, sources, strict=True)
        ]
        join = functools.partial(_join, selection=selection, folder=folder)
        baseline, candidate = parties = list(threads.map(join, ROLES, sources, installs))
        inputs = _workload_inputs(setup, selection, folder, cleanup)
        alone = functools.partial(_run_alone, setup, selection, test_paths, inputs)
        list(threads.map(alone, parties))
        for check in selection.checks():
            if together := {"checkpoint": _restore, "speed": _race}.get(check.kind):
                setup.on_progress("both", check.id)
                results = together(check, baseline, candidate)
                baseline.side.results[check.id], candidate.side.results[check.id] = results
        for install in filter(None, installs):
            install.close()
    return baseline.side, candidate.side


def _install(
    setup: Setup, role: str, source: Source, selection: Selection, folder: Path, cleanup: ExitStack
) -> Install | None:
    if isinstance(source, Saved):
        return None
    changes = setup.candidate_changes if role == "candidate" else ()
    python = setup.environments.python(source, changes) if isinstance(source, Version) else source
    log = folder / f"{role}.log"
    install = Install(python, log, setup.packages, selection.framework, setup.limit_s)
    cleanup.callback(install.abort)
    return install


def _join(
    role: str, source: Source, install: Install | None, selection: Selection, folder: Path
) -> _Party:
    checkpoints = folder / f"{role}-checkpoints"
    if install is not None:
        side = install.describe(str(source))
        if isinstance(source, Version) and Version(side.ray) != source:
            raise GateError(f"The {role} imports Ray {side.ray}, not {source}. Unset PYTHONPATH.")
        return _Party(role, side, checkpoints, install)
    assert isinstance(source, Saved)
    # Copied, since this run's candidate may write where they are.
    stored = source.file.with_name("candidate-checkpoints")
    if role == "baseline":
        shutil.rmtree(checkpoints, ignore_errors=True)
        if stored.is_dir():
            shutil.copytree(stored, checkpoints)
    results = {i: result for i, result in source.side.results.items() if selection.includes(i)}
    return _Party(role, Side(str(source.file), source.side.packages, results), checkpoints, None)


def _workload_inputs(
    setup: Setup, selection: Selection, folder: Path, cleanup: ExitStack
) -> dict[str, dict[str, str]]:
    """Returns the options of the checks on a team's workload, by check.

    The sample is recorded in the gate's own environment, which has the team's simulator. One that
    an earlier run left for the same experiment is kept, so that its report can be a baseline.
    """
    inputs = {WORKLOAD_POLICY.id: {"checkpoint": str(selection.checkpoint), "cwd": str(Path.cwd())}}
    if WORKLOAD_UPDATE in selection.checks():
        experiment = Path(str(selection.experiment))
        sample = folder / f"sample-{zlib.crc32(experiment.read_bytes()):08x}"
        options = {"experiment": str(experiment), "folder": str(sample), "cwd": str(Path.cwd())}
        if not sample.is_dir():
            setup.on_progress("gate", WORKLOAD_SAMPLE.id)
            log = folder / "sample.log"
            ours = Install(Path(sys.executable), log, setup.packages, "torch", setup.limit_s)
            cleanup.callback(ours.abort)
            result = ours.run(WORKLOAD_SAMPLE, **options)
            ours.close()
            if result.status is not CheckStatus.PASSED:
                raise GateError(f"Cannot record a sample for {experiment}: {result.detail}")
        inputs[WORKLOAD_UPDATE.id] = options
    return inputs


def _run_alone(
    setup: Setup,
    selection: Selection,
    paths: Sequence[str],
    inputs: dict[str, dict[str, str]],
    party: _Party,
) -> None:
    if party.install is None:
        return
    results = party.side.results
    for check in selection.checks():
        setup.on_progress(party.role, check.id)
        if check.kind == "checkpoint":
            shutil.rmtree(_checkpoint(party, check), ignore_errors=True)
            results[check.id] = party.install.run(check, save_to=str(_checkpoint(party, check)))
        elif check.kind != "speed":
            results[check.id] = party.install.run(check, **inputs.get(check.id, {}))
    if paths:
        results |= party.install.run_tests(
            paths, selection.only, lambda test: setup.on_progress(party.role, test)
        )


def _checkpoint(party: _Party, check: Check) -> Path:
    return party.checkpoints / "-".join(check.arguments)


def _restore(check: Check, baseline: _Party, candidate: _Party) -> tuple[CheckResult, CheckResult]:
    """Each side has saved a checkpoint and read it back. Now the candidate reads the baseline's."""
    old, new = (party.side.results.get(check.id) for party in (baseline, candidate))
    stored = _checkpoint(baseline, check)
    if candidate.install is None or old is None or new is None:
        return (CheckResult(CheckStatus.UNSUPPORTED, "the saved report cannot take part"),) * 2
    if old.status is not CheckStatus.PASSED or new.status is not CheckStatus.PASSED:
        return old, new
    if not stored.is_dir():
        return (
            CheckResult(CheckStatus.UNSUPPORTED, "the saved report has no checkpoints beside it"),
        ) * 2
    new = candidate.install.run(check, restore_from=str(stored))
    versions = f"saved on Ray {baseline.side.ray}, restored on Ray {candidate.side.ray}"
    return old, dataclasses.replace(new, detail=": ".join(filter(None, (versions, new.detail))))


def _race(check: Check, baseline: _Party, candidate: _Party) -> tuple[CheckResult, CheckResult]:
    if baseline.install is None or candidate.install is None:
        return (CheckResult(CheckStatus.UNSUPPORTED, "a saved report cannot be timed again"),) * 2
    rounds = []
    for _ in range(_SPEED_ROUNDS):
        old, new = baseline.install.run(check), candidate.install.run(check)
        if not (old.status is new.status is CheckStatus.PASSED):
            return old, new
        rounds.append((old.values["steps_per_s"], new.values["steps_per_s"]))
    ratio = statistics.median(after / before for before, after in rounds)
    before, after = (
        f"{statistics.median(each):,.0f} steps/s" for each in zip(*rounds, strict=True)
    )
    status = CheckStatus.PASSED if ratio >= _SLOWEST_RATIO else CheckStatus.FAILED
    return CheckResult(CheckStatus.PASSED, before), CheckResult(
        status, f"{after}, {ratio:.2f} times the baseline"
    )
