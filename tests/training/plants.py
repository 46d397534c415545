"""Serving envs that the tests name as ``tests.training.plants:...``."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gymnasium.spaces import Box, Discrete

from external_env import ExternalEnv, ExternalMultiAgentEnv

FIRST_LEVELS = []


class Tank(ExternalEnv):
    """It observes degrees, and should hold its target."""

    def __init__(self, seed=None, target=60.0):
        super().__init__(Discrete(2), Box(0, 200, (1,)))
        self.rng, self.target = np.random.default_rng(seed), target

    def run(self):
        while True:
            episode, level = self.start_episode(), self.target + self.rng.uniform(-3, 3)
            FIRST_LEVELS.append(level)
            for _ in range(10):
                level += self.get_action(episode, [level]) - 0.5
                self.log_returns(episode, -abs(level - self.target), {"level": level})
            self.end_episode(episode, [level], truncated=True)


def thermostat(observation):
    return int(observation[0] < 60)


class Pair(ExternalMultiAgentEnv):
    def __init__(self):
        super().__init__(Discrete(2), Box(0, 9, (1,)), agents=["red", "blue-1", "blue-2"])

    def run(self):
        seen = {agent: [1] for agent in ("red", "blue-1", "blue-2")}
        while True:
            episode = self.start_episode()
            self.log_returns(episode, self.get_action(episode, seen))
            self.end_episode(episode, seen)


class Building(ExternalMultiAgentEnv):
    def __init__(self):
        super().__init__({"hall/pump": Discrete(2), "boiler": Discrete(3)}, Box(0, 9, (1,)))

    def run(self):
        seen, info = {"hall/pump": [1], "boiler": [1]}, {f"sensor{i}": i for i in range(121)}
        while True:
            episode = self.start_episode()
            self.log_returns(episode, self.get_action(episode, seen), {"boiler": info})
            self.end_episode(episode, seen)


class AsksRay(Tank):
    """It needs a Ray, though no runner does. The thread that first asks for one soon ends."""

    def run(self):
        import ray

        assert ray.init.__module__.startswith("external_env"), "Ray's own would leave loopback."
        handler = signal.getsignal(signal.SIGTERM)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ray.init).result()
        self.target = ray.get(ray.remote(lambda: 60.0).remote(), timeout=60)
        assert signal.getsignal(signal.SIGTERM) is handler
        super().run()
