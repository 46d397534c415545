"""Whole loops of kinds that users bring, correct and with the mistakes that each kind invites."""

import math
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from external_env import ExternalEnv, ExternalMultiAgentEnv
from serving_adapters import MultiAgentServing, SimpleServing
from tests.testing import plants
from tests.testing.simulators import Maze


def plant(kind):
    return lambda mistake, seed: SimpleServing(kind(mistake), seed=seed)


class Archer(ExternalEnv):
    """Is paid only at the end. One game in ten is over before the first shot."""

    def __init__(self, mistake, seed):
        super().__init__(Discrete(3), plants.numbers(2))
        self.mistake, self.rng = mistake, np.random.default_rng(seed)

    def run(self):
        self.aim = self.rng.normal()
        while True:
            episode, shots = self.start_episode(), 5 * (self.rng.random() > 0.1)
            for left in range(shots, 0, -1):
                self.aim += 0.3 * (self.get_action(episode, [self.aim, left]) - 1)
            last, self.aim = self.aim, self.rng.normal()
            self.log_returns(episode, -abs(self.aim if self.mistake else last))
            self.end_episode(episode, [last, 0])


class Nim(ExternalMultiAgentEnv):
    """Whoever takes the last stone wins. That may be at the first move."""

    def __init__(self, mistake, seed):
        super().__init__(Discrete(3), Box(0, 12, (1,)), agents=["north", "south"])
        self.mistake, self.rng = mistake, np.random.default_rng(seed)

    def run(self):
        while True:
            episode, stones = self.start_episode(), int(self.rng.integers(1, 13))
            mover, other = "north", "south"
            while stones > 0:
                stones -= 1 + self.get_action(episode, {mover: [stones]})[mover]
                mover, other = other, mover
            rewards = {
                "pays only the last mover": {other: 1},
                "pays the next player": {mover: 1},
                "swaps the players": {mover: 1, other: -1},
            }
            self.log_returns(episode, rewards.get(self.mistake, {other: 1, mover: -1}))
            self.end_episode(episode, {mover: [0], other: [0]})


class Road(ExternalMultiAgentEnv):
    """Cars enter, and leave at the far end."""

    def __init__(self, mistake, seed):
        super().__init__(Box(0, 1, (1,)), plants.numbers(1))
        self.mistake, self.rng = mistake, np.random.default_rng(seed)

    def run(self):
        while True:
            episode, cars = self.start_episode(), {}
            for t in range(24):
                if t % 3 == 0:
                    cars[f"car {t}"] = self.rng.uniform(0, 0.5)
                if not cars:
                    continue
                speeds = self.get_action(episode, {car: [x] for car, x in cars.items()})
                cars = {car: x + 0.1 + float(speeds[car][0]) for car, x in cars.items()}
                done = {car: x > 4 for car, x in cars.items()}
                rewards = {car: 5 * done[car] - 0.1 - speeds[car][0] ** 2 for car in cars}
                cars = {car: x for car, x in cars.items() if not done[car]}
                if self.mistake:
                    rewards, done = {car: rewards[car] for car in cars}, {}
                self.log_returns(episode, rewards, {}, done)
            self.end_episode(episode, {car: [x] for car, x in cars.items()}, truncated=True)


class Vector(ExternalEnv):
    """Drives gymnasium's vector env, which resets itself in the step after an ending."""

    def __init__(self, mistake, seed):
        self.envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
        super().__init__(self.envs.single_action_space, self.envs.single_observation_space)
        self.mistake, self.seed = mistake, seed

    def run(self):
        seen, episodes = self.envs.reset(seed=100 * self.seed)[0], [None, None]
        is_over = np.zeros(2, bool)
        while True:
            reported = [i for i in range(2) if self.mistake or not is_over[i]]
            actions = np.zeros(2, int)
            for i in reported:
                episodes[i] = episodes[i] or self.start_episode()
                actions[i] = self.get_action(episodes[i], seen[i])
            seen, rewards, terminated, truncated, _ = self.envs.step(actions)
            is_over = terminated | truncated
            for i in reported:
                self.log_returns(episodes[i], rewards[i])
                if is_over[i]:
                    self.end_episode(episodes[i], seen[i], truncated=not terminated[i])
                    episodes[i] = None


class EpsilonGreedy(SimpleServing):
    def __init__(self, mistake, seed):
        super().__init__(Maze(), seed=seed)
        self.mistake, self.rng = mistake, np.random.default_rng([seed, 1])

    def get_action(self, episode_id, observation):
        best, explores = int(observation @ [1, 3]) % 4, self.rng.random() < 0.2
        action = int(self.rng.integers(4)) if explores else best
        chance = (0.2 if explores else 0.8) if self.mistake else 0.05 + 0.8 * (action == best)
        self.log_action(episode_id, observation, action, action_logp=math.log(chance))
        return action


class Corridor(gym.Env):
    """Has no randomness at all."""

    action_space, observation_space = Discrete(2), Discrete(9)

    def __init__(self, mistake):
        self.place = 4

    def reset(self, *, seed=None, options=None):
        self.place = 4
        return self.place, {}

    def step(self, action):
        self.place += 2 * int(action) - 1
        return self.place, float(self.place == 8), self.place in (0, 8), False, {}


def simple_spread(mistake, seed):
    from mpe2 import simple_spread_v4

    return MultiAgentServing(simple_spread_v4.parallel_env(), seed=seed)


def own_score(serving):
    return serving.env.score


@dataclass(frozen=True)
class System:
    make: object
    """Takes a mistake or ``None``, and a seed."""
    mistakes: dict = field(default_factory=dict)
    """For each one, the rule that finds it, and words that its advice must have."""
    options: dict = field(default_factory=dict)

    def factory(self, mistake=None):
        return lambda seed: self.make(mistake, seed)


_TOTAL = {"logs the total": ("rewards-per-step", "log its change since the last step")}
_UNIT = "actions-matter", "the simulator's unit"
_ALL_PLAYERS = "rewards-reach-all", "log every player's reward"
_SCORE = "returns-match-score"
SYSTEMS = {
    "servo": System(plant(plants.Servo), _TOTAL),
    "exchanger": System(plant(plants.Exchanger), _TOTAL),
    "trader": System(plant(plants.Trader), _TOTAL),
    "heater": System(
        plant(plants.Heater),
        {
            "is unplugged": ("actions-matter", "does not get this action"),
            "casts to int": ("actions-matter", "Execute it as a float"),
            "has a seed of its own": ("seeds-differ", "Seed the simulator's generator with it"),
        },
    ),
    "greenhouse": System(
        plant(plants.Greenhouse),
        {
            "ignores the vent": ("actions-matter", "does not get this action"),
            "passes percent for a share": _UNIT,
            "passes a share for percent": _UNIT,
        },
    ),
    "pipe": System(plant(plants.Pipe)),
    "declared pipe": System(
        plant(plants.Pipe),
        {"adds a step of delay": ("actions-on-time", "executed late")},
        {"delay": 3},
    ),
    "depot": System(plant(plants.Depot), _TOTAL),
    "catch": System(plant(plants.Catch)),
    "tracker": System(
        plant(plants.Tracker),
        {
            "flips the sign": (_SCORE, "wrong sign"),
            "pays one frame of four": (_SCORE, "add up the rewards"),
            "keeps the first setpoint": (_SCORE, "an earlier setpoint"),
        },
        {"score": own_score},
    ),
    "archer": System(Archer, {"scores after the reset": ("rewards-vary", "after the reset")}),
    "nim": System(
        Nim,
        {
            "pays only the last mover": _ALL_PLAYERS,
            "pays the next player": _ALL_PLAYERS,
            "swaps the players": ("rewards-reach-all", "gets the opponent's reward"),
        },
    ),
    "road": System(Road, {"drops a car unpaid": ("episodes-closed", "multiagent_done_dict")}),
    "vector": System(Vector, {"reports the reset": ("one-call-per-step", "Do not report")}),
    "epsilon-greedy": System(
        EpsilonGreedy, {"logs its branch": ("logp-matches", "Add up all the ways")}
    ),
    "corridor": System(plant(Corridor)),
    "simple_spread": System(simple_spread),
}
WRONG = [(name, mistake) for name, each in SYSTEMS.items() for mistake in each.mistakes]
