"""``external-env gate`` and ``gate-table``: their arguments."""

import enum
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from external_env.cli import _console
from external_env.errors import ConfigurationError
from external_env.gate import environments, render, report, run, sides
from external_env.gate.catalogue import Selection

_COULD_NOT_RUN = 2
_SIDE = "A Ray version, latest, current, a Python interpreter, or a saved report."


class Framework(str, enum.Enum):
    torch = "torch"
    tf2 = "tf2"


def gate(
    candidate: Annotated[str, typer.Option(help=_SIDE, metavar="B")],
    tests: Annotated[
        list[str] | None,
        typer.Argument(help="Your own tests, to run on both sides.", metavar="[PYTEST_PATHS]..."),
    ] = None,
    baseline: Annotated[str, typer.Option(help="Likewise.", metavar="A")] = sides.CURRENT,
    quick: Annotated[
        bool, typer.Option("--quick", help="Leave out learning, checkpoints and speed.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just these checks; * stands for any text.", metavar="CHECK"),
    ] = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option("--with", help="Add this to the environments.", metavar="REQUIREMENT"),
    ] = None,
    allow: Annotated[
        Path | None, typer.Option(help="A TOML file of accepted findings.", metavar="FILE")
    ] = None,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Find the release that brought each regression.")
    ] = False,
    framework: Annotated[
        Framework, typer.Option(help="tf2 checks the old API stack with TensorFlow.")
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
    request = run.Request(
        baseline=baseline,
        candidate=candidate,
        selection=Selection(quick, framework.value, tuple(only or ())),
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
        with _console.status() as show:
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
