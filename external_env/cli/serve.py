"""``external-env serve``: its arguments, and serving without training."""

import dataclasses
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from external_env import _loading
from external_env._output import console
from external_env._process.garbage import freeze_what_exists
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.cli import _options as options
from external_env.env import serve_with, state_of
from external_env.errors import ConfigurationError, RecordingFailed, ServingFinished
from external_env.training.folder import RunFolder
from external_env.training.launch import launch, plan
from external_env.training.settings import SERVER, Job, gather

_LISTENING, _SERVING = "Where to listen", "How to serve"


def _seconds(name: str, help: str, default: str) -> Any:
    """An option for an argument of ``PolicyServer``, which has the default."""
    flags = f"--{name}", f"--{name}-s"
    return options.option(_SERVING, help, *flags, show_default=default, metavar="S")


def _count(help: str, default: int, least: int = 1) -> Any:
    return options.option(_SERVING, help, show_default=str(default), metavar="N", min=least)


def serve(
    env: Annotated[
        str | None, typer.Option(help="Take the spaces from this gymnasium env.", metavar="ID")
    ] = None,
    spaces: Annotated[
        Path | None, typer.Option(help="Take the spaces from this JSON file.", metavar="FILE")
    ] = None,
    host: Annotated[
        str, options.option(_LISTENING, "The address. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, options.option(_LISTENING, "The port. 0 picks a free one.", min=0, max=65535)
    ] = 9900,
    token: Annotated[
        str | None,
        options.option(
            _LISTENING, "A secret that every client must send.", envvar="EXTERNAL_ENV_TOKEN"
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        options.option(_LISTENING, "Serve with TLS, and this PEM certificate.", metavar="FILE"),
    ] = None,
    tls_key: Annotated[
        Path | None,
        options.option(
            _LISTENING,
            "The private key's PEM file, if the certificate's file does not hold it.",
            metavar="FILE",
        ),
    ] = None,
    agents: Annotated[
        list[str] | None,
        typer.Option(
            "--agent",
            "--agents",
            help="Name an agent that has these spaces. Repeat it for each.",
            metavar="ID",
        ),
    ] = None,
    strict: Annotated[bool, options.option(_SERVING, "Refuse values outside their space.")] = True,
    client_timeout: Annotated[
        float | None,
        _seconds("client-timeout", "End the episodes of a client that is gone for so long.", "60"),
    ] = None,
    action_timeout: Annotated[
        float | None,
        _seconds(
            "action-timeout", "Refuse a request for an action that has waited so long.", "never"
        ),
    ] = None,
    episode_timeout: Annotated[
        float | None,
        _seconds("episode-timeout", "End an episode that has had no call for so long.", "never"),
    ] = None,
    record_every: Annotated[
        float | None, _seconds("record-every", "Write the recording this often.", "10")
    ] = None,
    reward_window: Annotated[
        int | None, _count("Hold so many steps back for late rewards.", 0, 0)
    ] = None,
    max_policy_lag: Annotated[
        int | None, _count("Answer during training until so many batches are queued.", 1, 0)
    ] = None,
    max_backlog: Annotated[
        int | None, _count("Slow clients when so many calls are queued.", 1000)
    ] = None,
    max_concurrent: Annotated[int | None, _count("Allow so many open episodes.", 10_000)] = None,
    limits: Annotated[
        list[str] | None,
        options.option(
            _SERVING,
            "Change a limit, as in connections=2000. Repeat it for each.",
            "--limit",
            "--limits",
            metavar="NAME=VALUE",
        ),
    ] = None,
    no_train: Annotated[
        bool,
        typer.Option(
            "--no-train", help="Only serve the run, checkpoint or exported file in --resume."
        ),
    ] = False,
    explore: Annotated[
        bool, typer.Option("--explore", help="With --no-train, draw actions as in training.")
    ] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    env_config: options.EnvConfig = None,
    normalize: options.Normalize = None,
    scale_rewards: options.ScaleRewards = None,
    init_from: options.InitFrom = None,
    algo: options.AlgoOption = None,
    stack: options.StackOption = None,
    seed: options.Seed = None,
    runners: options.Runners = None,
    aggregators: options.Aggregators = None,
    stop_return: options.StopReturn = None,
    max_steps: Annotated[
        int | None, options.option(options.STOPPING, "Stop at this many steps.", min=1, metavar="N")
    ] = None,
    out: options.Out = None,
    resume: options.Resume = None,
    record: options.Record = None,
    checkpoint_every: options.CheckpointEvery = None,
    keep: options.Keep = None,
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
    server = {
        "host": host,
        "port": port,
        "token": token,
        "tls": tls,
        "strict": strict,
        "client_timeout_s": client_timeout,
        "action_timeout_s": action_timeout,
        "episode_timeout_s": episode_timeout,
        "record_to": record and str(record.absolute()),
        "record_every_s": record_every,
        "reward_window": reward_window,
        "max_policy_lag": max_policy_lag,
        "max_backlog": max_backlog,
        "max_concurrent": max_concurrent,
        "limits": dict(map(_limit, limits or ())),
    }
    server = {name: value for name, value in server.items() if value is not None}
    if record_every is not None and record is None:
        raise ConfigurationError("--record-every needs a folder, in --record.")
    named = options.given(
        env_config, init_from, normalize=normalize, scale_rewards=scale_rewards,
        algo=algo, env=env, stack=stack, seed=seed,
        runners=runners, aggregators=aggregators, max_steps=max_steps, stop_return=stop_return,
        checkpoint_every=checkpoint_every, keep=keep,
    )  # fmt: skip
    given, of_job = gather(config, assignments or (), named)
    if given.setdefault("serving", SERVER) != SERVER:
        raise ConfigurationError(
            f"{config} names a serving env, so it is for `external-env train`."
        )
    env, described = given.pop("env", None), given.pop("spaces", None)
    if "env_config" in given and not env:
        raise ConfigurationError(
            "A server's clients build their own envs, so --env-config needs --env."
        )
    if spaces or (env and not described):
        described = (
            json_format.to_json(json_format.read_file(spaces))
            if spaces
            else _spaces_of_env(env, given.get("env_config"))
        )
    elif described is not None:
        described = json_format.to_json(json_format.from_json(described))
    if agents:
        if described is None or "agents" in described:
            raise ConfigurationError("--agent needs one agent's spaces, from --env or --spaces.")
        described = json_format.to_json(json_format.from_json(described | {"agents": agents}))
    if no_train:
        for name in given.keys() & {"rllib", "normalize", "scale_rewards", "init_from", "policies"}:
            flag = "--set" if name in ("rllib", "policies") else f"--{name.replace('_', '-')}"
            raise ConfigurationError(f"--no-train serves the policy as it is. Leave out {flag}.")
        _serve_checkpoint(resume or out, described, server, explore)
        return
    if (
        described is None
        and "init_from" in given
        and not (resume or RunFolder(out or Path()).has_checkpoint())
    ):
        described = json_format.to_json(_spaces_of_checkpoint(Path(given["init_from"])))
    run, source, folder = plan(given | ({"spaces": described} if described else {}), out, resume)
    if run.settings.spaces is None:
        raise ConfigurationError("Say what the spaces are, with --env or --spaces.")
    if source is None:
        run.settings = dataclasses.replace(run.settings, env=env)
    with closing(_loading.build_server(run.settings.spaces, server)) as probe:
        if not run.settings.runners:
            probe.address  # noqa: B018  (A port that is taken is refused now, not after Ray's start.)
    job = Job(**of_job, ray_address=ray_address, server=server)
    raise typer.Exit(launch(run, source, folder, job, as_json))


def _limit(given: str) -> tuple[str, float]:
    name, _, value = given.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise ConfigurationError(
            f"--limit is {given!r}. Pass a name and a number, as in connections=2000."
        ) from None


def _spaces_of_env(env_id: str, env_config: Any) -> dict[str, Any]:
    try:
        with closing(_loading.make_gym(env_id, env_config)) as env:
            return json_format.to_json(Spaces.single(env.action_space, env.observation_space))
    except Exception as error:
        raise ConfigurationError(
            f"Cannot serve {env_id!r}: {type(error).__name__}: {error}"
        ) from error


def _spaces_of_checkpoint(path: Path) -> Spaces:
    console.quiet_libraries()
    from external_env.rllib.checkpoints.checkpoint import Checkpoint

    return Checkpoint.read(path).spaces()


def _server_loop(path: Path, env: Any, explore: bool) -> Callable[[], object]:
    """Returns the function that answers the server's calls until it is shut down."""
    if path.is_file():
        from external_env.policy._policy import as_policy
        from external_env.policy._serving import FileRunner, Served

        served = Served(as_policy(path, state_of(env).spaces), explore=explore)
        cast(Any, state_of(env).server).meet_runner(FileRunner())
        return lambda: serve_with(env, served)
    console.quiet_libraries()
    from external_env.rllib.checkpoints.checkpoint import Checkpoint
    from external_env.rllib.runners.sampling import sampling_of
    from external_env.training._loop import use_one_thread

    use_one_thread()
    return cast(
        Callable[[], object],
        sampling_of(Checkpoint.read(path).runner(env, explore=explore)).serve_only,
    )


def _serve_checkpoint(
    path: Path | None, described: Any, server: dict[str, Any], explore: bool
) -> None:
    """Serves a policy without training it, and without starting Ray."""
    if path is None:
        raise ConfigurationError("--no-train needs a run, a checkpoint or a file, in --resume.")
    if RunFolder(path).has_checkpoint():
        path = RunFolder(path).source
    if described is None:
        from external_env.policy import onnx_file

        own = onnx_file.read(path).spaces if path.is_file() else _spaces_of_checkpoint(path)
        described = json_format.to_json(cast(Spaces, own))
    with suppress(RecordingFailed), closing(_loading.build_server(described, server)) as env:
        serve_calls = _server_loop(path, env, explore)
        freeze_what_exists()
        print(f"Listening on {env.address}", file=sys.stderr, flush=True)
        with (
            console.interruptible(state_of(env).shut_down),
            suppress(ServingFinished),
        ):
            serve_calls()
    if problem := state_of(env).collector.recording.problem:
        print(problem, file=sys.stderr)
        raise typer.Exit(3)
    print("Stopped.", file=sys.stderr)
