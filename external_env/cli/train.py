"""``external-env train``: its arguments."""

from pathlib import Path
from typing import Annotated

import typer

from external_env.cli import _options as options
from external_env.cli._run import run_and_report
from external_env.training.launch import MAX_STEPS, open_run

_EVALUATION = "Evaluation"


def train(
    context: typer.Context,
    config: options.Config = None,
    assignments: options.Assignments = None,
    algo: options.AlgoOption = None,
    serving: Annotated[
        str | None,
        options.setting(
            "serving",
            "Your serving env as module:attribute, or a ready-made loop around --env: simple asks "
            "for every action, off-policy logs its own, part-off-policy does both, and multi plays "
            "several episodes at once.",
            metavar="NAME",
        ),
    ] = None,
    env: Annotated[
        str | None,
        options.setting("env", "The gymnasium env that such a loop drives.", metavar="ID"),
    ] = None,
    recording: Annotated[
        Path | None,
        options.option(
            options.WHAT, "Learn from this recording, as bc, marwil and cql do.", metavar="DIR"
        ),
    ] = None,
    command: options.Command = None,
    spaces: options.ProgramSpaces = None,
    copies: Annotated[
        int | None,
        options.option(
            options.PROGRAM,
            "How many copies of the program run at once, on each runner.",
            show_default="1",
            metavar="N",
            min=1,
        ),
    ] = None,
    program_timeout: options.ProgramTimeout = None,
    program_reward_window: options.ProgramRewardWindow = None,
    env_config: options.EnvConfig = None,
    normalize: options.Normalize = None,
    scale_rewards: options.ScaleRewards = None,
    init_from: options.InitFrom = None,
    stack: options.StackOption = None,
    seed: options.Seed = None,
    stop_return: options.StopReturn = None,
    max_steps: Annotated[
        int | None,
        options.option(
            options.STOPPING,
            "Stop at this many steps, those of a resumed run included.",
            show_default=str(MAX_STEPS),
            metavar="N",
            min=1,
        ),
    ] = None,
    eval_every: Annotated[
        int | None,
        options.option(
            _EVALUATION,
            "Play the policy's best actions after every so many steps, and keep the best "
            "checkpoint.",
            metavar="STEPS",
            min=1,
        ),
    ] = None,
    eval_episodes: Annotated[
        int | None,
        options.setting(
            "eval_episodes",
            "How many episodes an evaluation plays.",
            _EVALUATION,
            metavar="N",
            min=1,
        ),
    ] = None,
    against: Annotated[
        str | None,
        options.option(
            _EVALUATION,
            f"Play this policy on the env too, and end with a verdict. {options.POLICY_HELP}",
            metavar="POLICY",
        ),
    ] = None,
    out: options.Out = None,
    resume: options.Resume = None,
    record: options.Record = None,
    checkpoint_every: options.CheckpointEvery = None,
    keep: options.Keep = None,
    runners: options.Runners = None,
    aggregators: options.Aggregators = None,
    ray_address: options.RayAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a policy on a serving env or a program. Ctrl-C saves the run and stops.

    Exits with 0 when done, 1 if the stop return was missed, 2 on bad arguments, and 3 on an error.
    """
    given = options.given_settings(context, spaces=spaces and str(spaces))
    given |= {"record": record and str(record)}
    run_and_report(open_run(given, out, resume), as_json=as_json)
