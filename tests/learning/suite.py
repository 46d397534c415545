"""``make learning``: trains our defaults beside Stable-Baselines3, and prints the scores.

A score is 0 for random play and 1 for the peer. The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from tests.learning.problems import PROBLEMS, agents_of, by_agent, mean_return, random_return

PEER_RESULTS = Path("build", "learning")
LEAST_SCORE = 0.95
OTHER_UNITS = (1e4, 1), (1e-4, 1), (1, 1e4), (1, 1e-4)


@dataclass(frozen=True)
class Ours:
    problem: str
    algo: str
    seed: int
    reward_factor: float = 1
    observation_factor: float = 1

    def __call__(self):
        from external_env.policy import Policy
        from external_env.training import train

        units = {"reward_factor": self.reward_factor, "observation_factor": self.observation_factor}
        with tempfile.TemporaryDirectory() as folder:
            train(
                serving="tests.learning.problems:serving",
                env_config={"problem": self.problem, **units},
                algo=self.algo,
                seed=self.seed,
                max_steps=PROBLEMS[self.problem].steps[self.algo],
                out=folder,
            )
            return score_policy(self.problem, Policy.load(folder), self.observation_factor)


def score_policy(problem, policy, observation_factor=1):
    simulator = PROBLEMS[problem].make()

    def act_for_all(rows):
        return list(policy.act(by_agent(simulator, rows)).values())

    act = act_for_all if agents_of(simulator) else policy.act
    return mean_return(problem, act, observation_factor)


@dataclass(frozen=True)
class Peer:
    """Its results are kept, since they do not depend on our code."""

    problem: str
    algo: str
    seed: int
    normalize: bool

    def __call__(self):
        from tests.learning.peer import peer_return

        steps = PROBLEMS[self.problem].steps[self.algo]
        name = "-".join(map(str, [*astuple(self), steps, version("stable-baselines3")]))
        file = PEER_RESULTS / f"{name}.json"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(peer_return(*astuple(self))))
        return json.loads(file.read_text())


def compare(pool, problem, algo, seeds, units):
    """Starts the runs of one row. Returns a function that prints it and returns its score."""
    peers = [
        [pool.submit(Peer(problem, algo, seed, normalize)) for seed in seeds]
        for normalize in ([True] if algo == "ppo" else [True, False])
    ]
    ours = [pool.submit(Ours(problem, algo, seed, *units)) for seed in seeds]

    def finish():
        peer = max(statistics.median(run.result() for run in runs) for runs in peers)
        random, returns = random_return(problem), [run.result() for run in ours]
        scores = sorted((each - random) / (peer - random) for each in returns)
        name = problem if units == (1, 1) else "{}, rewards x {:g}, observations x {:g}"
        print(
            f"| {algo.upper()} | {name.format(problem, *units)} "
            f"| {PROBLEMS[problem].steps[algo]:,} "
            f"| {random:.4g} | {peer:.4g} | {statistics.median(returns):.4g} "
            f"| {statistics.median(scores):.2f} | {scores[0]:.2f} to {scores[-1]:.2f} |",
            flush=True,
        )
        return statistics.median(scores)

    return finish


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=["ppo", "dqn", "sac"])
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=PROBLEMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--units", action="store_true", help="train in other units instead")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    print("| Algorithm | Problem | Steps | Random | Peer | Ours | Score | Range of the seeds |")
    print("|---" * 8 + "|")
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        rows = [
            compare(pool, problem, algo, options.seeds, units)
            for algo in options.algos
            for problem in options.problems
            if algo in PROBLEMS[problem].steps
            for units in (OTHER_UNITS if options.units else [(1, 1)])
        ]
        scores = [finish() for finish in rows]
    print(f"\nThe lowest score is {min(scores):.2f}, and the mean {statistics.mean(scores):.2f}.")
    return int(min(scores) < LEAST_SCORE or statistics.mean(scores) <= 1)


if __name__ == "__main__":
    raise SystemExit(main())
