"""Some actions are random and logged; the policy chooses the rest."""

from typing import Any

import gymnasium as gym
import numpy as np

from external_env import ConfigurationError, ExternalEnv, RandomActions


class PartOffPolicyServing(ExternalEnv):
    """Acts at random with probability ``off_pol_frac``. ``options`` go to ``ExternalEnv``."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        off_pol_frac: float,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if not 0 <= off_pol_frac <= 1:
            raise ConfigurationError(f"off_pol_frac is {off_pol_frac!r}. Pass a share, 0 to 1.")
        super().__init__(env.action_space, env.observation_space, **options)
        self.env = env
        self._off_pol_frac = off_pol_frac
        self._seed = seed
        # Streams of their own: the env's generator starts from the same seed.
        coin_seed, action_seed = np.random.SeedSequence(seed).spawn(2)
        self._coin = np.random.default_rng(coin_seed)
        self._random = RandomActions(env.action_space, action_seed)

    def run(self) -> None:
        observation, _ = self.env.reset(seed=self._seed)
        episode = self.start_episode()
        while True:
            if self._coin.random() < self._off_pol_frac:
                action = self._random.sample(observation)
                logp = self._random.logp(action, observation)
                self.log_action(episode, observation, action, action_logp=logp)
            else:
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
