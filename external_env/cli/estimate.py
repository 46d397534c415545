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

from external_env._messages import number
from external_env._output import console, plots
from external_env._process.libraries import quiet_libraries
from external_env._spaces.sampling import MASK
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
    explore: Annotated[
        bool, typer.Option("--explore", help="Judge the policy as it draws actions in training.")
    ] = False,
    mask: options.Mask = MASK,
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

    A trained policy takes its best actions, as it does when it is deployed.
    """
    with redirect_stdout(sys.stderr):
        if runners or Path(checkpoint).is_dir():
            quiet_libraries()
        from external_env.offline import estimate_value

        with console.progress(100) as show, warnings.catch_warnings():
            warnings.simplefilter("ignore", ExternalEnvWarning)
            try:
                estimates = estimate_value(
                    recording,
                    checkpoint,
                    gamma=gamma,
                    explore=explore,
                    mask=mask,
                    num_runners=runners,
                    on_progress=lambda done, total: show(
                        100 * done // total, f"{done:,} of {total:,} steps"
                    ),
                )
            except InvalidCall as error:
                raise ConfigurationError(str(error)) from error
    if as_json:
        fields = dataclasses.asdict(estimates)
        for name in estimates.doubts:
            fields["by_name"][name] |= dict.fromkeys(["value", "low", "high"])
        console.print_json(fields.pop("by_name") | fields | {"warnings": estimates.warnings})
    else:
        _print(estimates)
        if Path(checkpoint).exists():
            how = "draws its actions as in training" if explore else "takes its best actions"
            print(f"The policy is judged as it {how}.")
    for text in estimates.warnings:
        print("Warning:", text, file=sys.stderr if as_json else sys.stdout)
    if not as_json:
        print(f"\nVerdict: {estimates.verdict}. {estimates.reason}")
    if plot is not None:
        _draw(estimates, plot)
    raise typer.Exit(int(require_better and estimates.verdict != "better"))


def _print(estimates: Any) -> None:
    console.print_table(
        ("Estimator", "Value", "95% interval", "Effective episodes"),
        [
            (name, "not trusted", "", f"{e.ess:,.1f}")
            if name in estimates.doubts
            else (name, number(e.value), f"{number(e.low)} to {number(e.high)}", f"{e.ess:,.1f}")
            for name, e in estimates.items()
        ],
    )
    print(
        f"\nThe {estimates.episodes:,} recorded episodes average "
        f"{number(estimates.behavior_value)}. "
        f"They cover {estimates.coverage:.1%} of the policy's actions."
    )
    if estimates.episodes_left_out:
        print(f"{estimates.episodes_left_out:,} episodes are not whole, and are left out.")


def _draw(estimates: Any, file: Path) -> None:
    with plots.picture(file, size=(7, 4.6)) as axes:
        for place, (name, each) in enumerate(estimates.items()):
            if name not in estimates.doubts:
                margin = each.high - each.value if math.isfinite(each.high) else None
                axes.errorbar(place, each.value, margin, capsize=6, fmt="o", color="C0")
        names = [name + "\nnot trusted" * (name in estimates.doubts) for name in estimates]
        axes.set_xticks(range(len(names)), names)
        axes.axhline(estimates.behavior_value, color="grey", linestyle="--", label="as recorded")
        plots.legend_below(axes)
        axes.set(ylabel="estimated return, with 95% interval", xlim=(-0.5, len(names) - 0.5))
        title = textwrap.fill(f"Verdict: {estimates.verdict}. {estimates.reason}", 90)
        axes.set_title(title, fontsize=9, loc="left", parse_math=False)
