"""The options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env.cli._run import Settings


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


def setting(name: str, help: str, **limits: Any) -> Any:
    """An option that a resumed run takes from its checkpoint, and so has no default to typer."""
    return typer.Option(help=help, show_default=str(getattr(Settings, name)), **limits)


AlgoOption = Annotated[Algo | None, setting("algo", "The algorithm, with tuned settings.")]
StackOption = Annotated[Stack | None, setting("stack", "RLlib's API stack.")]
Seed = Annotated[int | None, setting("seed", "For the trainer and the loop.", min=0, max=2**31 - 1)]
Runners = Annotated[
    int | None, setting("runners", "Processes that sample, each with its own env.", min=0)
]
Aggregators = Annotated[
    int | None, setting("aggregators", "Processes that build APPO's or IMPALA's batches.", min=0)
]
StopReturn = Annotated[
    float | None, typer.Option(help="Stop when the last 100 episodes average this.", metavar="R")
]
Out = Annotated[
    Path | None,
    typer.Option(
        help="Where the checkpoint, metrics and curve go. A run that is there is resumed.",
        show_default="a new folder in runs/",
        metavar="DIR",
    ),
]
Resume = Annotated[
    Path | None,
    typer.Option(
        help="Go on from this run or checkpoint, in its folder or in --out.", metavar="DIR"
    ),
]
Record = Annotated[
    Path | None, typer.Option(help="Write every step here, as Parquet.", metavar="DIR")
]
CheckpointEvery = Annotated[
    float, typer.Option(help="How often the run is saved.", metavar="SECONDS", min=0)
]
Keep = Annotated[
    int,
    typer.Option(help="How many checkpoints are kept, the latest included.", metavar="N", min=1),
]
RayAddress = Annotated[
    str | None, typer.Option(help="Use this cluster instead of a private Ray.", metavar="HOST:PORT")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Plot = Annotated[
    Path | None, typer.Option(help="Draw the result into this picture.", metavar="FILE")
]
