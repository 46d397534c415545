"""``external-env estimate``: its arguments, and its report."""

import dataclasses
import math
import sys
import textwrap
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from external_env._output import console, plots
from external_env.cli import _options as options
from external_env.errors import ConfigurationError, ExternalEnvWarning, InvalidCall


def estimate(
    checkpoint: Annotated[str, typer.Argument(help=options.POLICY_HELP, metavar="POLICY")],
    recording: Annotated[
        Path,
        typer.Argument(help="A folder from --record, record_to or import.", metavar="RECORDING"),
    ],
    gamma: Annotated[float, typer.Option(help="The discount for each step.", min=0, max=1)] = 1.0,
    require_better: Annotated[
        bool, typer.Option("--require-better", help="Exit with 1 unless the verdict is better.")
    ] = False,
    runners: Annotated[
        int,
        typer.Option(
            help="How many processes read the recording. With 0, no Ray is started.", min=0
        ),
    ] = 0,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Estimate a policy's return from a recording of what others did, and say if it is better.

    A trained policy is taken to explore, as with `evaluate --explore`, unless it is DQN.
    """
    with redirect_stdout(sys.stderr):
        console.quiet_libraries()
        from external_env.offline._estimate import estimate_value, warnings_of

        with console.progress(100) as show, warnings.catch_warnings():
            warnings.simplefilter("ignore", ExternalEnvWarning)
            try:
                estimates = estimate_value(
                    recording,
                    checkpoint,
                    gamma=gamma,
                    num_runners=runners,
                    on_progress=lambda done, total: show(
                        100 * done // total, f"{done:,} of {total:,} steps"
                    ),
                )
            except InvalidCall as error:
                raise ConfigurationError(str(error)) from error
    if as_json:
        fields = dataclasses.asdict(estimates)
        console.print_json(fields.pop("by_name") | fields | {"warnings": warnings_of(estimates)})
    else:
        _print(estimates)
        if Path(checkpoint).exists():
            print("The policy is taken to explore as it did in training, unless it is DQN.")
    for text in warnings_of(estimates):
        print("Warning:", text, file=sys.stderr if as_json else sys.stdout)
    if not as_json:
        print(f"\nVerdict: {estimates.verdict}. {estimates.reason}")
    if plot is not None:
        _draw(estimates, plot)
    raise typer.Exit(int(require_better and estimates.verdict != "better"))


def _print(estimates: Any) -> None:
    console.print_table(
        ("Estimator", "Value", "95% interval", "Effective episodes", "Trusted"),
        [
            (
                name,
                f"{e.value:.4g}",
                f"{e.low:.4g} to {e.high:.4g}",
                f"{e.ess:,.0f}",
                "no" if name in estimates.doubts else "yes",
            )
            for name, e in estimates.items()
        ],
    )
    print(
        f"\nThe {estimates.episodes:,} recorded episodes average {estimates.behavior_value:.4g}. "
        f"They cover {estimates.coverage:.1%} of the policy's actions."
    )
    if estimates.episodes_left_out:
        print(f"{estimates.episodes_left_out:,} episodes were never finished, and are left out.")


def _draw(estimates: Any, file: Path) -> None:
    with plots.picture(file, size=(7, 4.6)) as axes:
        for place, (name, each) in enumerate(estimates.items()):
            is_doubted, margin = name in estimates.doubts, each.high - each.value
            style = {"fmt": "x", "color": "C3"} if is_doubted else {"fmt": "o", "color": "C0"}
            axes.errorbar(
                place, each.value, margin if math.isfinite(margin) else None, capsize=6, **style
            )
        names = [name + "\nnot trusted" * (name in estimates.doubts) for name in estimates]
        axes.set_xticks(range(len(names)), names)
        axes.axhline(estimates.behavior_value, color="grey", linestyle="--", label="as recorded")
        axes.legend(frameon=False)
        axes.set(ylabel="estimated return, with 95% interval", xlim=(-0.5, len(names) - 0.5))
        title = textwrap.fill(f"Verdict: {estimates.verdict}. {estimates.reason}", 90)
        axes.set_title(title, fontsize=9, loc="left", parse_math=False)
