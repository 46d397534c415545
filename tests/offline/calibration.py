"""Problems with known values, and a study of how often the estimates' intervals hold the truth.

Run ``make calibration``. Its arguments are the number of recordings for each problem, and a word
that the names of the problems must hold.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import stats

from external_env._recording.reader import RecordedEpisode
from external_env._spaces.spaces import Spaces
from external_env.offline._candidates import Candidate
from external_env.offline._estimate import add_up
from external_env.offline._fitted import fit
from external_env.offline._verdict import conclude

NAMES = ("is", "wis", "pdis", "wpdis", "fqe", "dr")


@dataclass(frozen=True)
class Coin:
    """Chooses 1 with one probability where the state is below 0, and with another elsewhere."""

    below: float
    above: float
    space = Discrete(2)

    def draw(self, states, rng):
        return (rng.random(len(states)) < np.where(states[:, 0] < 0, self.below, self.above)) * 1

    def __call__(self, states, actions):
        one = np.where(states[:, 0] < 0, self.below, self.above)
        with np.errstate(divide="ignore"):
            return np.log(np.where(actions == 1, one, 1 - one))


@dataclass(frozen=True)
class Gaussian:
    gain: float
    deviation: float
    space = Box(-np.inf, np.inf, (1,))

    def draw(self, states, rng):
        return rng.normal(self.gain * states, self.deviation)

    def __call__(self, states, actions):
        return stats.norm.logpdf(actions, self.gain * states, self.deviation)[:, 0]


@dataclass(frozen=True)
class Greedy:
    """Takes the likeliest action of another policy, as a deployed policy does."""

    of: Coin | Gaussian

    def draw(self, states, rng):
        if isinstance(self.of, Gaussian):
            return self.of.gain * states
        return (np.where(states[:, 0] < 0, self.of.below, self.of.above) > 0.5) * 1

    def __call__(self, state):
        return self.draw(state[None], None)[0]


@dataclass(frozen=True)
class Problem:
    """A level drifts, an action pushes it, and its distance from 0 costs."""

    overlap: str
    horizon: int
    episodes: int
    behavior: Coin | Gaussian
    candidate: Coin | Gaussian | Greedy

    def play(self, policy, episodes, rng):
        states, steps = rng.normal(0, 0.7, (episodes, 1)), []
        for _ in range(self.horizon):
            actions = policy.draw(states, rng)
            push = actions if actions.ndim > 1 else actions[:, None] - 0.5
            following = 0.7 * states + 0.6 * push + rng.normal(0, 0.2, states.shape)
            logps = self.behavior(states, actions)
            steps.append((states, actions, -np.abs(following[:, 0]), following, logps))
            states = following
        return [np.stack(each, axis=1) for each in zip(*steps, strict=True)]

    def truth(self):
        return (
            self.play(self.candidate, 100_000, np.random.default_rng(2**30))[2].sum(axis=1).mean()
        )

    def estimates(self, seed):
        columns = self.play(self.behavior, self.episodes, np.random.default_rng(seed))
        never, at_end = np.zeros(self.horizon, bool), np.arange(self.horizon) == self.horizon - 1
        episodes = [
            RecordedEpisode(
                f"{seed}-{i}", seen, taken, taken, paid, after, logps, never, at_end, never
            )
            for i, (seen, taken, paid, after, logps) in enumerate(zip(*columns, strict=True))
        ]
        spaces = Spaces.single(self.behavior.space, Gaussian.space)
        candidate = Candidate(self.candidate, spaces)
        fitted = fit(episodes, spaces.layouts[None], candidate, 1.0, has_probabilities=True)
        totals, is_discrete = (
            add_up(episodes, candidate.logps, 1.0),
            isinstance(self.behavior, Coin),
        )
        return conclude(totals, fitted, has_probabilities=True, is_discrete=is_discrete)


PROBLEMS = {
    "discrete, 3 steps": Problem("good", 3, 500, Coin(0.5, 0.5), Coin(0.7, 0.3)),
    "discrete, 30 steps": Problem("good", 30, 250, Coin(0.6, 0.4), Coin(0.65, 0.35)),
    "continuous, 3 steps": Problem("good", 3, 300, Gaussian(0, 0.8), Gaussian(-0.2, 0.7)),
    "discrete, 8 steps, far": Problem("poor", 8, 400, Coin(0.5, 0.5), Coin(0.8, 0.8)),
    "discrete, 30 steps, far": Problem("poor", 30, 100, Coin(0.5, 0.5), Coin(0.9, 0.1)),
    "continuous, 10 steps, far": Problem("poor", 10, 100, Gaussian(0, 0.6), Gaussian(-0.6, 0.3)),
    "discrete, 2 steps, greedy": Problem("good", 2, 500, Coin(0.6, 0.4), Greedy(Coin(0.7, 0.3))),
    "discrete, 6 steps, greedy": Problem("poor", 6, 200, Coin(0.5, 0.5), Greedy(Coin(0.7, 0.3))),
    "continuous, 3 steps, greedy": Problem(
        "poor", 3, 300, Gaussian(0, 0.8), Greedy(Gaussian(-0.5, 1))
    ),
    "discrete, fixed rule": Problem("none", 8, 200, Coin(0, 0), Coin(0.9, 0)),
}


def main(draws, word):
    is_good = True
    print(f"| Problem | Overlap | {' | '.join(NAMES)} |\n|{'---|' * (2 + len(NAMES))}")
    for name, problem in PROBLEMS.items():
        if word not in name:
            continue
        truth, trusted, held = problem.truth(), Counter(), Counter()
        for estimates in map(problem.estimates, range(draws)):
            for each in set(NAMES) - estimates.doubts.keys():
                trusted[each] += 1
                held[each] += estimates[each].low <= truth <= estimates[each].high
        print(
            f"| {name} | {problem.overlap} |",
            *(f"{held[n]} of {trusted[n]} |" for n in NAMES),
            flush=True,
        )
        is_good &= all(held[n] >= 0.92 * trusted[n] - 1 for n in NAMES)
        is_good &= problem.overlap != "good" or min(map(trusted.get, NAMES)) >= 0.95 * draws
    return is_good


if __name__ == "__main__":
    warnings.simplefilter("error")
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 200, "".join(sys.argv[2:])))
