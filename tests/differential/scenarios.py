"""Draws what a user might run: spaces, a recipe with model options, and a script of calls."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from hypothesis import strategies as st
from ray.rllib.connectors.env_to_module import MeanStdFilter

from external_env.rllib import recipe
from external_env.rllib.recipes import _flatten
from external_env.testing import strategies

NUM_EPISODES = 3


@dataclass(frozen=True)
class Move:
    """One step of one episode. Its reward is unique in the script, and so identifies the step."""

    episode: int
    observation: object
    logged: object
    reward: float


@dataclass(frozen=True)
class Scenario:
    stack: str
    algo: str
    action_space: gym.Space
    observation_space: gym.Space
    model: dict
    explore: bool
    normalize: bool
    has_filter: bool
    weights_seed: int
    rounds: tuple
    """Two lists of rounds, with new weights between them. A round is a list of moves."""
    endings: list
    """For each episode, its last observation and whether it is truncated."""

    @property
    def is_recurrent(self):
        return bool(self.model.get("use_lstm"))

    def config(self, *, many_agents=False):
        config = recipe(self.algo, stack=self.stack, seed=0, multi_agent=many_agents)
        config.env_runners(batch_mode="complete_episodes", rollout_fragment_length=1)
        config.env_runners(explore=self.explore).environment(normalize_actions=self.normalize)
        config.environment(clip_actions=not self.normalize)
        if self.stack == "old":
            if self.has_filter:
                config.env_runners(observation_filter="MeanStdFilter")
            return config.training(model=self.model)
        if self.has_filter:
            config.env_runners(
                env_to_module_connector=lambda env, *more: [
                    *_flatten(env, *more, multi_agent=many_agents, masked=False),
                    MeanStdFilter(multi_agent=many_agents),
                ]
            )
        return config.rl_module(model_config=config.model_config | self.model)


@st.composite
def scenarios(draw, stack, algo):
    action_space = draw(_ACTION_SPACES.get(algo, strategies.spaces(3)))
    observation_space = draw(strategies.spaces(3))
    rewards = iter(range(1, 1000))

    def moves(episodes, is_logged):
        observations, actions = map(strategies.values, (observation_space, action_space))
        return [
            Move(episode, draw(observations), draw(actions) if is_logged else None, next(rewards))
            for episode in episodes
        ]

    def rounds():
        some = st.lists(st.integers(0, NUM_EPISODES - 1), min_size=1, unique=True)
        plans = draw(st.lists(st.tuples(some, st.booleans()), max_size=3))
        return [moves(*plan) for plan in [(range(NUM_EPISODES), False), *plans]]

    is_float_vector = observation_space.dtype == np.float32 and len(observation_space.shape) == 1
    ending = st.tuples(strategies.values(observation_space), st.booleans())
    return Scenario(
        stack,
        algo,
        action_space,
        observation_space,
        draw(_models(stack, algo)),
        explore=draw(st.booleans()),
        normalize=algo == "sac" or draw(st.booleans()),
        has_filter=bool(is_float_vector) and draw(st.booleans()),
        weights_seed=draw(st.integers(0, 99)),
        rounds=(rounds(), rounds()),
        endings=[draw(ending) for _ in range(NUM_EPISODES)],
    )


def _models(stack, algo):
    options = {"fcnet_activation": st.sampled_from(["tanh", "relu", "swish", "elu"])}
    if stack == "new":
        options |= {
            "fcnet_use_layernorm": st.booleans(),
            "head_fcnet_hiddens": st.just([4]),
            "fcnet_bias_initializer": st.just("zeros_"),
        }
    if algo not in ("dqn", "sac"):
        options |= {"vf_share_layers": st.booleans(), "use_lstm": st.booleans()}
    sizes = {"fcnet_hiddens": st.sampled_from([[8], [8, 8]]), "lstm_cell_size": st.just(4)}
    return st.fixed_dictionaries(sizes, optional=options)


_ACTION_SPACES = {
    "dqn": st.builds(gym.spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2)),
    "sac": st.builds(
        gym.spaces.Box,
        st.sampled_from([-2, 0]),
        st.sampled_from([1, 10]),
        st.sampled_from([(1,), (2,), (2, 2)]),
        st.sampled_from([np.float32, np.float64]),
    ),
}
