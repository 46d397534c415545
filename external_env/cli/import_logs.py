"""``external-env import``: existing logs as a recording."""

from pathlib import Path
from typing import Annotated

import typer

from external_env._core import space_format
from external_env.cli._options import option
from external_env.errors import ConfigurationError

_COLUMNS, _READING = "Columns, with commas between their names", "How to read the file"


def import_logs(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="CSV or Parquet tables, logs of RLlib's, or folders of them.", metavar="FILE"
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the recording.", metavar="DIR")],
    obs: Annotated[
        str | None, option(_COLUMNS, "What was observed before the action.", metavar="COLUMNS")
    ] = None,
    action: Annotated[
        str | None, option(_COLUMNS, "The action, as numbers or words.", metavar="COLUMNS")
    ] = None,
    reward: Annotated[
        str | None, option(_COLUMNS, "That action's reward.", metavar="COLUMN")
    ] = None,
    episode: Annotated[
        str | None,
        option(
            _COLUMNS, "The episode's name. By default, each file is one episode.", metavar="COLUMNS"
        ),
    ] = None,
    time: Annotated[
        str | None,
        option(_COLUMNS, "Dates or numbers, by which the rows are sorted.", metavar="COLUMNS"),
    ] = None,
    prob: Annotated[
        str | None,
        option(_COLUMNS, "The probability with which the action was chosen.", metavar="COLUMN"),
    ] = None,
    terminated: Annotated[
        str | None, option(_COLUMNS, "True where an episode came to its own end.", metavar="COLUMN")
    ] = None,
    truncated: Annotated[
        str | None, option(_COLUMNS, "True where an episode was cut off.", metavar="COLUMN")
    ] = None,
    next_obs: Annotated[
        str | None,
        option(
            _COLUMNS,
            "What was observed after the action. By default, it is the next row's.",
            metavar="COLUMNS",
        ),
    ] = None,
    spaces: Annotated[
        Path | None,
        typer.Option(help="A JSON file with the spaces.", show_default="inferred", metavar="FILE"),
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(
            help="The action's words in order, as in OFF,LOW,HIGH.",
            show_default="sorted",
            metavar="WORDS",
        ),
    ] = None,
    episode_steps: Annotated[
        int | None,
        typer.Option(help="Cut longer episodes after so many steps.", min=1, metavar="N"),
    ] = None,
    decimal: Annotated[
        str | None,
        option(_READING, "The decimal mark, if the numbers leave that open.", metavar="MARK"),
    ] = None,
    time_format: Annotated[
        str | None, option(_READING, "The dates' format, as in '%d/%m/%Y %H:%M'.", metavar="FORMAT")
    ] = None,
    encoding: Annotated[
        str, option(_READING, "The text's encoding.", metavar="NAME")
    ] = "utf-8-sig",
    max_gap: Annotated[
        float | None,
        option(_READING, "Cut an episode at a longer gap in --time.", metavar="SECONDS"),
    ] = None,
    across_files: Annotated[
        str | None,
        option(_READING, "Whether episodes go on from file to file.", metavar="join|separate"),
    ] = None,
    ends_are_terminal: Annotated[
        bool,
        typer.Option("--ends-are-terminal", help="Take each episode's last row as terminated."),
    ] = False,
) -> None:
    """Turn existing logs into a recording, to train on or to estimate from.

    Each row holds an observation, the action that was taken on it, and that action's reward.
    RLlib's own logs need no columns.
    """
    from external_env import offline

    described = None if spaces is None else space_format.read_file(spaces)
    if described is not None and described.is_multi_agent:
        raise ConfigurationError(f"{spaces} has many agents, and only one can be imported.")
    imported = offline.import_logs(
        files, out, obs=obs, action=action, reward=reward, episode=episode, time=time, prob=prob,
        terminated=terminated, truncated=truncated, next_obs=next_obs, labels=labels,
        spaces=described.as_declared() if described else None, episode_steps=episode_steps,
        decimal=decimal, time_format=time_format, encoding=encoding, max_gap=max_gap,
        across_files=across_files, ends_are_terminal=ends_are_terminal,
    )  # fmt: skip
    names = ", ".join(map(str, imported.files[:10])) + ", ..." * (len(imported.files) > 10)
    print(
        f"Read {_count(imported.rows, 'row')} from {_count(len(imported.files), 'file')}: {names}"
    )
    for file, reason in imported.files_left_out.items():
        print(f"Left out {file}: {reason}.")
    for reason, rows in imported.rows_left_out.items():
        print(f"Left out {_count(rows, 'row')}: {reason}.")
    print(
        f"Wrote {_count(imported.steps, 'step')} in {_count(imported.episodes, 'episode')} to {out}."
    )
    print(f"Observation space: {imported.observation_space}")
    print(f"Action space: {imported.action_space}")
    for column, words in imported.labels.items():
        print(f"{column}: {', '.join(f'{i} is {word}' for i, word in enumerate(words))}")
    if described is None:
        print("The spaces are inferred from the log. Pass --spaces if your env has others.")
    for note in imported.notes:
        print(note)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
