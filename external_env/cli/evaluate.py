"""``external-env evaluate``: its arguments, and its report."""

import dataclasses
import functools
import json
import sys
import traceback
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from external_env import _loading
from external_env._output import console, plots
from external_env.cli import _options as options
from external_env.errors import ConfigurationError, InvalidCall, PolicyFailed, ServingFailed
from external_env.training.folder import RunFolder

_UNSEEDED = (
    "The env has no parameter called seed, so only Python's, NumPy's and torch's global generators "
    "are seeded. If it has other randomness, the scenarios are not paired and do not repeat."
)


def evaluate(
    checkpoint: Annotated[str, typer.Argument(help=options.POLICY_HELP, metavar="POLICY")],
    env: Annotated[
        str | None,
        typer.Option(help="A gymnasium env to play.", metavar="ID", show_default="the run's own"),
    ] = None,
    serving: Annotated[
        str | None,
        typer.Option(
            help="A serving env to play. Each scenario is the first episode of a new one.",
            metavar="MODULE:ATTRIBUTE",
            show_default="the run's own",
        ),
    ] = None,
    env_config: options.EnvConfig = None,
    against: Annotated[
        str | None,
        typer.Option(help="Compare with this policy on the same scenarios.", metavar="POLICY"),
    ] = None,
    episodes: Annotated[int, typer.Option(help="How many scenarios to play.", min=1)] = 100,
    seed: Annotated[
        int, typer.Option(help="The first scenario's seed. The others follow.", min=0)
    ] = 0,
    workers: Annotated[
        int, typer.Option(help="How many processes play. With 0, no Ray is started.", min=0)
    ] = 0,
    explore: Annotated[
        bool, typer.Option("--explore", help="Draw actions as in training, instead of the best.")
    ] = False,
    max_steps: Annotated[
        int, typer.Option(help="Cut an episode off after so many steps.", min=1)
    ] = 100_000,
    reset_options: Annotated[
        str | None, typer.Option(help="The options for a gymnasium env's reset().", metavar="JSON")
    ] = None,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Play a policy on seeded scenarios. The results are identical for any number of workers."""
    try:
        for_reset = None if reset_options is None else dict(json.loads(reset_options))
    except (ValueError, TypeError) as error:
        raise ConfigurationError(f"--reset-options is no JSON object: {error}") from error
    paths = [path for path in (checkpoint, against) if path is not None]
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        own_config: Any = None if env_config is None else _loading.parse_env_config(env_config)
        if env is None and serving is None:
            serving, env, own_config = _env_of_run(paths, own_config)
        console.quiet_libraries()
        from external_env import offline
        from external_env.policy._policy import portable
        from external_env.rllib import private_ray
        from external_env.training.envs import env_to_evaluate

        policies = list(map(portable, paths))
        make, own_config = env_to_evaluate(serving, env, own_config)
        if callable(make) and not _loading.takes_seed(make):
            print(_UNSEEDED, file=sys.stderr)
        if workers:
            stack.enter_context(private_ray(num_cpus=workers))
        show = stack.enter_context(console.progress(episodes))
        play = functools.partial(
            offline.evaluate,
            env=make,
            scenarios=[offline.Scenario(seed + i, for_reset) for i in range(episodes)],
            workers=workers,
            explore=explore,
            max_steps=max_steps,
            env_config=own_config,
            on_progress=lambda done, total: show(done, f"{done:,} of {total:,} episodes"),
        )
        try:
            results = list(map(play, policies))
        except (ServingFailed, PolicyFailed, InvalidCall) as error:
            cause = error.__cause__ or error
            # A refused call's message names the mistake. Its traceback shows only our code.
            traceback.print_exception(cause, limit=0 if isinstance(cause, InvalidCall) else None)
            raise typer.Exit(3) from None
    difference = results[0].minus(results[1]) if against else None
    if as_json:
        document = _describe(results[0])
        if difference is not None:
            document |= {
                "against": _describe(results[1]),
                "difference": dataclasses.asdict(difference),
            }
        console.print_json(document)
    else:
        rows = [
            (str(path), result.mean_return) for path, result in zip(paths, results, strict=True)
        ]
        rows += [] if difference is None else [("difference", difference)]
        console.print_table(
            (f"{episodes:,} episodes", "Mean return", "95% interval"),
            [
                (name, f"{each.mean:.5g}", f"{each.low:.5g} to {each.high:.5g}")
                for name, each in rows
            ],
        )
    if plot is not None:
        _draw(plot, serving or str(env), paths, results)


def _env_of_run(paths: list[str], env_config: Any) -> tuple[str | None, str | None, Any]:
    for path in paths:
        with suppress(ConfigurationError):
            settings = RunFolder.containing(Path(path)).read().settings
            if settings.has_env:
                own_config = settings.env_config if env_config is None else env_config
                return None if settings.env else settings.serving, settings.env, own_config
    raise ConfigurationError("Say where to play, with --serving module:attribute or --env ID.")


def _draw(file: Path, title: str, names: list[str], results: list[Any]) -> None:
    """Shows each policy's returns with their mean, and beside them the paired differences."""
    returns = [[episode.total_reward for episode in result.episodes] for result in results]
    with plots.picture(
        file, ncols=len(results), squeeze=False, size=(4.5 + 2.5 * len(results), 4)
    ) as grid:
        left, right = grid[0][0], grid[0][-1]
        for place, (numbers, result) in enumerate(zip(returns, results, strict=True)):
            _column(left, place, numbers, result.mean_return)
        left.set_xticks(
            range(len(names)), [plots.shortened(name) for name in names], parse_math=False
        )
        left.set_title(title, parse_math=False)
        left.set(ylabel="return, with its mean and 95% interval", xlim=(-0.5, len(names) - 0.2))
        if len(results) > 1:
            _column(
                right, 0, np.subtract(returns[0], returns[1]), results[0].minus(results[1]), "C2"
            )
            right.axhline(0, color="grey", linestyle="--")
            right.set(title="Paired difference", xticks=[], xlim=(-0.5, 0.8))
            right.set_ylabel("first policy's return minus the second's")


def _column(axes: Any, place: int, numbers: Any, mean: Any, colour: str | None = None) -> None:
    spread = np.random.default_rng(0).uniform(-0.15, 0.15, len(numbers))
    axes.plot(place + spread, numbers, ".", alpha=0.4, color=colour or f"C{place}")
    margin = mean.high - mean.mean if np.isfinite(mean.high) else None
    axes.errorbar(place + 0.25, mean.mean, margin, fmt="o", color="black", capsize=5)
    axes.annotate(f"{mean.mean:.4g}", (place + 0.32, mean.mean), va="center")


def _describe(result: Any) -> dict[str, Any]:
    mean = result.mean_return
    episodes = [
        {"seed": each.seed, "return": each.total_reward, "length": each.length, "hash": each.hash}
        for each in result.episodes
    ]
    return {"mean_return": mean.mean, "low": mean.low, "high": mean.high, "episodes": episodes}
