"""What DQN and SAC need, to get a seeded replay buffer on either API stack."""

from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, ReplayBuffer


def fit_buffer_to_stack(config: Any) -> None:
    buffer = config.replay_buffer_config
    if buffer["type"] != "PrioritizedEpisodeReplayBuffer":
        return
    if not config.enable_env_runner_and_connector_v2:
        from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer

        buffer["type"] = MultiAgentPrioritizedReplayBuffer
        buffer.setdefault("prioritized_replay_alpha", buffer.pop("alpha", 0.6))
        buffer.setdefault("prioritized_replay_beta", buffer.pop("beta", 0.4))
    elif config.is_multi_agent:
        buffer["type"] = "MultiAgentPrioritizedEpisodeReplayBuffer"


class BuildsReplayBuffer(Algorithm):
    def _create_local_replay_buffer_if_necessary(self, config: Any) -> ReplayBuffer | None:
        settings = config["replay_buffer_config"]
        if isinstance(settings["type"], str):
            buffer = super()._create_local_replay_buffer_if_necessary(config)
        else:
            # Validation has made a class of the name, and RLlib would search it for a substring.
            buffer = from_config(ReplayBuffer, settings)
        # The new stack's buffers draw from a generator of their own, which RLlib never seeds.
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.rng = np.random.default_rng(config["seed"])
        return buffer
