"""``external-env evaluate``: its arguments, and its report."""

import dataclasses
import functools
import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env.cli import _console, _curve
from external_env.cli import _options as options
from external_env.errors import ConfigurationError


def evaluate(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run's folder.")],
    env: Annotated[str, typer.Option(help="The gymnasium env to play.", metavar="ID")],
    episodes: Annotated[int, typer.Option(help="How many scenarios.", min=1)] = 100,
    seed: Annotated[int, typer.Option(help="The first one's; the rest follow.", min=0)] = 0,
    workers: Annotated[int, typer.Option(help="Ray tasks at once; 0 needs no Ray.", min=0)] = 0,
    explore: Annotated[
        bool, typer.Option("--explore", help="Draw actions as in training, not the best.")
    ] = False,
    reset_options: Annotated[
        str | None, typer.Option(help="For the env's reset().", metavar="JSON")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="Compare with this checkpoint.", metavar="OTHER")
    ] = None,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Play a checkpoint's policy over seeded scenarios. Workers change no bit of it."""
    try:
        for_reset = None if reset_options is None else dict(json.loads(reset_options))
    except (ValueError, TypeError) as error:
        raise ConfigurationError(f"--reset-options is no JSON object: {error}") from error
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        _console.quiet_libraries()
        from external_env import offline
        from external_env.rllib import private_ray
        from external_env.rllib._checkpoints import Checkpoint

        paths = [path for path in (checkpoint, against) if path is not None]
        for path in paths:
            Checkpoint.read(path)
        if workers:
            stack.enter_context(private_ray(num_cpus=workers))
        show = stack.enter_context(_console.progress(episodes))
        play = functools.partial(
            offline.evaluate,
            env=env,
            scenarios=[offline.Scenario(seed + i, for_reset) for i in range(episodes)],
            workers=workers,
            explore=explore,
            on_progress=lambda done, total: show(done, f"{done:,} of {total:,} episodes"),
        )
        results = [play(path) for path in paths]
    difference = results[0].minus(results[1]) if against else None
    if as_json:
        document = _describe(results[0])
        if difference is not None:
            document |= {
                "against": _describe(results[1]),
                "difference": dataclasses.asdict(difference),
            }
        _console.print_json(document)
    else:
        rows = [
            (str(path), result.mean_return) for path, result in zip(paths, results, strict=True)
        ]
        rows += [] if difference is None else [("difference", difference)]
        _console.print_table(
            (f"{episodes:,} episodes", "Mean return", "95% interval"),
            [
                (name, f"{each.mean:.5g}", f"{each.low:.5g} to {each.high:.5g}")
                for name, each in rows
            ],
        )
    if plot is not None:
        with _curve.picture(plot) as axes:
            returns = [[episode.total_reward for episode in result.episodes] for result in results]
            axes.hist(returns, bins=20, label=[f" {path}".replace("$", r"\$") for path in paths])
            axes.legend(frameon=False)
            axes.set_title(env, parse_math=False)
            axes.set(xlabel="return", ylabel="episodes")


def _describe(result: Any) -> dict[str, Any]:
    mean = result.mean_return
    episodes = [
        {"seed": each.seed, "return": each.total_reward, "length": each.length, "hash": each.hash}
        for each in result.episodes
    ]
    return {"mean_return": mean.mean, "low": mean.low, "high": mean.high, "episodes": episodes}
