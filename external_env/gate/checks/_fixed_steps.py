"""Three fixed episodes, in each kind of space that the product offers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from external_env.env import ExternalEnv
from external_env.multi_agent import ExternalMultiAgentEnv

# Each episode's length, and whether it is truncated.
EPISODES = ((3, False), (4, True), (5, False))
STEPS = sum(length for length, _ in EPISODES)

_rng = np.random.RandomState(0)  # This generator's numbers are the same in every NumPy release.
OBSERVATIONS = [_rng.normal(0.3, 1, (length + 1, 3)).astype(np.float32) for length, _ in EPISODES]
REWARDS = [_rng.normal(0.2, 1, length) for length, _ in EPISODES]
ACTIONS: dict[str, list[Any]] = {
    "discrete": [_rng.randint(3, size=length) for length, _ in EPISODES],
    "continuous": [_rng.uniform(-1.8, 0.8, (length, 2)) for length, _ in EPISODES],
}
_PICTURES = [_rng.randint(256, size=(n + 1, 8, 8, 3)).astype(np.uint8) for n, _ in EPISODES]
_NUMBERS = Box(-10, 10, (3,))


class _Kind(NamedTuple):
    """Its two functions take an episode's number and a step's."""

    action_space: Space[Any] = Discrete(3)
    act: Callable[[int, int], Any] = lambda i, t: ACTIONS["discrete"][i][t]
    observation_space: Space[Any] = _NUMBERS
    observe: Callable[[int, int], Any] = lambda i, t: OBSERVATIONS[i][t]


def _masked(i: int, t: int) -> Any:
    ruled_out = (ACTIONS["discrete"][i][t % EPISODES[i][0]] + 1 + t % 2) % 3
    return {"action_mask": np.float32(np.arange(3) != ruled_out), "state": OBSERVATIONS[i][t]}


KINDS = {
    "discrete": _Kind(),
    "continuous": _Kind(Box(-2, 1, (2,)), lambda i, t: ACTIONS["continuous"][i][t]),
    "camera": _Kind(
        observation_space=Box(0, 255, (8, 8, 3), np.uint8), observe=lambda i, t: _PICTURES[i][t]
    ),
    "masked": _Kind(
        observation_space=Dict(action_mask=Box(0, 1, (3,)), state=_NUMBERS), observe=_masked
    ),
    "nested": _Kind(
        Dict(flow=Box(-2, 1, (2,)), gears=MultiDiscrete([2, 3]), mode=Discrete(3)),
        lambda i, t: {
            "flow": ACTIONS["continuous"][i][t],
            "gears": [t % 2, i],
            "mode": ACTIONS["discrete"][i][t],
        },
        Dict(phase=Discrete(4), state=_NUMBERS),
        lambda i, t: {"phase": t % 4, "state": OBSERVATIONS[i][t]},
    ),
}


class FixedSteps(ExternalEnv):
    """Logs the same three episodes over and over."""

    def __init__(self, config: Any) -> None:
        self._kind = kind = KINDS[config["kind"]]
        super().__init__(kind.action_space, kind.observation_space, max_backlog=STEPS)

    def run(self) -> None:
        observe, act = self._kind.observe, self._kind.act
        while True:
            for i, (length, truncated) in enumerate(EPISODES):
                episode = self.start_episode()
                for t in range(length):
                    self.log_action(episode, observe(i, t), act(i, t))
                    self.log_returns(episode, REWARDS[i][t])
                self.end_episode(episode, observe(i, length), truncated=truncated)


class FixedRequests(FixedSteps):
    """Asks for an action on each observation of the first episode, and keeps the actions."""

    def run(self) -> None:
        self.executed: list[Any] = []
        while True:
            episode, (length, _) = self.start_episode(), EPISODES[0]
            for t in range(length):
                self.executed.append(self.get_action(episode, self._kind.observe(0, t)))
            self.end_episode(episode, self._kind.observe(0, length))


class FixedAgents(ExternalMultiAgentEnv):
    """The same for a host. A guest joins late, skips turns, and leaves the last episode early."""

    AGENTS = ("guest", "host")

    def __init__(self, config: Any) -> None:
        super().__init__(Discrete(3), _NUMBERS, agents=self.AGENTS, max_backlog=STEPS)

    def run(self) -> None:
        while True:
            for i, (length, truncated) in enumerate(EPISODES):
                episode, has_left = self.start_episode(), False
                for t in range(length):
                    signs = {"host": 1, "guest": -1} if t % 2 else {"host": 1}
                    self.log_action(
                        episode,
                        {agent: sign * OBSERVATIONS[i][t] for agent, sign in signs.items()},
                        {
                            agent: sign * ACTIONS["discrete"][i][t] % 3
                            for agent, sign in signs.items()
                        },
                    )
                    rewards = {agent: sign * REWARDS[i][t] for agent, sign in signs.items()}
                    leaves = (i, t) == (2, 3)
                    self.log_returns(episode, rewards, {}, {"guest": True} if leaves else {})
                    has_left |= leaves
                last = {"host": OBSERVATIONS[i][-1]}
                last |= {} if has_left else {"guest": -OBSERVATIONS[i][-1]}
                self.end_episode(episode, last, truncated=truncated)
