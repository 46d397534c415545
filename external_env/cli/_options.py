"""The options that several commands share."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env.errors import ConfigurationError
from external_env.training.settings import (
    ALGORITHMS,
    OFFLINE_ALGORITHMS,
    OWN_KEYS,
    Settings,
    gather,
)

WHAT, STOPPING, SAVING, PROCESSES = "What to train", "When to stop", "Saving", "Processes"
PROGRAM = "A program as the env"
POLICY_HELP = (
    "A run, a checkpoint, an exported file, the word random, or a rule as module:function."
)

Algo = enum.Enum("Algo", {name: name for name in ALGORITHMS}, type=str)  # type: ignore[misc]
_ONLINE = {name: name for name in ALGORITHMS if name not in OFFLINE_ALGORITHMS}
OnlineAlgo = enum.Enum("OnlineAlgo", _ONLINE, type=str)  # type: ignore[misc]


class Stack(str, enum.Enum):
    new = "new"
    old = "old"


def option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def setting(name: str, help: str, panel: str = WHAT, **more: Any) -> Any:
    """An option that may come from a file or a resumed run, and so has no default to typer."""
    default = getattr(Settings, name)
    return option(panel, help, show_default=str(default), **more)


def json_object(flag: str, text: str | None) -> dict[str, Any] | None:
    example = """such as '{"rooms": 4}'"""
    try:
        document = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{flag} must be JSON, {example}: {error}") from error
    if text is not None and not isinstance(document, dict):
        raise ConfigurationError(f"{flag} must be a JSON object, {example}.")
    return document


def program_settings(context: typer.Context) -> dict[str, Any]:
    """Returns the fields of ``Settings`` that the options about a program give."""
    names = "command", "spaces", "program_timeout", "program_reward_window"
    given = {name: context.params.get(name) for name in names}
    return gather(None, (), given | {"spaces": given["spaces"] and str(given["spaces"])})


def given_settings(context: typer.Context, **more: Any) -> dict[str, Any]:
    """Returns the fields of ``Settings`` that a command's options, ``--set`` or ``--config`` give.

    An option has the name of its field.
    """
    named = {
        name: context.params[name] for name in OWN_KEYS.keys() - {"spaces"} & context.params.keys()
    }
    named = {name: str(v) if isinstance(v, Path) else v for name, v in named.items()}
    named["env_config"] = json_object("--env-config", named["env_config"])
    file, assignments = context.params["config"], context.params["assignments"] or ()
    return gather(file and Path(file), assignments, named | more) | {
        "ray_address": context.params["ray_address"]
    }


Config = Annotated[
    Path | None, option(WHAT, "An experiment file in YAML. The options outrank it.", metavar="FILE")
]
Assignments = Annotated[
    list[str] | None,
    option(
        WHAT,
        "Change any setting, as in lr=3e-4 or model.fcnet_hiddens=[64,64]. It may be repeated.",
        "--set",
        metavar="KEY=VALUE",
    ),
]
EnvConfig = Annotated[
    str | None, typer.Option(help="The env's config, such as '{\"rooms\": 4}'.", metavar="JSON")
]
Normalize = Annotated[
    bool | None,
    option(
        WHAT,
        "Learn the observations' scale, and keep it with the policy.",
        "--normalize/--no-normalize",
        show_default="on",
    ),
]
ScaleRewards = Annotated[
    bool | None,
    option(
        WHAT,
        "Learn the rewards' size, so that their unit does not matter.",
        "--scale-rewards/--no-scale-rewards",
        show_default="on",
    ),
]
InitFrom = Annotated[
    Path | None,
    option(WHAT, "Start from this run's or checkpoint's weights and scale.", metavar="RUN"),
]
AlgoOption = Annotated[Algo | None, setting("algo", "The algorithm, with tuned settings.")]
OnlineAlgoOption = Annotated[
    OnlineAlgo | None, setting("algo", "The algorithm, with tuned settings.")
]
StackOption = Annotated[Stack | None, setting("stack", "Which of RLlib's two API stacks to use.")]
Seed = Annotated[
    int | None,
    setting("seed", "The seed of the trainer and the loop.", min=0, max=2**31 - 1, metavar="N"),
]
Runners = Annotated[
    int | None,
    setting(
        "runners",
        "How many processes sample, each with its own env.",
        PROCESSES,
        min=0,
        metavar="N",
    ),
]
Aggregators = Annotated[
    int | None,
    setting(
        "aggregators",
        "How many processes build APPO's or IMPALA's batches.",
        PROCESSES,
        min=0,
        metavar="N",
    ),
]
StopReturn = Annotated[
    float | None,
    option(STOPPING, "Stop when the last 100 episodes average this return.", metavar="R"),
]
Out = Annotated[
    Path | None,
    option(
        SAVING,
        "The run's folder. A run that is there already is resumed.",
        show_default="a new folder in runs/",
        metavar="DIR",
    ),
]
Resume = Annotated[
    Path | None,
    option(SAVING, "Go on from this run or checkpoint, in its folder or in --out.", metavar="DIR"),
]
Record = Annotated[
    Path | None, option(SAVING, "Write every step to this folder, as Parquet.", metavar="DIR")
]
CheckpointEvery = Annotated[
    float | None,
    setting("checkpoint_every", "How often the run is saved.", SAVING, metavar="SECONDS", min=0),
]
Keep = Annotated[
    int | None,
    setting(
        "keep", "How many checkpoints are kept, the latest included.", SAVING, metavar="N", min=1
    ),
]
RayAddress = Annotated[
    str | None,
    option(PROCESSES, "Use this Ray cluster instead of a private Ray.", metavar="HOST:PORT"),
]
Command = Annotated[
    str | None,
    option(
        PROGRAM,
        'A program in any language to start as the env, such as "./sim --fast". It is split into '
        "words, and never given to a shell.",
        "--command",
        metavar="COMMAND",
    ),
]
ProgramSpaces = Annotated[
    Path | None, option(PROGRAM, "The program's spaces, as JSON.", "--spaces", metavar="FILE")
]
ProgramTimeout = Annotated[
    float | None,
    option(
        PROGRAM,
        "How long the program may take to connect, and from one call to the next.",
        show_default="60",
        metavar="SECONDS",
    ),
]
ProgramRewardWindow = Annotated[
    int | None,
    option(
        PROGRAM,
        "How many steps late the program may log a reward.",
        "--reward-window",
        show_default="0",
        min=0,
        metavar="STEPS",
    ),
]
Mask = Annotated[
    str, typer.Option(help="The key of the observation that random actions obey.", metavar="KEY")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Plot = Annotated[
    Path | None, typer.Option(help="Draw the result into this picture.", metavar="FILE")
]
