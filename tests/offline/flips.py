"""A recording whose value is known for any policy."""

import numpy as np
from gymnasium import spaces

from external_env.offline import record_only
from tests.helpers import Script

STATE = spaces.Box(0, 9, (1,))


def record_coin_flips(folder, episodes, seed=0, lengths=(2,), **options):
    """Uniform behaviour, and each action is its own reward. Two episodes are open at a time."""
    rng = np.random.default_rng(seed)

    def script(env):
        for first in range(0, episodes, 2):
            own = {env.start_episode(): lengths[(first + i) % len(lengths)] for i in (0, 1)}
            for t in range(max(own.values()) + 1):
                for episode, length in own.items():
                    if t == length:
                        env.end_episode(episode, [t])
                    elif t < length:
                        env.log_action(
                            episode, [t], action := rng.integers(2), action_logp=np.log(0.5)
                        )
                        env.log_returns(episode, action)

    record_only(Script(script, spaces.Discrete(2), STATE, record_to=folder, **options))
    return folder


def prefers_one(p):
    return lambda observations, actions: np.log(np.where(actions == 1, p, 1 - p))
