"""``external-env check``: the conformance kit, without pytest."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from external_env import _loading, testing
from external_env.cli import _console
from external_env.errors import ConfigurationError


def check(
    target: Annotated[
        str,
        typer.Argument(
            help="A serving env, or an adapter that takes a gymnasium env.",
            metavar="MODULE:ATTRIBUTE",
        ),
    ],
    timeout: Annotated[
        float, typer.Option(help="How long each of the four trials may sample.", metavar="SECONDS")
    ] = 10.0,
    max_steps: Annotated[
        int | None,
        typer.Option(
            help="An episode must end within this many steps.", show_default="5000", min=1
        ),
    ] = None,
    endless: Annotated[
        bool, typer.Option("--endless", help="The episodes are not meant to end.")
    ] = False,
) -> None:
    """Check a serving env against the conformance rules. Exits with 1 if one fails."""
    with redirect_stdout(sys.stderr):  # Whatever the user's code prints is not the report.
        factory = _loading.load(target)
        is_adapter = _loading.wraps_an_env(factory)
        if is_adapter and (endless or max_steps):
            raise ConfigurationError(
                f"{target!r} is an adapter, and gets short episodes from the check. "
                "Leave out --endless and --max-steps."
            )
        _console.quiet_libraries()
        if is_adapter:
            report = testing.check_adapter(factory, timeout_s=timeout)
        else:
            limit: dict[str, Any] = {} if max_steps is None else {"max_steps": max_steps}
            report = testing.check_serving_env(factory, timeout_s=timeout, endless=endless, **limit)
    print(report)
    raise typer.Exit(0 if report.ok else 1)
