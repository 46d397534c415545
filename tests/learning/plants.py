"""Small plants in their own units, for the learning suite. None was scaled to suit a learner."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Plant(gym.Env):
    """A plant never terminates. Its episodes are cut off after ``length`` steps."""

    length = 100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start(self.np_random)
        return np.array(self.readings(), np.float32), {}

    def step(self, action):
        reward = self.advance(action, self.np_random)
        self.t += 1
        return np.array(self.readings(), np.float32), reward, False, self.t >= self.length, {}


def unbounded(size):
    return Box(-np.inf, np.inf, (size,))


class Heating(Plant):
    """Keeps a house at its setpoint. Temperatures are in kelvins, and the cost is in joules."""

    length, observation_space, action_space = 96, unbounded(4), Box(0, 8000, (1,))

    def start(self, rng):
        self.room, self.setpoint = rng.uniform(288, 296), rng.uniform(292, 295)
        self.radiator, self.weather = self.room, rng.uniform(270, 285)

    @property
    def outside(self):
        return self.weather - 4 * np.cos(2 * np.pi * self.t / 96)

    def readings(self):
        return self.room, self.radiator, self.outside, self.setpoint

    def advance(self, action, rng):
        watts, given = float(action[0]), 200 * (self.radiator - self.room)
        self.radiator += 900 * (watts - given) / 5e5
        self.room += 900 * (given - 180 * (self.room - self.outside)) / 4e6 + rng.normal(0, 0.03)
        return -900 * watts - 2e6 * abs(self.room - self.setpoint)


class Dosing(Plant):
    """Holds a concentration of some thousandths. A dose arrives three steps after it is given."""

    length, observation_space, action_space = 60, unbounded(5), Box(0, 2e-3, (1,))

    def start(self, rng):
        self.level, self.target = rng.uniform(0, 8e-3), rng.uniform(2e-3, 7e-3)
        self.pipe = deque([0.0] * 3)

    def readings(self):
        return self.level, self.target, *self.pipe

    def advance(self, action, rng):
        self.pipe.append(float(action[0]))
        self.level = max(0, 0.8 * self.level + self.pipe.popleft() + rng.normal(0, 5e-5))
        return -abs(self.level - self.target) / 10


class Inventory(Plant):
    """Orders pallets of 50 units, which take three days to come. The profit is in dollars."""

    length, observation_space, action_space = 60, unbounded(5), Discrete(6)

    def start(self, rng):
        self.stock, self.mean_demand = rng.uniform(0, 400), rng.uniform(60, 180)
        self.ordered = deque([100.0] * 3)

    def readings(self):
        return self.stock, self.mean_demand, *self.ordered

    def advance(self, action, rng):
        self.ordered.append(50.0 * action)
        self.stock = min(1500, self.stock + self.ordered.popleft())
        sold = min(self.stock, max(0, rng.normal(self.mean_demand, 25)))
        self.stock -= sold
        return 12 * sold - 7 * self.ordered[-1] - 0.6 * self.stock


class Battery(Plant):
    """Buys and sells power by the hour, at a price that follows the day."""

    length, observation_space, action_space = 72, unbounded(4), Box(-250, 250, (1,))

    def start(self, rng):
        self.charge, self.surprise = rng.uniform(0, 500), 0.0

    @property
    def price(self):
        return 0.2 - 0.1 * np.cos(2 * np.pi * self.t / 24) + self.surprise

    def readings(self):
        angle = 2 * np.pi * self.t / 24
        return self.charge, self.price, np.sin(angle), np.cos(angle)

    def advance(self, action, rng):
        bought = float(np.clip(action[0], -self.charge, 1000 - self.charge))
        cost = self.price * bought + 0.01 * abs(bought)
        self.charge += bought
        self.surprise = 0.8 * self.surprise + rng.normal(0, 0.01)
        return -cost


class Reactor(Plant):
    """More feed earns more and heats the vessel. Once it is too hot, a safety rule takes over."""

    observation_space, action_space = unbounded(3), Box(0, 100, (1,))

    def start(self, rng):
        self.heat, self.coolant, self.feed = rng.uniform(330, 370), rng.uniform(285, 315), 0.0

    def readings(self):
        return self.heat, self.coolant, self.feed

    def rule(self):
        """Returns the action that overrules the policy, if there is one."""
        return np.zeros(1, np.float32) if self.heat > 380 else None

    def advance(self, action, rng):
        spoilt = 400 * (self.heat > 380)
        self.feed += 0.5 * (float(action[0]) - self.feed)
        self.heat += 0.16 * self.feed - 0.1 * (self.heat - self.coolant) + rng.normal(0, 0.7)
        return 3 * self.feed - spoilt


class Chargers(Plant):
    """Four agents charge cars before they leave, and all pay more when the site draws more.

    Observations, actions and rewards have a row for each agent.
    """

    agents = tuple(f"charger_{number}" for number in range(4))
    length, observation_space, action_space = 48, unbounded(4), Discrete(4)

    def start(self, rng):
        self.needed, self.hours_left = rng.uniform(10, 50, 4), rng.integers(4, 12, 4)
        self.load = 0.0

    @property
    def tariff(self):
        return 0.15 if self.t % 8 < 4 else 0.45

    def readings(self):
        return [(*own, self.t % 8, self.load) for own in np.c_[self.needed, self.hours_left]]

    def advance(self, action, rng):
        drawn = np.minimum(self.needed, 5.5 * np.asarray(action))
        self.load = drawn.sum()
        self.needed, self.hours_left = self.needed - drawn, self.hours_left - 1
        leaves = self.hours_left == 0
        cost = drawn * (self.tariff + 0.003 * self.load) + leaves * self.needed
        self.needed = np.where(leaves, rng.uniform(10, 50, 4), self.needed)
        self.hours_left = np.where(leaves, rng.integers(4, 12, 4), self.hours_left)
        return -cost
