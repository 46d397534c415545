"""The ``external-env`` command. Private: its interface is the command line.

A command's module imports Ray only once its arguments are accepted, so that help is quick.
"""

import functools
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from external_env import __version__
from external_env._process.garbage import collect_garbage_less_often
from external_env.cli import (
    bench,
    check,
    diagnose,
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


class _BareFlags:
    """Leaves out the ``<bool>`` that typer would show after a flag, as if it took a value."""

    def get_params(self, context: Any) -> Any:
        params = super().get_params(context)  # type: ignore[misc]
        for each in params:
            if getattr(each, "is_flag", False):
                each.metavar = ""
        return params


class _Group(_BareFlags, TyperGroup):
    pass


class _Command(_BareFlags, TyperCommand):
    pass


app = typer.Typer(
    cls=_Group, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
_add = functools.partial(app.command, cls=_Command)
_add()(train.train)
_add()(serve.serve)
_add()(diagnose.diagnose)
_add()(evaluate.evaluate)
_add()(export.export)
_add("import")(import_logs.import_logs)
_add()(estimate.estimate)
_add()(check.check)
_add()(new.new)
_add()(bench.bench)
_add()(gate.gate)
_add()(gate.gate_table)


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
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    try:
        status: int | None = app(arguments, prog_name="external-env", standalone_mode=False)
    except (_UsageError, ConfigurationError) as error:  # type: ignore[misc]
        message = getattr(error, "format_message", error.__str__)()
        print("external-env:", *message.split(), file=sys.stderr)
        status = _BAD_ARGUMENTS
    return status or 0
