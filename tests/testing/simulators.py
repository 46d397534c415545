"""Small simulators of different kinds, with gymnasium's interface, for the kit's corpus."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Simulator(gym.Env):
    """``carried`` names the attribute that a careless reset would leave as it is."""

    limit, carried = 30, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin(self.np_random)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward, terminated = self.advance(action, self.np_random)
        return self.observe(), float(reward), bool(terminated), self.t >= self.limit, {}


class Tank(Simulator):
    """A continuous plant with noise and a target for each episode."""

    action_space, observation_space = Box(-1, 1, (2,)), Box(-np.inf, np.inf, (3,), np.float64)
    carried = "level"

    def begin(self, rng):
        self.level, self.heat, self.target = rng.uniform(-1, 1, 3)

    def advance(self, action, rng):
        self.level += 0.3 * action[0] - 0.1 * self.level + rng.normal(0, 0.03)
        self.heat += 0.2 * action[1] - 0.2 * self.heat + rng.normal(0, 0.03)
        return -abs(self.level - self.target) - self.heat**2, False

    def observe(self):
        return np.array([self.level, self.heat, self.target])


class Shop(Simulator):
    """An inventory with random demand, rewards of both signs, and a nested observation."""

    action_space = Discrete(5)
    observation_space = Dict(
        stock=Box(0, np.inf, (1,), np.float64), price=Box(0, 9, (1,), np.float64)
    )
    limit, carried = 20, "stock"

    def begin(self, rng):
        self.stock, self.price = float(rng.integers(0, 9)), rng.uniform(1, 2)

    def advance(self, action, rng):
        sold = min(self.stock + action, rng.poisson(2))
        self.stock += action - sold
        reward = self.price * sold - action - 0.1 * self.stock
        self.price = float(np.clip(self.price + rng.normal(0, 0.1), 0.5, 3))
        return reward, False

    def observe(self):
        return {"stock": np.array([self.stock]), "price": np.array([self.price])}


class Maze(Simulator):
    """A grid with a goal, a cost for each step, and episodes that end in both ways."""

    action_space, observation_space = Discrete(4), Box(0, 4, (2,), np.float64)
    limit, carried = 25, "x"

    def begin(self, rng):
        self.x, self.y = map(int, rng.integers(0, 4, 2))

    def advance(self, action, rng):
        dx, dy = [(1, 0), (-1, 0), (0, 1), (0, -1)][action]
        self.x, self.y = np.clip([self.x + dx, self.y + dy], 0, 4)
        has_arrived = (self.x, self.y) == (4, 4)
        return 1.0 if has_arrived else -0.01 * (8 - self.x - self.y), has_arrived

    def observe(self):
        return np.array([self.x, self.y], float)


class Drone(Simulator):
    """A mass that falls unless it is pushed, and crashes at the ground or the ceiling."""

    action_space, observation_space = Discrete(3), Box(-np.inf, np.inf, (2,), np.float64)
    limit, carried = 40, "speed"

    def begin(self, rng):
        self.height, self.speed = rng.uniform(-0.5, 0.5), rng.uniform(-0.05, 0.05)

    def advance(self, action, rng):
        self.speed = 0.9 * self.speed + 0.03 * (action - 1) + rng.normal(0, 0.002)
        self.height += self.speed
        return 1 - abs(self.height), abs(self.height) > 1

    def observe(self):
        return np.array([self.height, self.speed])


class Picker(Simulator):
    """Takes each of six items once, and raises for one that is gone. The mask says which."""

    action_space = Discrete(6)
    observation_space = Dict(worth=Box(0, 1, (6,), np.float64), action_mask=MultiBinary(6))
    limit = 100

    def begin(self, rng):
        self.worth, self.left = rng.uniform(0, 1, 6), np.ones(6, np.int8)

    def advance(self, action, rng):
        if not self.left[action]:
            raise ValueError(f"item {action} is gone")
        self.left[action] = 0
        return self.worth[action], self.left.sum() == 2

    def observe(self):
        return {"worth": self.worth.copy(), "action_mask": self.left.copy()}
