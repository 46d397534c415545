"""Something other than the policy chooses every action."""

from typing import Any

import gymnasium as gym

from external_env import ExternalEnv


class SimpleOffPolicyServing(ExternalEnv):
    """Logs every action. ``options`` go to ``ExternalEnv``.

    ``fixed_action`` is an action, or a function from an observation to one, such as an existing
    controller. Its log-probability is logged as unknown.
    """

    def __init__(
        self, env: gym.Env[Any, Any], fixed_action: Any, *, seed: int | None = None, **options: Any
    ) -> None:
        super().__init__(env.action_space, env.observation_space, **options)
        self.env = env
        self._controller = fixed_action if callable(fixed_action) else lambda _: fixed_action
        self._seed = seed

    def run(self) -> None:
        observation, _ = self.env.reset(seed=self._seed)
        episode = self.start_episode()
        while True:
            action = self._controller(observation)
            # Log before stepping: the env may refill the observation's buffer.
            self.log_action(episode, observation, action)
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.log_returns(episode, reward, info)
            if terminated or truncated:
                self.end_episode(episode, observation, truncated=not terminated)
                observation, _ = self.env.reset()
                episode = self.start_episode()

    def close(self) -> None:
        super().close()
        self.env.close()
