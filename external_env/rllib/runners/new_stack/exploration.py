"""How a runner explores at present. Its policy and its exporter both read this."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._spaces.layout import Batch, Layout


@dataclass
class Exploration:
    is_on: bool
    is_random: bool = False
    """RLlib's ``random_actions``: actions are drawn from the space, and not from the policy."""
    timestep: int = 0
    """The steps of all runners so far. Schedules such as DQN's epsilon run on it."""
    _spaces: dict[Layout, Any] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        return not (self.is_on or self.is_random)

    def random_action(self, layout: Layout) -> Batch:
        if layout not in self._spaces:  # A copy, which leaves the user's own generator alone.
            self._spaces[layout] = copy.deepcopy(layout.space)
            self._spaces[layout].seed(int(np.random.randint(2**31)))
        return layout.batch(self._spaces[layout].sample())
