"""The learning suite's problems, the loop that serves them, and how a policy is scored on them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from external_env import ExternalEnv, ExternalMultiAgentEnv
from tests.learning import plants

FIRST_SCENARIO = 10**6


@dataclass(frozen=True)
class Problem:
    make: Callable[[], gym.Env]
    steps: dict[str, int]
    """The step budget of each algorithm that is compared on it."""
    scenarios: int = 30


def from_gymnasium(name):
    return functools.partial(gym.make, name)


PROBLEMS = {
    "CartPole": Problem(from_gymnasium("CartPole-v1"), {"ppo": 30_000, "dqn": 30_000}),
    "Pendulum": Problem(from_gymnasium("Pendulum-v1"), {"ppo": 80_000, "sac": 7_000}),
    "Acrobot": Problem(from_gymnasium("Acrobot-v1"), {"ppo": 40_000, "dqn": 30_000}),
    "FrozenLake": Problem(from_gymnasium("FrozenLake-v1"), {"ppo": 50_000}, scenarios=500),
    "Heating": Problem(plants.Heating, {"ppo": 40_000, "sac": 5_000}),
    "Dosing": Problem(plants.Dosing, {"ppo": 40_000, "sac": 5_000}),
    "Inventory": Problem(plants.Inventory, {"ppo": 40_000, "dqn": 30_000}),
    "Battery": Problem(plants.Battery, {"ppo": 40_000}),
    "Reactor": Problem(plants.Reactor, {"ppo": 40_000}),
    "Chargers": Problem(plants.Chargers, {"ppo": 15_000}),
}


def agents_of(simulator):
    return getattr(simulator.unwrapped, "agents", None)


def overruling_action(simulator):
    return getattr(simulator.unwrapped, "rule", lambda: None)()


def in_other_units(simulator, reward_factor, observation_factor):
    if observation_factor != 1:
        space = plants.unbounded(*simulator.observation_space.shape)
        simulator = gym.wrappers.TransformObservation(
            simulator, lambda observation: observation * np.float32(observation_factor), space
        )
    return gym.wrappers.TransformReward(simulator, lambda reward: reward * reward_factor)


class OneAgent(ExternalEnv):
    def __init__(self, simulator, seed):
        super().__init__(simulator.action_space, simulator.observation_space)
        self.simulator = simulator
        simulator.reset(seed=seed)

    def run(self):
        while True:
            episode, (observation, _) = self.start_episode(), self.simulator.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                if (action := overruling_action(self.simulator)) is None:
                    action = self.get_action(episode, observation)
                else:
                    self.log_action(episode, observation, action)
                observation, reward, terminated, truncated, _ = self.simulator.step(action)
                self.log_returns(episode, reward)
            self.end_episode(episode, observation, truncated=not terminated)


class ManyAgents(ExternalMultiAgentEnv):
    def __init__(self, simulator, seed):
        super().__init__(simulator.action_space, simulator.observation_space)
        self.simulator = simulator
        simulator.reset(seed=seed)

    def run(self):
        while True:
            episode, (rows, _), truncated = self.start_episode(), self.simulator.reset(), False
            while not truncated:
                actions = self.get_action(episode, by_agent(self.simulator, rows))
                rows, rewards, _, truncated, _ = self.simulator.step(list(actions.values()))
                self.log_returns(episode, by_agent(self.simulator, rewards))
            self.end_episode(episode, by_agent(self.simulator, rows), truncated=True)


def by_agent(simulator, rows):
    return dict(zip(agents_of(simulator), rows, strict=True))


def serving(problem="CartPole", reward_factor=1, observation_factor=1, seed=None):
    simulator = in_other_units(PROBLEMS[problem].make(), reward_factor, observation_factor)
    return (ManyAgents if agents_of(simulator) else OneAgent)(simulator, seed)


def mean_return(problem, act, observation_factor=1):
    """Plays the problem's scenarios without the product. With many agents, ``act`` takes rows."""
    simulator, total = in_other_units(PROBLEMS[problem].make(), 1, observation_factor), 0.0
    for scenario in range(PROBLEMS[problem].scenarios):
        observation, _ = simulator.reset(seed=FIRST_SCENARIO + scenario)
        terminated = truncated = False
        while not (terminated or truncated):
            if (action := overruling_action(simulator)) is None:
                action = act(observation)
            observation, reward, terminated, truncated, _ = simulator.step(action)
            total += float(np.sum(reward))
    return total / PROBLEMS[problem].scenarios


def random_return(problem):
    simulator = PROBLEMS[problem].make()
    space, agents = simulator.action_space, agents_of(simulator)
    space.seed(0)
    return mean_return(
        problem, lambda _: [space.sample() for _ in agents] if agents else space.sample()
    )
