"""RLlib's DQN, mended so that it can be built on the old API stack too."""

from ray.rllib.algorithms import dqn

from external_env.rllib._replay import BuildsReplayBuffer, fit_buffer_to_stack


class DQNConfig(dqn.DQNConfig):
    """The default replay buffer becomes the prioritised one for the stack and the agents."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or DQN)

    def validate(self) -> None:
        fit_buffer_to_stack(self)
        super().validate()


class DQN(BuildsReplayBuffer, dqn.DQN):
    """Learns exactly as RLlib's DQN does."""

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()
