"""The ``external-env`` command. Private: its interface is the command line.

A command's module imports Ray only once its arguments are accepted, so that help is quick.
"""

import sys
from typing import Annotated, NoReturn

import typer

from external_env import __version__
from external_env._gc import collect_garbage_less_often
from external_env.cli import (
    bench,
    check,
    estimate,
    evaluate,
    export,
    gate,
    import_logs,
    new,
    serve,
    train,
)
from external_env.errors import ConfigurationError

_BAD_ARGUMENTS = 2
# Not every typer release exports this class.
_UsageError = next(cls for cls in typer.BadParameter.__mro__ if cls.__name__ == "UsageError")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
app.command()(train.train)
app.command()(serve.serve)
app.command()(evaluate.evaluate)
app.command()(export.export)
app.command("import")(import_logs.import_logs)
app.command()(estimate.estimate)
app.command()(check.check)
app.command()(new.new)
app.command()(bench.bench)
app.command()(gate.gate)
app.command()(gate.gate_table)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Reinforcement learning with RLlib on systems that run their own loop."""
    if version:
        typer.echo(f"external-env {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main() -> NoReturn:
    collect_garbage_less_often()
    try:
        status = app(prog_name="external-env", standalone_mode=False)
    except (_UsageError, ConfigurationError) as error:  # type: ignore[misc]
        message = getattr(error, "format_message", error.__str__)()
        print("external-env:", *message.split(), file=sys.stderr)
        status = _BAD_ARGUMENTS
    sys.exit(status)
