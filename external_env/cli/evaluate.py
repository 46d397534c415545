"""``external-env evaluate``: its arguments, and its report."""

import dataclasses
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from external_env._evaluation.results import HOW_TO_SEED, Evaluation, Scenario
from external_env._messages import number
from external_env._output import console, plots
from external_env._process.libraries import quiet_libraries
from external_env._spaces.sampling import MASK
from external_env.cli import _options as options
from external_env.errors import (
    ConfigurationError,
    InvalidCall,
    PolicyFailed,
    ProgramFailed,
    ServingFailed,
)
from external_env.training.envs import env_to_evaluate, own_env_to_evaluate, with_fitting_env
from external_env.training.folder import RunFolder
from external_env.training.settings import Settings


def evaluate(
    context: typer.Context,
    checkpoint: Annotated[str, typer.Argument(help=options.POLICY_HELP, metavar="POLICY")],
    env: Annotated[
        str | None,
        typer.Option(help="A gymnasium env to play.", metavar="ID", show_default="the run's own"),
    ] = None,
    serving: Annotated[
        str | None,
        typer.Option(
            help="A serving env to play. Each scenario builds a new one.",
            metavar="MODULE:ATTRIBUTE",
            show_default="the run's own",
        ),
    ] = None,
    command: options.Command = None,
    spaces: options.ProgramSpaces = None,
    against_command: Annotated[
        str | None,
        options.option(
            options.PROGRAM,
            "Compare with this program, which logs its own actions, on the same scenarios.",
            metavar="COMMAND",
        ),
    ] = None,
    program_timeout: options.ProgramTimeout = None,
    program_reward_window: options.ProgramRewardWindow = None,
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
    require_better: Annotated[
        bool,
        typer.Option("--require-better", help="Exit with 1 unless it is better than --against."),
    ] = False,
    worst: Annotated[
        int, typer.Option(help="Name so many scenarios in which it does worst.", min=0, metavar="N")
    ] = 0,
    mask: options.Mask = MASK,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Play a policy on seeded scenarios. The results are identical for any number of workers."""
    if require_better and against is None and against_command is None:
        raise ConfigurationError(
            "--require-better needs a policy to beat, in --against or --against-command."
        )
    if against is not None and against_command is not None:
        raise ConfigurationError("Pass either --against or --against-command.")
    for_reset = options.json_object("--reset-options", reset_options)
    names = [name for name in (checkpoint, against) if name is not None]
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        from external_env._evaluation.evaluate import evaluate as play
        from external_env.policy.loading import read_policy

        config = options.json_object("--env-config", env_config)
        program = options.program_settings(context)
        if env is None and serving is None:
            places = _places(names, config, program, against_command)
        elif program or against_command is not None:
            raise ConfigurationError("A program is the env, so leave out --env and --serving.")
        else:
            places = [env_to_evaluate(serving, env, config)] * len(names)
        if workers or any(Path(name).is_dir() for name in names):
            quiet_libraries()
        policies: list[Any] = [read_policy(name, mask=mask) for name in names]
        if against_command is not None:
            names, policies = [*names, against_command], [*policies, None]
        if workers:
            from external_env._ray.private import private_ray

            stack.enter_context(private_ray(num_cpus=workers))
        show, results = stack.enter_context(console.progress(episodes)), []
        for policy, where in zip(policies, places, strict=True):
            with _reported():
                result = play(
                    policy,
                    scenarios=[Scenario(seed + i, for_reset) for i in range(episodes)],
                    workers=workers,
                    explore=explore,
                    max_steps=max_steps,
                    mask=mask,
                    on_progress=lambda done, total: show(done, f"{done:,} of {total:,} scenarios"),
                    **where,
                )
            if len(policies) > 1:
                result.require_repeatable()
            results.append(result)
    report = _Report(names, results, worst)
    console.print_json(report.as_json()) if as_json else report.print()
    if not results[0].is_repeatable:
        print(f"These scenarios do not repeat. {HOW_TO_SEED}", file=sys.stderr)
    if plot is not None:
        _draw(plot, serving or env or command or "The run's own env", names, results)
    raise typer.Exit(int(require_better and results[0].minus(results[1]).verdict != "better"))


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (ServingFailed, PolicyFailed, InvalidCall) as error:
        cause = error.__cause__ or error
        # A refused call's message names the mistake. Its traceback shows only our code.
        is_plain = isinstance(cause, InvalidCall | ProgramFailed)
        traceback.print_exception(cause, limit=0 if is_plain else None)
        raise typer.Exit(3) from None


def _places(
    names: list[str], env_config: Any, program: dict[str, Any], against_command: str | None
) -> list[dict[str, Any]]:
    """Returns where each policy plays: in the program that is named, or in the run's own env."""
    settings, spaces = _env_of_run(names, needs_env="command" not in program)
    if env_config is not None:
        settings = dataclasses.replace(settings, env_config=env_config)
    if "command" in program:
        program = {"spaces": spaces, "program_folder": None, "serving": Settings.serving} | program
    if program:
        settings = with_fitting_env(dataclasses.replace(settings, **program), is_env_given=False)
    places = [own_env_to_evaluate(settings, spaces)] * len(names)
    if against_command is not None:
        if settings.command is None:
            raise ConfigurationError("--against-command needs a program to play, in --command.")
        rule = dataclasses.replace(settings, command=against_command)
        places.append(own_env_to_evaluate(with_fitting_env(rule, is_env_given=False), spaces))
    return places


def _env_of_run(names: list[str], *, needs_env: bool) -> tuple[Settings, Any]:
    """Returns the first run's settings and spaces."""
    for name in names:
        try:
            folder = RunFolder.containing(Path(name))
        except ConfigurationError:
            continue
        if (run := folder.read()).settings.has_env or not needs_env:
            return run.settings, run.spaces
    if needs_env:
        raise ConfigurationError(
            "Say where to play, with --serving module:attribute, --env ID or --command COMMAND."
        )
    return Settings(), None


class _Report:
    def __init__(self, names: list[str], results: list[Evaluation], worst: int) -> None:
        self._names, self._results = names, results
        self._difference = results[0].minus(results[1]) if results[1:] else None
        rows = [
            (own[0].seed, [each.total_reward for each in own])
            for own in zip(*(result.episodes for result in results), strict=True)
        ]
        self._worst = sorted(rows, key=lambda row: row[1][0] - sum(row[1][1:]))[:worst]

    def as_json(self) -> dict[str, Any]:
        document = _describe(self._results[0])
        if (difference := self._difference) is not None:
            document["against"] = _describe(self._results[1])
            document |= {
                "difference": dataclasses.asdict(difference),
                "verdict": difference.verdict,
            }
        return document | ({"worst": [seed for seed, _ in self._worst]} if self._worst else {})

    def print(self) -> None:
        pairs = list(zip(self._names, self._results, strict=True))
        means = [(name, result.mean_return) for name, result in pairs]
        means += [("difference", self._difference)] if self._difference else []
        console.print_table(
            (f"{len(pairs[0][1].episodes):,} scenarios", "Mean return", "95% interval"),
            [(name, number(m.mean, m.high - m.mean), m.interval()) for name, m in means],
        )
        if (most := max(each.episodes for each in pairs[0][1].episodes)) > 1:
            print(f"A scenario's return is the mean of the up to {most} episodes that it has open.")
        for name, result in pairs:
            if left := sum(each.is_abandoned for each in result.episodes):
                print(f"With {name}, the loop left {left:,} scenarios without end_episode.")
            if cut := sum(each.is_cut for each in result.episodes):
                print(f"With {name}, {cut:,} scenarios were cut off at --max-steps.")
            if 0 < result.logged_share < 1:
                print(
                    f"With {name}, the loop chose {result.logged_share:.1%} of the actions itself."
                )
        if self._worst:
            print("\nThe worst scenarios, each of which --seed N --episodes 1 plays again:")
            rows = [(str(seed), *map(number, returns)) for seed, returns in self._worst]
            console.print_table(("Seed", *self._names), rows)
        if self._difference:
            print(f"\n{self._difference.as_verdict(self._names[1])}")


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
    axes.annotate(number(mean.mean), (place + 0.32, mean.mean), va="center")


def _describe(result: Any) -> dict[str, Any]:
    mean = result.mean_return
    episodes = [
        {"seed": each.seed, "return": each.total_reward, "length": each.length, "hash": each.hash}
        for each in result.episodes
    ]
    figures = {"mean_return": mean.mean, "low": mean.low, "high": mean.high}
    return figures | {"logged_share": result.logged_share, "episodes": episodes}
