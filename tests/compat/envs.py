"""The envs that the sample checkpoints name, so they stay in this module.

What they observe does not depend on the actions. A restored policy therefore sees the same
observations as the release that stored it.
"""

import itertools

import numpy as np
from gymnasium import spaces

from external_env import ExternalEnv, ExternalMultiAgentEnv

LEVEL = spaces.Box(-1, 1, (2,))


def level(t):
    return np.float32([np.sin(t), np.cos(3 * t)])


class Levels(ExternalEnv):
    spaces = spaces.Discrete(3), LEVEL
    observe = staticmethod(level)

    def __init__(self, config=None):
        super().__init__(*self.spaces)

    def run(self):
        for first in itertools.count(0, 4):
            episode = self.start_episode()
            for t in range(first, first + 4):
                self.get_action(episode, self.observe(t))
                self.log_returns(episode, t % 3)
            self.end_episode(episode, self.observe(first + 4))


class Valves(Levels):
    spaces = spaces.Box(0, 10, (2,)), LEVEL


class Masked(Levels):
    spaces = (
        spaces.Discrete(3),
        spaces.Dict(action_mask=spaces.MultiBinary(3), gear=spaces.Discrete(3, start=-1), x=LEVEL),
    )

    @staticmethod
    def observe(t):
        return {"action_mask": np.arange(3) != t % 3, "gear": t % 3 - 1, "x": level(t)}


class AnyAgents(ExternalMultiAgentEnv):
    action_spaces = spaces.Discrete(3)

    def __init__(self, config=None):
        super().__init__(self.action_spaces, spaces.Tuple([spaces.Discrete(2), LEVEL]))

    def run(self):
        for first in itertools.count(0, 4):
            episode = self.start_episode()
            for t in range(first, first + 4):
                self.get_action(episode, {"a": (0, level(t)), "b": (1, level(-t))})
                self.log_returns(episode, {"a": t % 3, "b": 1})
            self.end_episode(episode, {"a": (0, level(0)), "b": (1, level(0))})


class TwoKinds(AnyAgents):
    action_spaces = {"a": spaces.Discrete(3), "b": spaces.Discrete(2)}  # noqa: RUF012


def first_outputs(algo):
    """The inputs of the action distribution for each agent's first four steps."""
    sample = algo.env_runner.sample()
    if not isinstance(sample, list):
        *_, outputs = algo.get_policy().compute_actions(sample["default_policy"]["obs"][:4])
        return [outputs["action_dist_inputs"].tolist()]
    chunks = getattr(sample[0], "agent_episodes", {None: sample[0]})
    return [
        chunks[agent].get_extra_model_outputs("action_dist_inputs")[:4].tolist()
        for agent in sorted(chunks)
    ]
