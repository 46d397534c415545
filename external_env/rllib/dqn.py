"""RLlib's DQN, mended so that it can be built on the old API stack too."""

from typing import Any

from gymnasium.spaces import Discrete
from ray.rllib.algorithms import dqn

from external_env.errors import ConfigurationError
from external_env.rllib._replay import BuildsReplayBuffer, fit_buffer_to_stack


class DQNConfig(dqn.DQNConfig):
    """The default replay buffer becomes the prioritised one for the stack and the agents."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or DQN)

    def validate(self) -> None:
        fit_buffer_to_stack(self)
        super().validate()

    def get_rl_module_spec(self, *args: Any, **kwargs: Any) -> Any:
        spec = super().get_rl_module_spec(*args, **kwargs)
        # RLlib reports this as a deprecated constructor.
        if not isinstance(spec.action_space, Discrete | None):
            raise ConfigurationError(
                f"DQN needs a Discrete action space, not {spec.action_space}. Use PPO or PG."
            )
        return spec


class DQN(BuildsReplayBuffer, dqn.DQN):
    """Learns exactly as RLlib's DQN does."""

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()
