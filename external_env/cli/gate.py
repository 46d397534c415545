"""``external-env gate`` and ``gate-table``: their arguments."""

import enum
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from external_env._output import console
from external_env.errors import ConfigurationError
from external_env.gate import environments, render, report, run, sides
from external_env.gate.catalogue import Selection

_COULD_NOT_RUN = 2
_SIDE = "It is a version, latest, current, a Python interpreter, or a saved report."
_SIDES, _CHECKS = "The two sides", "Checks"


class Framework(str, enum.Enum):
    torch = "torch"
    tf2 = "tf2"


def gate(
    tests: Annotated[
        list[str] | None,
        typer.Argument(help="Your own tests, to run on both sides.", metavar="PYTEST_PATH"),
    ] = None,
    candidate: Annotated[
        str | None,
        typer.Option(help=f"The Ray to try. {_SIDE}", metavar="B", rich_help_panel=_SIDES),
    ] = None,
    baseline: Annotated[
        str,
        typer.Option(help=f"The Ray to compare with. {_SIDE}", metavar="A", rich_help_panel=_SIDES),
    ] = sides.CURRENT,
    candidate_with: Annotated[
        list[str] | None,
        typer.Option(
            help="Install this on the candidate alone, such as 'numpy==2.2.6'. It may be repeated.",
            metavar="REQUIREMENT",
            rich_help_panel=_SIDES,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            help="Also compare the update of this experiment file, on a sample from its env.",
            metavar="FILE",
            rich_help_panel=_CHECKS,
        ),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            help="Also compare the outputs of this run's or checkpoint's policy.",
            metavar="RUN",
            rich_help_panel=_CHECKS,
        ),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick", help="Leave out the checks that take long.", rich_help_panel=_CHECKS
        ),
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run just these checks; * stands for any text.",
            metavar="CHECK",
            rich_help_panel=_CHECKS,
        ),
    ] = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            help="Install this package or folder on both sides. It may be repeated.",
            metavar="REQUIREMENT",
            rich_help_panel=_SIDES,
        ),
    ] = None,
    allow: Annotated[
        Path | None, typer.Option(help="A TOML file of accepted findings.", metavar="FILE")
    ] = None,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Find the release that brought each regression.")
    ] = False,
    framework: Annotated[
        Framework,
        typer.Option(help="tf2 checks the old API stack with TensorFlow.", rich_help_panel=_CHECKS),
    ] = Framework.torch,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="The time limit of each check.", show_default="its own", metavar="SECONDS"
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(
            help="Where environments are kept.", show_default="~/.cache/external-env", metavar="DIR"
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where the reports go.", metavar="DIR")] = Path(
        "gate-report"
    ),
) -> None:
    """Find what changes for external envs between two Ray installs.

    Exits with 0 if nothing regresses, 1 if something does, 2 if the gate could not run.
    """
    if timeout is not None and not 0 < timeout < 1e6:
        raise ConfigurationError(f"--timeout is {timeout}. Pass seconds above 0.")
    if not (candidate or candidate_with):
        raise ConfigurationError("Say what to try, with --candidate or --candidate-with.")
    workload = [str(path.absolute()) if path else None for path in (config, checkpoint)]
    request = run.GateRequest(
        baseline=baseline,
        candidate=candidate or baseline,
        candidate_changes=tuple(candidate_with or ()),
        selection=Selection(quick, framework.value, tuple(only or ()), *workload),
        test_paths=tests or [],
        requirements=requirements or [],
        limit_s=timeout,
        allow_file=allow,
        bisect=bisect,
        cache=(cache or environments.default_cache()).absolute(),
        out=out.absolute(),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended.
    try:
        with console.status() as show:
            outcome = run.run(
                request,
                lambda line: print(line, file=sys.stderr),
                lambda *who: show(": ".join(who)),
            )
    except ConfigurationError:
        raise
    except Exception:  # Python's own status would be 1, which here means a regression.
        traceback.print_exc()
        raise typer.Exit(_COULD_NOT_RUN) from None
    render.terminal(outcome, Console(highlight=False))
    print(f"Saved in {out}: report.json, report.md, junit.xml, and each side's log")
    raise typer.Exit(outcome.exit_status)


def gate_table(
    reports: Annotated[list[Path], typer.Argument(help="The gate's report.json files.")],
) -> None:
    """Print a Markdown table of what works on each Ray release in the gate's reports."""
    print(render.compatibility_table(map(report.read, reports)))
