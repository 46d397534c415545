"""``make cpu-time``: the CPU time that we and Stable-Baselines3 take for the same steps.

Each run has a new process, and the two sides take turns. A time includes the start, and any child.
"""

import argparse
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from tests.learning.problems import PROBLEMS

# A name, the algorithm, the problem, the steps if not the suite's, and the target.
ROWS = {
    "start": ("ppo", "CartPole", 1000, 2.0),
    "ppo": ("ppo", "CartPole", None, 0.6),
    "agents": ("ppo", "Chargers", None, 0.8),
    "dqn": ("dqn", "CartPole", None, 0.8),
    "sac": ("sac", "Pendulum", None, 0.5),
}


def cpu_seconds():
    return sum(os.times()[:4])


def ours(algo, problem, steps, seed):
    from external_env.policy import Policy
    from external_env.training import train
    from tests.learning.suite import score_policy

    with tempfile.TemporaryDirectory() as folder:
        where = {"serving": "tests.learning.problems:serving", "env_config": {"problem": problem}}
        train(**where, algo=algo, seed=seed, max_steps=steps, out=folder)
        return cpu_seconds(), score_policy(problem, Policy.load(folder))


def peers(algo, problem, steps, seed):
    from tests.learning.peer import trained_peer
    from tests.learning.problems import mean_return

    # The peer's first iteration of PPO would be twice as long as ours.
    options = {"n_steps": steps, "batch_size": 250} if steps == ROWS["start"][2] else {}
    act = trained_peer(problem, algo, seed, steps, normalize=algo == "ppo", **options)
    return cpu_seconds(), mean_return(problem, act)


def in_new_process(side, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(side, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| Row | Steps | Our seconds | Peer's | Ratio | Target | Our return | Peer's |")
    print("|---" * 8 + "|")
    for name in options.rows:
        algo, problem, steps, target = ROWS[name]
        steps = steps or PROBLEMS[problem].steps[algo]
        runs = [
            [x for side in (ours, peers) for x in in_new_process(side, algo, problem, steps, seed)]
            for seed in options.seeds
        ]
        time, score, peers_time, peers_score = map(statistics.median, zip(*runs, strict=True))
        print(
            f"| {name} | {steps:,} | {time:.1f} | {peers_time:.1f} | {time / peers_time:.0%} "
            f"| {target:.0%} | {score:.4g} | {peers_score:.4g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
