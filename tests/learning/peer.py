"""Trains Stable-Baselines3 on a problem of the suite."""

import gymnasium as gym
import numpy as np
import stable_baselines3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.learning.problems import PROBLEMS, agents_of, mean_return, overruling_action

# The peer's defaults for DQN are meant for millions of steps, and here do worse than random play.
SETTINGS = {
    "dqn": {
        **{"learning_rate": 1e-3, "batch_size": 128, "learning_starts": 1000},
        **{"target_update_interval": 250, "exploration_fraction": 0.2},
    }
}


class WithItsRule(gym.ActionWrapper):
    """The peer cannot be told of a logged action, so the rule is a part of its env."""

    def action(self, action):
        ruled = overruling_action(self.env)
        return action if ruled is None else ruled


class AgentsAsEnvs(DummyVecEnv):
    """Shows each agent as an env of its own, so that all share one policy."""

    def __init__(self, make):
        super().__init__([make] * len(agents_of(make())))
        self.simulator = make()

    def reset(self):
        return self.simulator.reset(seed=self._seeds[0])[0]

    def step_wait(self):
        rows, rewards, _, truncated, _ = self.simulator.step(self.actions)
        infos = [{} for _ in rows]
        if truncated:
            infos = [{"terminal_observation": row, "TimeLimit.truncated": True} for row in rows]
            rows, _ = self.simulator.reset()
        return rows, rewards.astype(np.float32), np.full(len(rows), truncated), infos


def for_the_peer(simulator):
    """The peer's manual asks for continuous actions from -1 to 1."""
    env = WithItsRule(simulator)
    is_box = isinstance(env.action_space, gym.spaces.Box)
    return gym.wrappers.RescaleAction(env, -1, 1) if is_box else env


def peer_return(problem, algo, seed, normalize):
    steps = PROBLEMS[problem].steps[algo]
    return mean_return(problem, trained_peer(problem, algo, seed, steps, normalize=normalize))


def trained_peer(problem, algo, seed, steps, *, normalize, **options):
    """Returns a function from an observation to the peer's action."""
    make = PROBLEMS[problem].make
    has_agents = bool(agents_of(make()))
    env = AgentsAsEnvs(make) if has_agents else DummyVecEnv([lambda: for_the_peer(make())])
    if normalize:
        env = VecNormalize(env, norm_obs=isinstance(env.observation_space, gym.spaces.Box))
    kind = getattr(stable_baselines3, algo.upper())
    model = kind("MlpPolicy", env, seed=seed, device="cpu", **SETTINGS.get(algo, {}), **options)
    model.learn(steps * env.num_envs)

    to_own_units = getattr(for_the_peer(make()), "func", lambda action: action)

    def act(observation):
        shown = env.normalize_obs(observation) if normalize else observation
        return to_own_units(model.predict(shown, deterministic=True)[0][()])

    return act
