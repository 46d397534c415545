"""Plants with what real ones have: dead time, inertia, saturation, lead times and slow sensors.

Each takes the name of a mistake, or ``None`` to be correct.
"""

from collections import deque

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from tests.testing.simulators import Simulator


def numbers(count):
    return Box(-np.inf, np.inf, (count,), np.float64)


class Plant(Simulator):
    """Keeps a score of its own, whatever it reports."""

    def __init__(self, mistake=None):
        self.mistake, self.score = mistake, 0.0

    def reset(self, *, seed=None, options=None):
        self.score = 0.0
        is_fixed = self.mistake == "has a seed of its own"
        return super().reset(seed=5 if is_fixed else seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.score += reward
        wrong = {"logs the total": self.score, "flips the sign": -reward}
        return observation, wrong.get(self.mistake, reward), *rest


class Servo(Plant):
    """Starts at rest and drifts away, so its cost looks like a sum."""

    action_space, observation_space, limit = Box(-1, 1, (1,)), numbers(2), 60

    def begin(self, rng):
        self.x = self.speed = 0.0

    def advance(self, action, rng):
        self.speed += 0.02 * action[0] + 0.05 * (0.3 - self.speed) + rng.normal(0, 0.005)
        self.x += self.speed
        return -(self.x**2), False

    def observe(self):
        return np.array([self.x, self.speed])


class Exchanger(Plant):
    """Its cost grows with every step, as it fouls."""

    action_space, observation_space, limit = Box(0, 1, (1,)), numbers(2), 50

    def begin(self, rng):
        self.fouling, self.load = 0.0, rng.uniform(0.5, 1)

    def advance(self, action, rng):
        self.fouling += 0.01 + 0.04 * action[0] * self.load
        self.load += rng.normal(0, 0.01)
        return -self.fouling * (1 + 0.2 * self.fouling), False

    def observe(self):
        return np.array([self.fouling, self.load])


class Trader(Plant):
    """Wins and loses in turn, and shows the clock and its own position."""

    action_space, observation_space, limit = Discrete(3), numbers(3), 15

    def begin(self, rng):
        self.price, self.position = rng.normal(0, 1), 0

    def advance(self, action, rng):
        move, self.position = rng.normal(-0.2 * self.price, 0.5), action - 1
        self.price += move
        return self.position * move, False

    def observe(self):
        return np.array([self.price, self.position, self.t / self.limit])


class Heater(Plant):
    """Pays for energy, shows its last two actions, and saturates at 80%."""

    action_space, observation_space = Box(0, 1, (1,)), numbers(3)

    def begin(self, rng):
        self.warmth, self.last = 18.0, deque([0.0, 0.0], 2)

    def advance(self, action, rng):
        self.last.append(float(action[0]))
        asked = min(self.last[-1], 0.8)
        power = {"is unplugged": 0, "casts to int": int(self.last[-1])}.get(self.mistake, asked)
        self.warmth += 2 * power - 0.1 * (self.warmth - 12) + rng.normal(0, 0.2)
        return -abs(self.warmth - 21) - 0.3 * power - 0.3 * asked * (
            self.mistake == "is unplugged"
        ), False

    def observe(self):
        return np.array([self.warmth, *self.last])


class Greenhouse(Plant):
    """Has an action with parts, and a sensor that is read every fourth step."""

    action_space = Dict(heat=Box(0, 1, (1,)), lamp=Discrete(2), vent=Box(0, 100, (1,)))
    observation_space = numbers(3)

    def begin(self, rng):
        self.warmth, self.damp, self.growth = rng.uniform(0, 1, 3)
        self.measured, self.target = self.damp, rng.uniform(0, 1)

    def advance(self, action, rng):
        percent = action["vent"][0]
        vent = {"ignores the vent": 0.5, "passes percent for a share": min(percent, 1)}
        heat = action["heat"][0] / (100 if self.mistake == "passes a share for percent" else 1)
        self.warmth += 0.3 * heat - 0.2 * self.warmth + rng.normal(0, 0.1)
        self.damp += 0.1 - 0.3 * vent.get(self.mistake, percent / 100) * self.damp
        self.damp += rng.normal(0, 0.02)
        self.growth += 0.1 * action["lamp"] - 0.1 * self.growth + rng.normal(0, 0.02)
        self.measured = self.damp if self.t % 4 == 0 else self.measured
        return self.growth - abs(self.warmth - 0.7) - self.damp, False

    def observe(self):
        return np.array([self.warmth, self.measured, self.growth])


class Pipe(Plant):
    """What goes in comes out three steps later."""

    action_space, observation_space = Box(-1, 1, (1,)), numbers(2)

    def begin(self, rng):
        self.outlet, self.target = rng.uniform(-1, 1, 2)
        self.inside = deque([0.0] * (4 if self.mistake == "adds a step of delay" else 3))

    def advance(self, action, rng):
        self.inside.append(action[0])
        self.outlet += 0.5 * (self.inside.popleft() - self.outlet) + rng.normal(0, 0.02)
        return -abs(self.outlet - self.target), False

    def observe(self):
        return np.array([self.outlet, self.target])


class Depot(Plant):
    """Orders arrive after two steps, and it shows those that are under way."""

    action_space, observation_space = Discrete(5), numbers(3)

    def begin(self, rng):
        self.stock, self.coming = 4, deque([0, 0])

    def advance(self, action, rng):
        self.coming.append(int(action))
        self.stock += self.coming.popleft()
        sold = min(self.stock, rng.poisson(2))
        self.stock -= sold
        return 3 * sold - action - 0.1 * self.stock, False

    def observe(self):
        return np.array([self.stock, *self.coming], float)


class Catch(Plant):
    """A small picture, in which a ball falls towards a paddle. Only the end pays."""

    action_space = Discrete(3)
    observation_space = Dict(picture=Box(0, 255, (24, 24, 1), np.uint8), action_mask=MultiBinary(3))

    def begin(self, rng):
        self.ball, self.paddle = int(rng.integers(9, 14)), 11

    def advance(self, action, rng):
        self.paddle += action - 1
        is_over = self.t == 8
        return is_over * (1 - abs(self.paddle - self.ball)), is_over

    def observe(self):
        picture = np.zeros((24, 24, 1), np.uint8)
        picture[12 + self.t, self.ball] = picture[21, self.paddle] = 255
        return {"picture": picture, "action_mask": np.int8([self.paddle > 9, 1, self.paddle < 13])}


class Tracker(Plant):
    """Follows a setpoint that moves. Each action lasts for four frames."""

    action_space, observation_space, limit = Box(-1, 1, (1,)), numbers(2), 20

    def begin(self, rng):
        self.x, self.setpoint = rng.uniform(-1, 1, 2)
        self.first_setpoint = self.setpoint

    def step(self, action):
        observation, reward, *rest = super().step(action)
        wrong = {
            "pays one frame of four": -abs(self.x - self.setpoint),
            "keeps the first setpoint": -4 * abs(self.x - self.first_setpoint),
        }
        return observation, wrong.get(self.mistake, reward), *rest

    def advance(self, action, rng):
        self.setpoint = rng.uniform(-1, 1) if self.t % 5 == 0 else self.setpoint
        path = self.x + 0.05 * action[0] * np.arange(1, 5)
        self.x = path[-1]
        return -np.abs(path - self.setpoint).sum(), False

    def observe(self):
        return np.array([self.x, self.setpoint])
