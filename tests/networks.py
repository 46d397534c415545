"""Parts of networks that a user might write, and that no speed-up may skip."""

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module.observation_preprocessor import ObservationPreprocessor


class Doubles(ObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return input_observation_space

    def preprocess(self, observation, episode=None):
        return 2 * observation


class Watching(RLlibCallback):
    def on_episode_step(self, **kwargs):
        """Its being there is enough to need RLlib's connectors."""


class WatchingEnds(RLlibCallback):
    def on_episode_end(self, **kwargs):
        """This one needs no connectors."""


def use_connectors(runner):
    """Keeps a runner that has not sampled yet from taking the direct policy."""
    if hasattr(runner, "policy_map"):
        runner.callbacks = Watching()
    else:
        runner._callbacks.append(Watching())
