"""Small scripted envs, which the gate's checks and the project's tests share."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from external_env.env import ExternalEnv
from external_env.testing._rig import Rig, SampledStep

NUMBER = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)


class Script(ExternalEnv):
    """An env whose loop is a function. Observations are ``[number]`` unless told otherwise."""

    def __init__(
        self,
        script: Callable[[ExternalEnv], object],
        action_space: gym.Space[Any] | None = None,
        observation_space: gym.Space[Any] = NUMBER,
        **options: Any,
    ) -> None:
        super().__init__(action_space or gym.spaces.Discrete(4), observation_space, **options)
        self._script = script

    def run(self) -> None:
        self._script(self)


def creator(make: Callable[[], Any]) -> type:
    """Wraps a function for ``config.environment``, which takes only a class."""
    return type("Creator", (), {"__new__": lambda *_: make()})


def play(
    env: Any, rewards: Sequence[float], *, first: int = 0, truncated: bool = False, **options: Any
) -> None:
    """Plays one episode on the policy, which observes ``first``, ``first + 1`` and so on."""
    episode = env.start_episode(**options)
    for t, reward in enumerate(rewards):
        env.get_action(episode, [first + t])
        env.log_returns(episode, reward)
    env.end_episode(episode, [first + len(rewards)], truncated=truncated)


def all_steps(rig: Rig) -> list[SampledStep]:
    return [step for batch in rig.sample_all() for step in batch]
