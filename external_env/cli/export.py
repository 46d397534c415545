"""``external-env export``: a trained policy as one ONNX file."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from external_env._output import console
from external_env._process.libraries import quiet_libraries
from external_env.errors import ConfigurationError


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a checkpoint.", metavar="RUN")],
    file: Annotated[Path, typer.Argument(help="The file to write.", metavar="FILE.onnx")],
    agent: Annotated[
        str | None, typer.Option(help="Write only this agent's policy.", metavar="ID")
    ] = None,
) -> None:
    """Write a policy as one ONNX file, which acts without Ray or torch."""
    if file.is_dir():
        raise ConfigurationError(f"{file} is a folder. Name a file, such as policy.onnx.")
    with redirect_stdout(sys.stderr):
        quiet_libraries()
        from external_env._inference.networks import session_of
        from external_env.policy import Policy

        Policy.load(run).export(file, agent=agent)
    session, _ = session_of(file.read_bytes())
    print(f"Wrote {file}, and verified that it gives the checkpoint's actions.")
    console.print_table(
        ("", "Name", "Type", "Shape"),
        [
            (
                kind,
                each.name,
                each.type.removeprefix("tensor(")[:-1],
                " x ".join(map(str, each.shape)),
            )
            for kind, listed in (("input", session.get_inputs()), ("output", session.get_outputs()))
            for each in listed
        ],
    )
