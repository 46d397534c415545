"""Several episodes are open at once, and share forward passes."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from external_env import ConfigurationError, ExternalEnv


class MultiServing(ExternalEnv):
    """Steps ``num_active`` of ``num_envs`` envs in each round. ``options`` go to ``ExternalEnv``.

    ``env_creator`` takes no arguments, and returns a new env on each call.
    """

    def __init__(
        self,
        env_creator: Callable[[], gym.Env[Any, Any]],
        num_envs: int = 5,
        num_active: int = 2,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if not 1 <= num_active <= num_envs:
            raise ConfigurationError(
                f"num_active is {num_active!r}. Pass a number from 1 to num_envs ({num_envs!r})."
            )
        self.envs = [env_creator() for _ in range(num_envs)]
        if len({id(env) for env in self.envs}) < num_envs:
            raise ConfigurationError("env_creator returned one env twice. Build one on each call.")
        super().__init__(self.envs[0].action_space, self.envs[0].observation_space, **options)
        self._num_active = num_active
        self._rng = np.random.default_rng(seed)

    def run(self) -> None:
        observations = [env.reset(seed=int(self._rng.integers(2**31)))[0] for env in self.envs]
        names = (f"episode-{n}" for n in itertools.count())
        episodes = [self.start_episode(next(names)) for _ in self.envs]
        while True:
            active = self._rng.choice(len(self.envs), self._num_active, replace=False)
            actions = self.get_actions({episodes[i]: observations[i] for i in active})
            for i in active:
                env, episode = self.envs[i], episodes[i]
                observations[i], reward, terminated, truncated, info = env.step(actions[episode])
                self.log_returns(episode, reward, info)
                if terminated or truncated:
                    self.end_episode(episode, observations[i], truncated=not terminated)
                    observations[i], _ = env.reset()
                    episodes[i] = self.start_episode(next(names))

    def close(self) -> None:
        super().close()
        for env in self.envs:
            env.close()
