"""``external-env train``: its arguments, and its report."""

import dataclasses
import enum
import json
import math
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env import _loading
from external_env.cli._run import Run, RunFolder, Settings
from external_env.errors import ConfigurationError


class Algo(str, enum.Enum):
    pg = "pg"
    dqn = "dqn"
    ppo = "ppo"
    sac = "sac"
    appo = "appo"
    impala = "impala"


class Stack(str, enum.Enum):
    new = "new"
    old = "old"


def _setting(name: str, help: str, **limits: Any) -> Any:
    """An option that a resumed run takes from its checkpoint, and so has no default to typer."""
    return typer.Option(help=help, show_default=str(getattr(Settings, name)), **limits)


def train(
    algo: Annotated[Algo | None, _setting("algo", "The algorithm, with tuned settings.")] = None,
    serving: Annotated[
        str | None,
        _setting(
            "serving",
            "The loop: simple, part-off-policy, off-policy, multi, or module:attribute.",
            metavar="NAME",
        ),
    ] = None,
    env: Annotated[
        str | None, _setting("env", "The gymnasium env that the loop drives.", metavar="ID")
    ] = None,
    stack: Annotated[Stack | None, _setting("stack", "RLlib's API stack.")] = None,
    seed: Annotated[
        int | None, _setting("seed", "For the trainer and the loop.", min=0, max=2**31 - 1)
    ] = None,
    runners: Annotated[
        int | None, _setting("runners", "Processes that sample, each with its own loop.", min=0)
    ] = None,
    aggregators: Annotated[
        int | None,
        _setting("aggregators", "Processes that build APPO's or IMPALA's batches.", min=0),
    ] = None,
    stop_return: Annotated[
        float | None,
        typer.Option(help="Stop when the last 100 episodes average this.", metavar="R"),
    ] = None,
    max_steps: Annotated[
        int, typer.Option(help="Stop at this many steps, resumed ones included.", min=1)
    ] = 50_000,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Where the checkpoint, metrics and curve go. A run that is there is resumed.",
            show_default="a new folder in runs/",
            metavar="DIR",
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(help="Go on from this run, in its folder or in --out.", metavar="DIR"),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="Use this cluster instead of a private Ray.", metavar="HOST:PORT"),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as one JSON object.")
    ] = False,
) -> None:
    """Train a policy from a serving loop. Ctrl-C saves and stops.

    Exits with 0 when done, 1 if the stop return was missed, 2 on bad arguments.
    """
    if stop_return is not None and not math.isfinite(stop_return):
        raise ConfigurationError(f"--stop-return is {stop_return}. Pass a finite number.")
    given = {
        "algo": algo and algo.value,
        "serving": serving,
        "env": env,
        "stack": stack and stack.value,
        "seed": seed,
        "runners": runners,
        "aggregators": aggregators,
    }
    run, source, folder = _plan({k: v for k, v in given.items() if v is not None}, out, resume)

    with redirect_stdout(sys.stderr):  # Whatever the user's code prints is not the result.
        if not _loading.wraps_an_env(_loading.load(run.settings.serving)):
            if env is not None:
                raise ConfigurationError(f"{run.settings.serving!r} takes no env. Leave out --env.")
            run.settings = dataclasses.replace(run.settings, env=None)
        from external_env.cli._session import train_and_save

        outcome = train_and_save(run, source, folder, max_steps, stop_return, ray_address)

    last = run.history[-1]
    if as_json:
        result = {
            "reached": outcome.reached,
            **dataclasses.asdict(last),
            "stopped_by": outcome.stopped_by,
            "checkpoint": str(folder.checkpoint),
        }
        print(json.dumps(result))
    else:
        verdict = (
            ""
            if stop_return is None
            else f": {'reached' if outcome.reached else 'missed'} {stop_return:g}"
        )
        print(last.describe() + verdict)
        print(f"Saved in {folder.path}: checkpoint, {folder.metrics.name}, {folder.curve.name}")
    raise typer.Exit(outcome.exit_status)


def _plan(
    given: dict[str, Any], out: Path | None, resume: Path | None
) -> tuple[Run, RunFolder | None, RunFolder]:
    """The run so far, the folder that it comes from if any, and the folder that it goes to."""
    source = None if resume is None else RunFolder.containing(resume)
    folder = source if out is None else RunFolder(out.absolute())
    if folder is not None and folder.has_checkpoint():
        if source is not None and not source.path.samefile(folder.path):
            raise ConfigurationError(f"{folder.path} holds another run. Choose another --out.")
        source = folder
    run = Run(Settings(**given)) if source is None else source.read()
    for name, value in given.items():
        if (stored := getattr(run.settings, name)) != value:
            raise ConfigurationError(
                f"The run to resume has --{name} {stored}, not {value}. Leave the option out, or "
                "start a new run in another --out."
            )
    settings = run.settings
    if settings.aggregators and (
        settings.algo not in ("appo", "impala") or settings.stack == "old"
    ):
        raise ConfigurationError("--aggregators is for --algo appo or impala, on the new stack.")
    return run, source, folder or _new_folder(run.settings.algo)


def _new_folder(algo: str) -> RunFolder:
    # The process id keeps apart runs that start in the same second.
    name = f"{algo}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return RunFolder(Path("runs", name).absolute())
