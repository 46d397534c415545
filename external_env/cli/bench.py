"""``external-env bench``: its arguments, and its report."""

import dataclasses
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from external_env._output import console, plots
from external_env.bench import run as runs
from external_env.bench import summary
from external_env.bench.workloads import OURS, PEERS, REFERENCES, WORKLOADS
from external_env.cli import _options as options
from external_env.errors import ConfigurationError


def bench(
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"What to run: {', '.join(WORKLOADS)}. It may be repeated.",
            show_default="all",
            metavar="NAME",
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help=f"What runs it: {', '.join(OURS + REFERENCES)}. It may be repeated.",
            show_default="all",
            metavar="NAME",
        ),
    ] = None,
    peer: Annotated[bool, typer.Option("--peer", help="Add Ray 2.38's own classes.")] = False,
    soak: Annotated[
        bool, typer.Option("--soak", help="Watch memory over a million steps.")
    ] = False,
    iterations: Annotated[
        int, typer.Option(help="How many iterations to run, the warm-up included.", min=1)
    ] = 6,
    warmup: Annotated[
        int, typer.Option(help="How many of the first iterations to discard.", min=0)
    ] = 1,
    seed: Annotated[
        int, typer.Option(help="The seed of the network and the envs.", min=0, max=2**30)
    ] = 0,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The folder for the results.", show_default="a new folder in runs/", metavar="DIR"
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare the ways of feeding RLlib, side by side on the same work."""
    if warmup >= iterations:
        raise ConfigurationError(f"--warmup {warmup} leaves none of the {iterations} --iterations.")
    for option, given, known in (
        ("workload", workload, WORKLOADS),
        ("backend", backend, OURS + REFERENCES),
    ):
        if unknown := set(given or ()) - set(known):
            raise ConfigurationError(
                f"There is no --{option} {min(unknown)}. Choose from {list(known)}."
            )
    backends = [*(backend or OURS + REFERENCES), *PEERS * peer]
    names = [
        n
        for n in dict.fromkeys(workload or WORKLOADS)
        if set(WORKLOADS[n].backends) & set(backends)
    ]
    if not names:
        raise ConfigurationError("None of these back ends runs these workloads.")
    folder = (out or Path("runs", time.strftime("bench-%Y%m%d-%H%M%S"))).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {folder}: {error.strerror}.") from error
    settings = runs.BenchSettings(names, backends, iterations, warmup, seed, soak)
    with console.status() as show:
        run = runs.measure(settings, folder / "bench.log", show)
    summaries = summary.summarise(run.rows)
    ratios = list(summary.ratios(summaries))
    document = dataclasses.asdict(run) | {"summaries": summaries, "ratios": ratios}
    (folder / "bench.json").write_bytes(msgspec.json.format(msgspec.json.encode(document)))
    _draw(summaries, folder / "bench.png")
    if as_json:
        console.print_json(document)
    else:
        _print(summaries, ratios, run)
    print(f"Saved in {folder}: bench.json, bench.png", file=sys.stderr)


def _print(
    summaries: list[summary.Summary], ratios: list[summary.Ratio], run: runs.BenchRun
) -> None:
    def show(number: float | None, form: str) -> str:
        return "" if number is None else format(number, form)

    for name in dict.fromkeys(each.workload for each in summaries):
        own = [each for each in summaries if each.workload == name]
        console.print_table(
            (name, "steps/s", "x stock", "p50 ms", "p99 ms", "peak MB", "h/1000 iter."),
            [
                (
                    *(each.backend, f"{each.steps_per_s:,.0f}", show(each.speed_up, ".1f")),
                    *(show(each.p50_ms, ".2f"), show(each.p99_ms, ".2f"), f"{each.peak_mb:,.0f}"),
                    f"{each.hours_per_1000_iterations:.2f}",
                )
                for each in own
            ],
        )
        console.print_table(
            ("ms an iteration", *(phase.replace("_", " ") for phase in summary.PHASES)),
            [
                (e.backend, *(f"{1000 * s:,.0f}" for s in e.seconds.values()))
                for e in own
                if e.backend not in PEERS
            ],
        )
        print()
    if ratios:
        console.print_table(
            ("Target", "Measured", "At least", ""),
            [
                (r.name, f"{r.value:.2f}", f"{r.target:g}", "met" if r.is_met else "missed")
                for r in ratios
            ],
        )
    if sizes := run.soak_resident_mb:
        print(
            f"Memory: {sizes[0]:.0f} MB after 0.1 million steps, {sizes[-1]:.0f} MB after 1 million"
        )
        print(f"The longest garbage collection took {run.soak_longest_gc_pause_ms:.0f} ms")


def _draw(summaries: list[summary.Summary], file: Path) -> None:
    colours = dict.fromkeys(OURS, "tab:blue") | dict.fromkeys(PEERS, "tab:orange")
    with plots.picture(file, size=(8, 1 + 0.25 * len(summaries))) as axes:
        bars = axes.barh(
            [f"{each.workload}: {each.backend}" for each in summaries],
            [each.steps_per_s for each in summaries],
            color=[colours.get(each.backend, "tab:gray") for each in summaries],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(xscale="log", xlabel="steps per second, median", xmargin=0.12, ymargin=0.01)
        axes.invert_yaxis()
