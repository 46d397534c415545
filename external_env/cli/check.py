"""``external-env check``: the conformance kit, without pytest."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env import _loading, testing
from external_env._importing import load
from external_env._process.libraries import quiet_libraries
from external_env._spaces.sampling import MASK
from external_env.cli import _options as options
from external_env.errors import ConfigurationError
from external_env.training.envs import program_of, with_fitting_env
from external_env.training.settings import Settings

_VERDICTS, _SAMPLING = "Verdicts", "Sampling"


def check(
    context: typer.Context,
    target: Annotated[
        str | None,
        typer.Argument(
            help="A serving env, or an adapter that takes a gymnasium env.",
            metavar="MODULE:ATTRIBUTE",
            show_default=False,
        ),
    ] = None,
    recording: Annotated[
        Path | None,
        typer.Option(help="Check the recording in this folder, instead of an env.", metavar="DIR"),
    ] = None,
    command: options.Command = None,
    spaces: options.ProgramSpaces = None,
    program_timeout: options.ProgramTimeout = None,
    program_reward_window: options.ProgramRewardWindow = None,
    strict: Annotated[
        bool,
        typer.Option(help="Count suspect rules as failures.", rich_help_panel=_VERDICTS),
    ] = True,
    expect: Annotated[
        list[str] | None,
        typer.Option(
            help="Accept a suspect finding by its key, and say why. It may be repeated.",
            metavar="KEY=REASON",
            rich_help_panel=_VERDICTS,
        ),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            help="A function that takes the env at an episode's end, and returns the simulator's "
            "own score. The returns must agree with it.",
            metavar="MODULE:FUNCTION",
            rich_help_panel=_VERDICTS,
        ),
    ] = None,
    delay: Annotated[
        int | None,
        typer.Option(
            help="The system's dead time: how many steps pass before an action has any effect.",
            metavar="STEPS",
            show_default="0",
            rich_help_panel=_VERDICTS,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            help="How many steps the rules on the data get.",
            show_default="3000, or more if episodes are long",
            rich_help_panel=_SAMPLING,
        ),
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            help="A run, an exported file or a module:function, to act in place of chance.",
            metavar="POLICY",
            rich_help_panel=_SAMPLING,
        ),
    ] = None,
    env_config: Annotated[
        str | None,
        typer.Option(
            help="The env config, as an object.", metavar="JSON", rich_help_panel=_SAMPLING
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="How long each run may take.",
            metavar="SECONDS",
            show_default="120, and 10 for each step",
            rich_help_panel=_SAMPLING,
        ),
    ] = None,
    max_steps: Annotated[
        int | None,
        typer.Option(
            help="An episode must end within this many steps.",
            show_default="5000",
            min=1,
            rich_help_panel=_SAMPLING,
        ),
    ] = None,
    endless: Annotated[
        bool,
        typer.Option(
            "--endless", help="The episodes are not meant to end.", rich_help_panel=_SAMPLING
        ),
    ] = False,
    mask: options.Mask = MASK,
) -> None:
    """Check that an env, a program or a recording gives correct data. Exits with 1 if not."""
    if [target, recording, command].count(None) != 2:
        raise ConfigurationError(
            "Name an env as MODULE:ATTRIBUTE, or else pass --recording DIR or --command COMMAND."
        )
    factory = None
    if program := options.program_settings(context):
        factory = program_of(with_fitting_env(Settings(**program), is_env_given=False))
    of_data = _given(steps=steps, delay=delay, expect=dict(map(_key_and_reason, expect or ())))
    of_env = _given(policy=policy, env_config=env_config, max_steps=max_steps, endless=endless)
    of_env |= _given(score=score and load(score))
    limit: dict[str, Any] = {} if timeout is None else {"timeout_s": timeout}
    config = options.json_object("--env-config", env_config)
    with redirect_stdout(sys.stderr):  # Whatever the user's code prints is not the report.
        if recording is not None:
            _refuse(of_env, "A recording is read, not run")
            report = testing.check_recording(recording, strict=strict, **of_data)
        elif _loading.wrapped_parameter(factory := factory or load(str(target)), config):
            _refuse(of_env | of_data, f"{target!r} is an adapter, and gets its envs from the check")
            quiet_libraries()
            report = testing.check_adapter(factory, **limit)
        else:
            of_env |= {"env_config": config, "mask": mask}
            quiet_libraries()
            report = testing.check_serving_env(factory, strict=strict, **limit, **of_data, **of_env)
    print(report)
    raise typer.Exit(0 if report.ok else 1)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value or type(value) is int}


def _key_and_reason(text: str) -> tuple[str, str]:
    rule, _, reason = text.partition("=")
    return rule.strip(), reason


def _refuse(given: dict[str, Any], reason: str) -> None:
    if given:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
        raise ConfigurationError(f"{reason}. Leave out {flags}.")
