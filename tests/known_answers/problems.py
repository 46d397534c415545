"""Tiny problems whose best actions and values can be worked out exactly.

A problem is the rules of a game, with no state of its own. ``step`` returns the next state, or
``None`` if the episode terminates. ``questions`` lists what a learner must get right.
"""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

GAMMA = 0.5


@dataclass(frozen=True)
class Question:
    observations: list
    """The start of an episode. The question is about the last of these."""
    is_best: object
    """Tells whether an action is a best one."""
    value: float | None


@dataclass(frozen=True)
class Table:
    """For each state and action, equally likely outcomes, each a reward and the next state."""

    outcomes: list
    length: int = 4
    """An episode is truncated after so many steps."""
    forbidden: tuple = ()
    """Pairs of a state and an action that the observation's mask rules out."""
    margin: float = 1e-6
    """An action counts as a best one if it loses less than this."""

    @property
    def action_space(self):
        return Discrete(len(self.outcomes[0]))

    @property
    def observation_space(self):
        states = Box(0, 1, (len(self.outcomes),))
        mask = Box(0, 1, (self.action_space.n,))
        return Dict(action_mask=mask, state=states) if self.forbidden else states

    def start(self, rng):
        return int(rng.integers(len(self.outcomes)))

    def observe(self, state):
        one_hot = np.eye(len(self.outcomes), dtype=np.float32)[state]
        return {"action_mask": self.mask(state), "state": one_hot} if self.forbidden else one_hot

    def mask(self, state):
        return np.float32([(state, a) not in self.forbidden for a in range(self.action_space.n)])

    def step(self, state, action, rng):
        outcomes = self.outcomes[state][action]
        return outcomes[rng.integers(len(outcomes))]

    def action_values(self):
        """Solves the problem by value iteration."""
        q = np.zeros((len(self.outcomes), self.action_space.n))
        for _ in range(60):
            after = {None: 0.0} | dict(enumerate(q.max(1)))
            for state, action in np.ndindex(q.shape):
                q[state, action] = np.mean(
                    [reward + GAMMA * after[to] for reward, to in self.outcomes[state][action]]
                )
            for pair in self.forbidden:
                q[pair] = -np.inf
        return q

    def questions(self):
        return [
            Question([self.observe(state)], lambda a, q=q: q[a] > q.max() - self.margin, q.max())
            for state, q in enumerate(self.action_values())
        ]

    def rule(self):
        """Returns a chooser that never takes the best action, and gives its log-probability."""
        others = [np.argsort(q)[np.isinf(q).sum() : -1] for q in self.action_values()]
        return lambda state, rng: (rng.choice(others[state]), -np.log(len(others[state])))


class Valve:
    """One step, whose best opening lies near a bound."""

    length, action_space, observation_space = 1, Box(0, 100, (1,)), Box(0, 1, (1,))

    def start(self, rng):
        return 0

    def observe(self, state):
        return np.ones(1, np.float32)

    def step(self, state, action, rng):
        return 1 - ((float(action[0]) - 85) / 50) ** 2, None

    def questions(self):
        return [Question([self.observe(0)], lambda action: abs(action[0] - 85) < 4, 1.0)]

    def rule(self):
        return lambda state, rng: (np.float32([rng.uniform(20, 60)]), -np.log(40))


class Recall:
    """The first observation shows a cue. The second does not, and pays for naming it."""

    length, action_space, observation_space = 2, Discrete(2), Box(-1, 1, (1,))

    def start(self, rng):
        return int(rng.integers(2)), True

    def observe(self, state):
        cue, is_shown = state
        return np.float32([is_shown * (2 * cue - 1)])

    def step(self, state, action, rng):
        cue, is_shown = state
        return (0.0, (cue, False)) if is_shown else (float(action == cue), None)

    def questions(self):
        return [
            Question(
                [self.observe((cue, True)), self.observe((cue, False))],
                lambda action, cue=cue: action == cue,
                1.0,
            )
            for cue in (0, 1)
        ]

    def rule(self):
        return lambda state, rng: (rng.integers(2) if state[1] else 1 - state[0], None)


# 0.3 now, or 1 a step later if the second choice is right too.
DELAYED = Table([[[(0.3, None)], [(0.0, 1)]], [[(1.0, None)], [(0.0, None)]]], length=2)
# Running the machine pays 1, and is cut off. Breaking it pays 1.5, once.
MACHINE = Table([[[(1.0, 0)], [(1.5, None)]]], length=1)
ARMS = Table([[[(1.0, None)], [(0.8, None)], [(0.0, None)]]])
# The best-paid action is forbidden in the second state, so the way there is not worth taking.
MASKED = Table(
    [
        [[(1.0, None)], [(0.0, 1)], [(0.0, None)]],
        [[(0.0, None)], [(0.6, None)], [(4.0, None)]],
    ],
    forbidden=((1, 2),),
)

PROBLEMS = {
    "delayed": {None: DELAYED},
    "machine": {None: MACHINE},
    "arms": {None: ARMS},
    "masked": {None: MASKED},
    "valve": {None: Valve()},
    "recall": {None: Recall()},
    # Both see the same, and each is paid for the other action.
    "agents": {
        "left": replace(MACHINE, length=3),
        "right": Table([MACHINE.outcomes[0][::-1]], length=3),
    },
}
"""Each problem by agent. An env with one agent calls it ``None``."""


def problems_of(name_or_outcomes):
    if isinstance(name_or_outcomes, str):
        return PROBLEMS[name_or_outcomes]
    return {None: Table(name_or_outcomes, margin=0.2)}
