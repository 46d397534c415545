"""What DQN, SAC and CQL share: a seeded replay buffer on either API stack, and its use."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, ReplayBuffer

from external_env.errors import ConfigurationError
from external_env.rllib import internals
from external_env.rllib.algorithms.base import ServedAlgorithm
from external_env.rllib.algorithms.configs import ScalingConfig
from external_env.rllib.algorithms.rounds import LocalRounds, Rounds
from external_env.rllib.algorithms.training_step import (
    count_steps,
    sample_batches,
    sample_episodes,
)
from external_env.rllib.algorithms.transitions import ArrayBuffer, BatchBuffer, TransitionBuffer
from external_env.rllib.runners.formats import Networks

_DEFAULT_BUFFER = "PrioritizedEpisodeReplayBuffer"
_AUTO_STEPS = 3
_OLD_STACK_SETTINGS = {"type", "capacity", "alpha", "beta", "max_bytes", "max_saved_bytes"}


class ReplayConfig(ScalingConfig):
    """Fits the default buffer to the stack and the agents. ``alpha=0`` means no priorities.

    ``training(...)`` also takes ``scaled_reward_size``, the root mean square that ``scale_rewards``
    gives the rewards, and ``n_step="auto"``.
    """

    own_settings: tuple[str, ...] = (*ScalingConfig.own_settings, "scaled_reward_size")
    replay_buffer_config: dict[str, Any]
    n_step: Any

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.scaled_reward_size = 1.0

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | {"scaled_reward_size": self.scaled_reward_size}

    def validate(self) -> None:
        if self.get("num_atoms", 1) > 1:
            self.scale_rewards = False  # v_min and v_max give the scale, in the user's units.
        if self.n_step == "auto":  # RLlib's own code would add the rewards of random actions too.
            is_ours = self.enable_rl_module_and_learner and self.replays_arrays()
            self.n_step = _AUTO_STEPS if is_ours else 1
        buffer, n_step, has_arrays = self.replay_buffer_config, self.n_step, self.replays_arrays()
        if buffer["type"] == _DEFAULT_BUFFER:
            self.replay_buffer_config = self._fitted(dict(buffer))
        # RLlib's validation knows only its own buffers, and takes n_step for a number.
        self.n_step = 1 if has_arrays and self.enable_rl_module_and_learner else int(np.max(n_step))
        if self.rollout_fragment_length != "auto" and not self.in_evaluation:
            self._require_long_fragments()
        try:
            super().validate()
        finally:
            self.n_step = n_step
            if has_arrays:
                self.replay_buffer_config = buffer

    def replays_arrays(self) -> bool:
        """Whether the learner needs nothing of a step but what an ``ArrayBuffer`` keeps."""
        buffer, is_new = self.replay_buffer_config, self.enable_rl_module_and_learner
        if buffer["type"] != _DEFAULT_BUFFER:
            return False
        if is_new:
            is_plain = internals.learner_connector_factory(self) is None
        else:
            is_plain = internals.has_preprocessors(self) and not (
                self.compress_observations
                or self.store_buffer_in_checkpoints
                or buffer["alpha"]
                or buffer.keys() - _OLD_STACK_SETTINGS
            )
        return is_plain and not Networks(self, "new" if is_new else "old").may_be_recurrent

    def _require_long_fragments(self) -> None:
        if self.rollout_fragment_length < self.n_step:
            raise ConfigurationError(
                f"n_step is {self.n_step}, but this replay buffer adds up rewards only within a "
                f"fragment. Raise rollout_fragment_length from {self.rollout_fragment_length}."
            )

    def _fitted(self, buffer: dict[str, Any]) -> dict[str, Any]:
        is_uniform = buffer.get("prioritized_replay_alpha", buffer.get("alpha")) == 0
        if is_uniform:
            buffer = {
                name: value for name, value in buffer.items() if name not in ("alpha", "beta")
            }
        kind = "" if is_uniform else "Prioritized"
        if self.enable_rl_module_and_learner:
            return buffer | {
                "type": f"{'MultiAgent' * self.is_multi_agent}{kind}EpisodeReplayBuffer"
            }
        for name in buffer.keys() & {"alpha", "beta"}:
            buffer.setdefault(f"prioritized_replay_{name}", buffer.pop(name))
        return buffer | {"type": getattr(replay_buffers, f"MultiAgent{kind}ReplayBuffer")}


class Replaying(ServedAlgorithm):
    """Learns only once the buffer has filled. A restore leaves the buffer as it is."""

    _stored_steps = 0

    def training_step(self) -> Any:
        if isinstance(self.local_replay_buffer, TransitionBuffer):
            with closing((LocalRounds if LocalRounds.fits(self) else Rounds)(self)) as rounds:
                self._make_round(rounds)
                while not rounds.is_done:
                    self._make_round(rounds)
            return None
        if not self._is_filling():
            return self.train_as_rllib_does()
        is_new = self.config.enable_rl_module_and_learner
        self._store(sample_episodes(self) if is_new else sample_batches(self))
        return None if is_new else {}

    def save_replay_buffer(self, file: Path) -> None:
        """Writes nothing if the buffer is one of RLlib's."""
        if isinstance(self.local_replay_buffer, ArrayBuffer):
            self.local_replay_buffer.save(file)

    def load_replay_buffer(self, file: Path) -> None:
        """Adds the steps that ``save_replay_buffer`` has written."""
        self._stored_steps += self.local_replay_buffer.load(file)

    def would_take(self, module_id: str, observations: Any, actions: np.ndarray) -> Any:
        """Returns for each action whether a return of several steps may go on through it."""
        return True

    def train_as_rllib_does(self) -> Any:
        return super().training_step()

    def _is_filling(self) -> bool:
        return bool(self._stored_steps < self.config.num_steps_sampled_before_learning_starts)

    def _make_round(self, rounds: Rounds) -> None:
        buffer = self.local_replay_buffer
        samples, updates = (1, 0) if self._is_filling() else calculate_rr_weights(self.config)
        for _ in range(samples):
            self._store(rounds.sample())
        if updates and self._stored_steps:
            buffer.keep_only(self.config.policies)  # One may have been removed.
            for _ in range(updates):
                buffer.update_priorities(rounds.update(buffer.sample(self.config, self.would_take)))
            rounds.sync_weights()

    def _store(self, parts: list[Any]) -> None:
        for each in [parts] if self.config.enable_rl_module_and_learner else parts:
            self.local_replay_buffer.add(each)
        self._stored_steps += count_steps(self.config, parts)

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        settings = config["replay_buffer_config"]
        if config.replays_arrays():
            kind = TransitionBuffer if config.enable_rl_module_and_learner else BatchBuffer
            return kind(settings, len(config.policies), config["seed"])
        if isinstance(settings["type"], str):
            buffer = super()._create_local_replay_buffer_if_necessary(config)
        else:
            # Validation has made a class of the name, and RLlib would search it for a substring.
            buffer = from_config(ReplayBuffer, settings)
        # The new stack's buffers draw from a generator of their own, which RLlib never seeds.
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.rng = np.random.default_rng(config["seed"])
        return buffer
