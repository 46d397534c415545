"""The benchmark's arithmetic and its files. No test here holds a speed to a target."""

import json

import pytest

from external_env.bench import summary
from tests.helpers import assert_one_line


def row(backend, seconds, is_warmup=False, steps=2000):
    phases = {f"{phase}_s": 0.1 for phase in summary.PHASES}
    measured = {"steps": steps, "seconds": seconds, "p50_ms": 1, "p99_ms": 2, "peak_mb": 3}
    return {
        "workload": "cartpole-1",
        "backend": backend,
        "is_warmup": is_warmup,
        **measured,
        **phases,
    }


def test_ratios_are_of_medians_without_the_warm_up():
    rows = [row("in-process", 99, is_warmup=True), *(row("in-process", s) for s in (1, 2, 50))]
    rows += [row("stock", 6), row("bare", 2), row("remote", 4), row("2.38 remote", 10, steps=250)]
    ours, *_, peer = summaries = summary.summarise(rows)
    assert (ours.steps_per_s, ours.speed_up) == (1000, 3)
    assert ours.hours_per_1000_iterations == pytest.approx(2100 / 3600)
    assert (peer.seconds["env"], peer.seconds["learning"]) == (0.8, 0.1)
    ratios = [(each.value, each.is_met) for each in summary.ratios(summaries)]
    assert ratios == [(1, False), (20, True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--iterations 2 --warmup 2", "leaves none"),
        ("--warmup -1", "--warmup"),
        ("--workload pong", "no --workload pong"),
        ("--workload 10000-open --backend stock", "None of these back ends"),
    ],
)
def test_impossible_values_are_refused(command, arguments, message):
    assert_one_line(command("bench", *arguments.split()), message)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.extended
def test_every_back_end_does_the_same_work_in_turns(run, tmp_path):
    result = run("bench", "--workload", "cartpole-8", "--iterations", 2, "--out", "out")
    assert result.returncode == 0, result.stderr
    stored = json.loads((tmp_path / "out/bench.json").read_text())
    backends = ["in-process", "remote", "local", "stock", "bare"]
    assert [(r["backend"], r["is_warmup"], r["steps"]) for r in stored["rows"]] == [
        (backend, is_warmup, 4000) for is_warmup in (True, False) for backend in backends
    ]
    assert all(0 < r["inference_s"] + r["env_s"] < r["seconds"] for r in stored["rows"])
    assert {"ray", "torch", "python"} <= stored["versions"]["ours"].keys()
    assert all(backend in result.stdout for backend in backends)
    assert (tmp_path / "out/bench.png").read_bytes().startswith(b"\x89PNG")
