"""The policy chooses every action."""

from typing import Any

import gymnasium as gym

from external_env import ExternalEnv


class SimpleServing(ExternalEnv):
    """Plays one episode after another. ``options`` go to ``ExternalEnv``."""

    def __init__(self, env: gym.Env[Any, Any], *, seed: int | None = None, **options: Any) -> None:
        super().__init__(env.action_space, env.observation_space, **options)
        self.env = env
        self._seed = seed

    def run(self) -> None:
        observation, _ = self.env.reset(seed=self._seed)
        episode = self.start_episode()
        while True:
            action = self.get_action(episode, observation)
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.log_returns(episode, reward, info)
            if terminated or truncated:
                self.end_episode(episode, observation, truncated=not terminated)
                observation, _ = self.env.reset()
                episode = self.start_episode()

    def close(self) -> None:
        super().close()
        self.env.close()
