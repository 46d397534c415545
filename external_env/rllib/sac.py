"""RLlib's SAC, mended as ``dqn`` is, so that it can be built on the old API stack too."""

from ray.rllib.algorithms import sac

from external_env.rllib._replay import BuildsReplayBuffer, fit_buffer_to_stack


class SACConfig(sac.SACConfig):
    """The default replay buffer becomes the prioritised one for the stack and the agents."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or SAC)

    def validate(self) -> None:
        fit_buffer_to_stack(self)
        super().validate()


class SAC(BuildsReplayBuffer, sac.SAC):
    """Learns exactly as RLlib's SAC does."""

    @classmethod
    def get_default_config(cls) -> SACConfig:
        return SACConfig()
