"""``external-env train``: its arguments."""

import dataclasses
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from external_env import _loading
from external_env.cli import _options as options
from external_env.cli._launch import Job, launch, plan
from external_env.cli._run import KEEP
from external_env.errors import ConfigurationError


def train(
    algo: options.AlgoOption = None,
    serving: Annotated[
        str | None,
        options.setting(
            "serving",
            "The loop: simple, part-off-policy, off-policy, multi, or module:attribute.",
            metavar="NAME",
        ),
    ] = None,
    env: Annotated[
        str | None, options.setting("env", "The gymnasium env that the loop drives.", metavar="ID")
    ] = None,
    stack: options.StackOption = None,
    seed: options.Seed = None,
    runners: options.Runners = None,
    aggregators: options.Aggregators = None,
    stop_return: options.StopReturn = None,
    max_steps: Annotated[
        int, typer.Option(help="Stop at this many steps, resumed ones included.", min=1)
    ] = 50_000,
    out: options.Out = None,
    resume: options.Resume = None,
    record: options.Record = None,
    checkpoint_every: options.CheckpointEvery = 60.0,
    keep: options.Keep = KEEP,
    ray_address: options.RayAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a policy from a serving loop. Ctrl-C saves and stops.

    Exits with 0 when done, 1 if the stop return was missed, 2 on bad arguments.
    """
    job = Job(max_steps, stop_return, checkpoint_every, ray_address, record, keep=keep)
    given = {"algo": algo, "serving": serving, "env": env, "stack": stack, "seed": seed}
    run, source, folder = plan(
        given | {"runners": runners, "aggregators": aggregators}, out, resume
    )
    with redirect_stdout(sys.stderr):  # Importing the user's code may print.
        if not _loading.wraps_an_env(_loading.load(run.settings.serving)):
            if env is not None:
                raise ConfigurationError(f"{run.settings.serving!r} takes no env. Leave out --env.")
            run.settings = dataclasses.replace(run.settings, env=None)
    raise typer.Exit(launch(run, source, folder, job, as_json))
