"""``external-env estimate``: its arguments, and its report."""

import dataclasses
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from external_env import _console, _plots
from external_env.cli import _options as options
from external_env.errors import ExternalEnvWarning


def estimate(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run's folder.")],
    recording: Annotated[Path, typer.Argument(help="What --record or record_to wrote.")],
    gamma: Annotated[float, typer.Option(help="The discount.", min=0, max=1)] = 1.0,
    runners: Annotated[int, typer.Option(help="Shards on Ray; 0 needs no Ray.", min=0)] = 0,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Estimate the return of a checkpoint's policy from a recording of what others did."""
    with redirect_stdout(sys.stderr):
        _console.quiet_libraries()
        from external_env import offline

        with _console.progress(100) as show, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExternalEnvWarning)
            estimates = offline.estimate_value(
                recording,
                checkpoint,
                gamma=gamma,
                num_runners=runners,
                on_progress=lambda done, total: show(
                    100 * done // total, f"{done:,} of {total:,} steps"
                ),
            )
    doubts = [str(each.message) for each in caught if each.category is ExternalEnvWarning]
    if as_json:
        fields = dataclasses.asdict(estimates)
        _console.print_json(fields.pop("by_name") | fields | {"warnings": doubts})
    else:
        _console.print_table(
            ("Estimator", "Value", "95% interval", "Effective episodes"),
            [
                (
                    name,
                    f"{each.value:.4g}",
                    f"{each.low:.4g} to {each.high:.4g}",
                    f"{each.ess:,.0f}",
                )
                for name, each in estimates.items()
            ],
        )
        print(
            f"The {estimates.episodes:,} recorded episodes average {estimates.behavior_value:.4g}. "
            f"Their actions' negative log-likelihood is {estimates.loss:.4g}."
        )
    for doubt in doubts:
        print("Warning:", doubt, file=sys.stderr)
    if plot is not None:
        with _plots.picture(plot) as axes:
            values, margins = zip(
                *((e.value, e.high - e.value) for e in estimates.values()), strict=True
            )
            axes.errorbar(list(estimates), values, margins, fmt="o", capsize=6, label="the policy")
            axes.axhline(
                estimates.behavior_value, color="grey", linestyle="--", label="as recorded"
            )
            axes.legend(frameon=False)
            axes.set(ylabel="estimated return, with 95% interval", xmargin=0.15)
