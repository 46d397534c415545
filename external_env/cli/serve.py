"""``external-env serve``: its arguments, and serving without training."""

import dataclasses
import json
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import typer

from external_env import _loading
from external_env._core import space_format
from external_env._core.spaces import Spaces
from external_env._gc import freeze_what_exists
from external_env.cli import _console
from external_env.cli import _options as options
from external_env.cli._launch import Job, launch, plan
from external_env.cli._run import SERVER, RunFolder
from external_env.env import state_of
from external_env.errors import ConfigurationError, ServingFinished


def serve(
    env: Annotated[
        str | None, typer.Option(help="Take the spaces from this gymnasium env.", metavar="ID")
    ] = None,
    spaces: Annotated[
        Path | None, typer.Option(help="Take them from this JSON file.", metavar="FILE")
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.", min=0, max=65535)] = 9900,
    token: Annotated[
        str | None, typer.Option(help="What clients must show.", envvar="EXTERNAL_ENV_TOKEN")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve with TLS.", metavar="FILE")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="If it is apart.", metavar="FILE")] = None,
    no_train: Annotated[
        bool, typer.Option("--no-train", help="Serve the best actions of the run in --resume.")
    ] = False,
    explore: Annotated[
        bool, typer.Option("--explore", help="With --no-train, draw actions as in training.")
    ] = False,
    algo: options.AlgoOption = None,
    stack: options.StackOption = None,
    seed: options.Seed = None,
    runners: options.Runners = None,
    aggregators: options.Aggregators = None,
    stop_return: options.StopReturn = None,
    max_steps: Annotated[int | None, typer.Option(help="Stop at this many steps.", min=1)] = None,
    out: options.Out = None,
    resume: options.Resume = None,
    record: options.Record = None,
    checkpoint_every: options.CheckpointEvery = 60.0,
    ray_address: options.RayAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Serve a policy to clients over the network, and train it on what they send.

    Ctrl-C or SIGTERM saves the run, and exits with 0.
    """
    if (env and spaces) or (tls_key and not tls_cert) or (explore and not no_train):
        raise ConfigurationError(
            "--env excludes --spaces, --tls-key needs --tls-cert, and --explore needs --no-train."
        )
    tls = [str(file.absolute()) for file in (tls_cert, tls_key) if file]
    server = {"host": host, "port": port, "token": token, "tls": tls}
    described = _spaces_of_env(env) if env else _spaces_in_file(spaces) if spaces else None
    if no_train:
        _serve_checkpoint(resume or out, described, server | {"record_to": record}, explore)
        return
    given = {"serving": SERVER, "spaces": described, "algo": algo, "stack": stack, "seed": seed}
    run, source, folder = plan(
        given | {"runners": runners, "aggregators": aggregators}, out, resume
    )
    if run.settings.spaces is None:
        raise ConfigurationError("Say what the spaces are, with --env or --spaces.")
    if source is None:
        run.settings = dataclasses.replace(run.settings, env=env)
    with closing(_loading.build_server(run.settings.spaces, server)) as trial:
        if not run.settings.runners:
            trial.address  # noqa: B018  (A port that is taken is refused now, not after Ray's start.)
    job = Job(max_steps, stop_return, checkpoint_every, ray_address, record, server)
    raise typer.Exit(launch(run, source, folder, job, as_json))


def _spaces_of_env(env_id: str) -> dict[str, Any]:
    try:
        with closing(gym.make(env_id)) as env:
            return space_format.to_json(Spaces.single(env.action_space, env.observation_space))
    except Exception as error:
        raise ConfigurationError(
            f"Cannot serve {env_id!r}: {type(error).__name__}: {error}"
        ) from error


def _spaces_in_file(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"Cannot read {file} as JSON: {error}") from error
    return space_format.to_json(space_format.from_json(document))


def _serve_checkpoint(
    path: Path | None, described: Any, server: dict[str, Any], explore: bool
) -> None:
    """Needs no Ray."""
    if path is None:
        raise ConfigurationError("--no-train needs a run or a checkpoint, in --resume.")
    if described is None:
        settings = RunFolder.containing(path).read().settings
        if settings.spaces is None and settings.env is None:
            raise ConfigurationError("The run does not say its spaces. Give them with --spaces.")
        described = settings.spaces or _spaces_of_env(str(settings.env))
    _console.quiet_libraries()
    from external_env.cli._train_loop import announce, use_one_thread
    from external_env.rllib._checkpoints import Checkpoint
    from external_env.rllib._sampling import sampling_of

    use_one_thread()
    with closing(_loading.build_server(described, server)) as env:
        runner = Checkpoint.read(path).runner(env, explore=explore)
        freeze_what_exists()
        announce([env.address], None)
        with (
            _console.interruptible(lambda: state_of(env).close(timeout_s=0)),
            suppress(ServingFinished),
        ):
            sampling_of(runner).serve_only()
    print("Stopped.", file=sys.stderr)
