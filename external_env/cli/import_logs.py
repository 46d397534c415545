"""``external-env import``: existing logs as a recording."""

from pathlib import Path
from typing import Annotated, Any

import typer

from external_env._messages import counted
from external_env._spaces import json_format
from external_env.cli._options import option
from external_env.errors import ConfigurationError


def _columns(text: str, metavar: str = "COLUMNS") -> Any:
    return option("Columns, with commas between their names", text, metavar=metavar)


def _how(text: str, metavar: str) -> Any:
    return option("How to read the log", text, metavar=metavar)


_Text = str | None


def import_logs(
    files: Annotated[
        list[Path],
        typer.Argument(help="CSV or Parquet tables, logs of RLlib's, or folders.", metavar="FILE"),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the recording.", metavar="DIR")],
    obs: Annotated[_Text, _columns("What was observed before the action.")] = None,
    action: Annotated[_Text, _columns("The action, as numbers or words.")] = None,
    reward: Annotated[_Text, _columns("That action's reward.", "COLUMN")] = None,
    episode: Annotated[_Text, _columns("The episode's name. By default, each file is one.")] = None,
    time: Annotated[_Text, _columns("Dates or numbers, by which the rows are sorted.")] = None,
    prob: Annotated[_Text, _columns("The chosen action's probability.", "COLUMN")] = None,
    terminated: Annotated[_Text, _columns("True where an episode terminated.", "COLUMN")] = None,
    truncated: Annotated[_Text, _columns("True where an episode was cut off.", "COLUMN")] = None,
    next_obs: Annotated[_Text, _columns("The next observation, if the row holds it too.")] = None,
    spaces: Annotated[Path | None, _how("A JSON file with your env's spaces.", "FILE")] = None,
    labels: Annotated[_Text, _how("The action's words in order, as in OFF,HIGH.", "WORDS")] = None,
    episode_steps: Annotated[int | None, _how("Cut episodes after so many steps.", "N")] = None,
    decimal: Annotated[_Text, _how("The decimal mark, where it is unclear.", "MARK")] = None,
    time_format: Annotated[_Text, _how("The dates' format, as in '%d/%m/%Y'.", "FORMAT")] = None,
    encoding: Annotated[str, _how("The text's encoding.", "NAME")] = "utf-8-sig",
    max_gap: Annotated[float | None, _how("Cut episodes at a longer interval.", "SECONDS")] = None,
    across_files: Annotated[_Text, _how("Whether episodes span files.", "join|separate")] = None,
    ends_are_terminal: Annotated[
        bool, typer.Option("--ends-are-terminal", help="Take each episode's end as terminated.")
    ] = False,
    normalize_actions: Annotated[
        bool | None, typer.Option(help="The setting with which RLlib wrote its logs.")
    ] = None,
) -> None:
    """Turn existing logs into a recording, to train on or to estimate from.

    Each row holds an observation, the action that was taken on it, and that action's reward.
    RLlib's own logs need no columns. If RLlib wrote them with normalize_actions=False, pass
    --no-normalize-actions.
    """
    from external_env import offline

    described = None if spaces is None else json_format.read_file(spaces)
    if described is not None and described.is_multi_agent:
        raise ConfigurationError(f"{spaces} has many agents, and only one can be imported.")
    imported = offline.import_logs(
        files, out, obs=obs, action=action, reward=reward, episode=episode, time=time, prob=prob,
        terminated=terminated, truncated=truncated, next_obs=next_obs, labels=labels,
        spaces=described.as_declared() if described else None, episode_steps=episode_steps,
        decimal=decimal, time_format=time_format, encoding=encoding, max_gap=max_gap,
        across_files=across_files, ends_are_terminal=ends_are_terminal,
        normalize_actions=normalize_actions,
    )  # fmt: skip
    names = ", ".join(map(str, imported.files[:10])) + ", ..." * (len(imported.files) > 10)
    print(
        f"Read {counted(imported.rows, 'row')} from {counted(len(imported.files), 'file')}: {names}"
    )
    for file, reason in imported.files_left_out.items():
        print(f"Left out {file}: {reason}.")
    for reason, rows in imported.rows_left_out.items():
        print(f"Left out {counted(rows, 'row')}: {reason}.")
    steps, episodes = counted(imported.steps, "step"), counted(imported.episodes, "episode")
    print(f"Wrote {steps} in {episodes} to {out}.")
    print(f"Observation space: {imported.observation_space}")
    print(f"Action space: {imported.action_space}")
    for column, words in imported.labels.items():
        print(f"{column}: {', '.join(f'{i} is {word}' for i, word in enumerate(words))}")
    if described is None:
        print("The spaces are inferred from the log. Pass --spaces if your env has others.")
    for note in imported.notes:
        print(note)
