"""How a runner explores at present. Its policy and its exporter both read this."""

from dataclasses import dataclass

import numpy as np

from external_env._spaces.layout import Batch, Layout
from external_env._spaces.sampling import random_action


@dataclass
class Exploration:
    is_on: bool
    is_random: bool = False
    """RLlib's ``random_actions``: actions are drawn from the space, and not from the policy."""
    timestep: int = 0
    """The steps of all runners so far. Schedules such as DQN's epsilon run on it."""

    @property
    def is_greedy(self) -> bool:
        return not (self.is_on or self.is_random)

    def random_action(self, layout: Layout) -> Batch:
        """Follows NumPy's global generator, which the config seeds."""
        return random_action(layout, None, np.random.default_rng(np.random.randint(2**31)))
