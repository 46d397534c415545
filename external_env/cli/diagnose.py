"""``external-env diagnose``: what a stored run's training says about it."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from external_env._output.console import print_json
from external_env.cli import _options as options
from external_env.errors import ConfigurationError
from external_env.training.folder import RunFolder
from external_env.training.pictures import draw_diagnosis
from external_env.training.result import findings_as_text


def diagnose(
    path: Annotated[Path, typer.Argument(help="A run's folder, or its checkpoint.", metavar="RUN")],
    plot: Annotated[
        Path | None,
        typer.Option(help="The picture.", metavar="FILE", show_default="diagnosis.png in the run"),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what is wrong with a run, and draw its return, critic, entropy and actions."""
    try:
        folder = RunFolder.containing(path)
    except ConfigurationError:
        raise ConfigurationError(f"There is no run in {path}: it has no checkpoint.") from None
    run, plot = folder.read(), plot or folder.path / "diagnosis.png"
    findings = run.findings()
    if as_json:
        print_json({"diagnosis": list(map(dataclasses.asdict, findings)), "picture": str(plot)})
    else:
        print(f"{run.settings.describe()}: {run.describe()}\n")
        print(findings_as_text(findings) or run.why_no_findings())
    draw_diagnosis(run, plot)
    if not as_json:
        print(f"\nThe picture is in {plot}")
