"""RLlib's DQN, mended so that it can be built on the old API stack too."""

from typing import Any

from gymnasium.spaces import Discrete
from ray.rllib.algorithms import dqn
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer, ReplayBuffer

from external_env.errors import ConfigurationError


class DQNConfig(dqn.DQNConfig):
    """On the old API stack, the default replay buffer becomes that stack's prioritised one."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or DQN)

    def validate(self) -> None:
        buffer = self.replay_buffer_config
        is_default = buffer["type"] == "PrioritizedEpisodeReplayBuffer"
        if is_default and not self.enable_env_runner_and_connector_v2:
            buffer["type"] = MultiAgentPrioritizedReplayBuffer
            buffer.setdefault("prioritized_replay_alpha", buffer.pop("alpha", 0.6))
            buffer.setdefault("prioritized_replay_beta", buffer.pop("beta", 0.4))
        super().validate()

    def get_rl_module_spec(self, *args: Any, **kwargs: Any) -> Any:
        spec = super().get_rl_module_spec(*args, **kwargs)
        # RLlib reports this as a deprecated constructor.
        if not isinstance(spec.action_space, Discrete | None):
            raise ConfigurationError(
                f"DQN needs a Discrete action space, not {spec.action_space}. Use PPO or PG."
            )
        return spec


class DQN(dqn.DQN):
    """Learns exactly as RLlib's DQN does."""

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> ReplayBuffer | None:
        buffer = config["replay_buffer_config"]
        if isinstance(buffer["type"], str):
            return super()._create_local_replay_buffer_if_necessary(config)
        # Validation has made a class of the name, and RLlib would search it for a substring.
        return from_config(ReplayBuffer, buffer)
