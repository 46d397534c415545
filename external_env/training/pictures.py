"""Draws a run's learning curve, and the picture that goes with its diagnosis."""

from pathlib import Path
from typing import Any

import numpy as np

from external_env._diagnosis.measurement import coarsened
from external_env._output.plots import legend_below, picture, shortened
from external_env.training.record import Agreement, Run

_MOST_POINTS = 80


def draw_curve(run: Run, file: Path, agreement: Agreement | None = None) -> None:
    with picture(file, size=(7, 4.4)) as axes:
        if run.settings.recording is not None and not (run.evaluations or run.baseline):
            _plot(axes, run, "loss", "on the training batches")
            axes.set_ylabel("the policy's loss")
            if agreement and agreement.loss is not None and run.settings.algo == "bc":
                which = "held-out episodes" if agreement.is_held_out else "whole episodes"
                label = f"on {which}, where {agreement.agreement:.0%} of the actions agree"
                axes.plot(run.steps, agreement.loss, "o", label=label)
        else:
            _plot_returns(axes, run)
        legend_below(axes)
        axes.set_title(run.settings.describe(), parse_math=False)
        axes.set(xlabel="steps", xlim=(0, None))


def draw_diagnosis(run: Run, file: Path) -> None:
    with picture(file, size=(11, 7.5), nrows=2, ncols=2, sharex=True) as grid:
        (returns, critic), (entropy, actions) = grid
        _plot_returns(returns, run)
        if _plot(critic, run, "explained_variance"):
            critic.set(ylabel="share of the returns' variance explained", ylim=(-1.05, 1.05))
        elif _plot(critic, run, "value"):
            critic.set_ylabel("mean action value")
        if _plot(entropy, run, "entropy"):
            entropy.set_ylabel("entropy of the actions, in nats")
        _plot(actions, run, "bound_share", "at one bound")
        _plot(actions, run, "commonest_share", "the commonest")
        _plot(actions, run, "own_share", "chosen by the policy", color="grey", linestyle="--")
        actions.set(ylabel="share of the actions", ylim=(-0.05, 1.05))
        for axes, title in zip(grid.flat, ("Return", "Critic", "Entropy", "Actions"), strict=True):
            axes.set(title=title, xlim=(0, max(1, run.steps)))
            axes.tick_params(labelbottom=True)
            axes.set_xlabel("steps")
            legend_below(axes)
            if not axes.lines:
                axes.text(
                    0.5, 0.5, "not measured in this run", ha="center", transform=axes.transAxes
                )
                axes.set_yticks([])
        found = ", ".join(each.id for each in run.findings()) or "no findings"
        returns.figure.suptitle(f"{run.settings.describe()}\n{found}", parse_math=False)


def _plot_returns(axes: Any, run: Run) -> None:
    if not run.settings.recording and not _plot(axes, run, "return_mean", run.who_acted()):
        # A run of format 1 or 2 has only these.
        points = [(r.steps, r.mean_return) for r in run.history if r.mean_return is not None]
        if points:
            axes.plot(*zip(*points, strict=True), label=f"last 100 episodes, {run.who_acted()}")
    if run.evaluations:
        points = run.evaluations
        axes.plot(*zip(*points, strict=True), "o-", color="C1", label="the policy's best actions")
    if run.baseline:
        axes.axhline(run.baseline[1], color="C3", label=f"baseline: {shortened(run.baseline[0])}")
    if run.settings.stop_return is not None:
        axes.axhline(run.settings.stop_return, color="grey", linestyle="--", label="stop return")
    axes.set_ylabel("mean return")


def _plot(axes: Any, run: Run, name: str, label: str | None = None, **style: Any) -> bool:
    """Draws one figure of the measurements. Returns whether the run has it."""
    stretches = coarsened(run.measurements, _MOST_POINTS)
    ends = np.cumsum([each.steps for each in stretches])
    points = [
        (run.steps - ends[-1] + end, value)
        for end, each in zip(ends, stretches, strict=True)
        if (value := getattr(each, name)) is not None
    ]
    if points:
        axes.plot(*zip(*points, strict=True), marker=".", label=label, **style)
    return bool(points)
