"""``external-env serve``: its arguments."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env._process.libraries import quiet_libraries
from external_env._spaces.sampling import MASK
from external_env.cli import _options as options
from external_env.cli._run import run_and_report
from external_env.errors import ConfigurationError

_LISTENING, _SERVING = "Where to listen", "How to serve"


def _seconds(name: str, help: str, default: str) -> Any:
    """An option for an argument of ``PolicyServer``, which has the default."""
    return options.option(_SERVING, help, f"--{name}", show_default=default, metavar="S")


def _count(help: str, default: int, least: int = 1) -> Any:
    return options.option(_SERVING, help, show_default=str(default), metavar="N", min=least)


def serve(
    context: typer.Context,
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
    no_tls: Annotated[
        bool,
        options.option(
            _LISTENING,
            "A proxy or the network protects the token, so TLS is not needed.",
            "--no-tls",
        ),
    ] = False,
    agents: Annotated[
        list[str] | None,
        typer.Option(
            "--agent",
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
            metavar="NAME=VALUE",
        ),
    ] = None,
    no_train: Annotated[
        bool,
        typer.Option(
            "--no-train",
            help="Only serve what --resume names: a run, a checkpoint, an exported file, a rule, "
            "or random.",
        ),
    ] = False,
    explore: Annotated[
        bool, typer.Option("--explore", help="With --no-train, draw actions as in training.")
    ] = False,
    mask: options.Mask = MASK,
    config: options.Config = None,
    assignments: options.Assignments = None,
    env_config: options.EnvConfig = None,
    normalize: options.Normalize = None,
    scale_rewards: options.ScaleRewards = None,
    init_from: options.InitFrom = None,
    algo: options.OnlineAlgoOption = None,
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
    if no_tls and tls_cert:
        raise ConfigurationError("--no-tls excludes --tls-cert.")
    tls = [str(file.absolute()) for file in (tls_cert, tls_key) if file]
    server = {
        "host": host,
        "port": port,
        "token": token,
        "tls": False if no_tls else tls or None,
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
    from external_env.training import serving

    with redirect_stdout(sys.stderr):  # The user's code may print.
        given = serving.for_a_server(options.given_settings(context), spaces, agents or ())
    given["server"] = server
    if not no_train:
        run_and_report(serving.open_served_run(given, out, resume), as_json=as_json)
    if (policy := resume or out) is None:
        raise ConfigurationError("--no-train needs a policy, in --resume.")
    if policy.is_dir():
        quiet_libraries()
    if problem := serving.serve_policy(str(policy), given, explore=explore, mask=mask):
        print(problem, file=sys.stderr)
        raise typer.Exit(3)
    print("Stopped.", file=sys.stderr)


def _limit(given: str) -> tuple[str, float]:
    name, _, value = given.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise ConfigurationError(
            f"--limit is {given!r}. Pass a name and a number, as in connections=2000."
        ) from None
