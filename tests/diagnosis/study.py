"""``make diagnosis``: how often a spoiled run gets its finding, and a healthy one gets any.

The healthy runs are the learning suite's. The exit status is 1 if a target is missed.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from external_env.training import train
from external_env.training.folder import RunFolder
from tests.diagnosis.spoiled import SPOILS
from tests.learning.problems import PROBLEMS

LEAST_FOUND, MOST_FALSE_ALARMS = 0.9, 0.05


def spoiled_run(name, problem):
    spoil = SPOILS[name]
    return spoil.settings | {
        "serving": "tests.diagnosis.spoiled:serving",
        "env_config": {"problem": problem, **spoil.loop},
        "max_steps": spoil.steps,
    }


def healthy_run(problem, algo):
    return {
        "serving": "tests.learning.problems:serving",
        "env_config": {"problem": problem},
        "algo": algo,
        "max_steps": PROBLEMS[problem].steps[algo],
    }


def findings_of(folder, seed, settings):
    if not RunFolder(folder).has_checkpoint():
        train(out=folder, seed=seed, **settings)
    return [each.id for each in RunFolder(folder).read().findings()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[2])
    parser.add_argument("--algos", nargs="*", default=["ppo", "dqn", "sac"], help="of healthy runs")
    parser.add_argument(
        "--runs", type=Path, help="keep the runs here, and use those that are there"
    )
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    cases = [
        (f"{problem}: {name}", spoil.finding, spoiled_run(name, problem))
        for name, spoil in SPOILS.items()
        for problem in spoil.problems
    ] + [
        (f"{problem}: healthy {algo}", None, healthy_run(problem, algo))
        for algo in options.algos
        for problem in PROBLEMS
        if algo in PROBLEMS[problem].steps
    ]
    hits, alarms = [], []
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.workers, get_context("spawn")) as pool,
    ):
        root = Path(options.runs or scratch)
        runs = [
            (title, due, pool.submit(findings_of, root / title, seed, settings))
            for seed in options.seeds
            for name, due, settings in cases
            for title in [f"{name}, seed {seed}"]
        ]
        for title, due, run in runs:
            found = run.result()
            (hits if due else alarms).append(due in found if due else bool(found))
            is_right = hits[-1] if due else not found
            print(
                f"| {title} | {', '.join(found)} | {'right' if is_right else 'wrong'} |", flush=True
            )
    print(f"\n{sum(hits)} of {len(hits)} spoiled runs got the right finding.")
    print(f"{sum(alarms)} of {len(alarms)} healthy runs got any.")
    return int(sum(hits) < LEAST_FOUND * len(hits) or sum(alarms) > MOST_FALSE_ALARMS * len(alarms))


if __name__ == "__main__":
    raise SystemExit(main())
