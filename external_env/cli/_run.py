"""Runs what ``train`` or ``serve`` has set up, and prints the result."""

import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import NoReturn

import typer

from external_env._output.console import print_json
from external_env.training.launch import OpenRun


def run_and_report(opening: AbstractContextManager[OpenRun], *, as_json: bool) -> NoReturn:
    with redirect_stdout(sys.stderr), opening as opened:  # The user's code may print.
        result = opened.train()
    if as_json:
        print_json(result.as_json())
    else:
        print(*result.lines(), sep="\n")
    raise typer.Exit(result.exit_status)
