"""What DQN and SAC need, to get a replay buffer on either API stack."""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer, ReplayBuffer


def fit_buffer_to_stack(config: Any) -> None:
    buffer = config.replay_buffer_config
    if buffer["type"] != "PrioritizedEpisodeReplayBuffer":
        return
    if not config.enable_env_runner_and_connector_v2:
        buffer["type"] = MultiAgentPrioritizedReplayBuffer
        buffer.setdefault("prioritized_replay_alpha", buffer.pop("alpha", 0.6))
        buffer.setdefault("prioritized_replay_beta", buffer.pop("beta", 0.4))
    elif config.is_multi_agent:
        buffer["type"] = "MultiAgentPrioritizedEpisodeReplayBuffer"


class BuildsReplayBuffer(Algorithm):
    def _create_local_replay_buffer_if_necessary(self, config: Any) -> ReplayBuffer | None:
        buffer = config["replay_buffer_config"]
        if isinstance(buffer["type"], str):
            return super()._create_local_replay_buffer_if_necessary(config)
        # Validation has made a class of the name, and RLlib would search it for a substring.
        return from_config(ReplayBuffer, buffer)
