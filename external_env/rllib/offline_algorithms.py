"""RLlib's BC, MARWIL and CQL, fed by our runner instead of by Ray Data.

The runner replays a recording, and so gives them whole trajectories, scaled actions and scaled
observations. Checkpoints name these classes, so they stay here.
"""

import copy
import random
from collections import deque
from typing import Any

import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms import bc, cql, marwil, sac
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.cql.torch.default_cql_torch_rl_module import DefaultCQLTorchRLModule
from ray.rllib.algorithms.sac.sac_catalog import TorchSquashedGaussian
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib._replay import BuildsReplayBuffer, fit_buffer_to_stack
from external_env.rllib._training_step import sample_episodes, update_on_episodes

# An update mixes new episodes with some of so many earlier ones, since a log is ordered by time.
_REMEMBERED_BATCHES = 100


class _LearnsFromReplay(Algorithm):
    def setup(self, config: Any) -> None:
        super().setup(config)
        self._earlier: deque[list[Any]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._rng = random.Random(config.seed)

    def training_step(self) -> None:
        self._earlier.append(episodes := sample_episodes(self))
        known = [episode for batch in self._earlier for episode in batch]
        mixed = [*episodes, *self._rng.sample(known, min(len(episodes), len(known)))]
        # The learner's connectors write into the episodes, and tell them apart by their ids.
        mixed = list(map(copy.deepcopy, mixed))
        for number, episode in enumerate(mixed):
            episode.id_ = f"{number}"
        update_on_episodes(
            self,
            mixed,
            num_epochs=self.config.num_epochs,
            minibatch_size=self.config.minibatch_size,
            shuffle_batch_per_epoch=True,
        )


class BC(_LearnsFromReplay, bc.BC):
    """Behaviour cloning: it learns to choose the logged actions."""

    @classmethod
    def get_default_config(cls) -> Any:
        return bc.BCConfig(cls)


class MARWIL(_LearnsFromReplay, marwil.MARWIL):
    """It clones the logged actions, with more weight on those that did better than expected."""

    @classmethod
    def get_default_config(cls) -> Any:
        return marwil.MARWILConfig(cls)


class SquashedMeanGaussian(TorchSquashedGaussian):
    """RLlib's class leaves tanh out of the greedy action, which would miss the logged one."""

    def to_deterministic(self) -> Any:
        deterministic = super().to_deterministic()
        deterministic.loc = torch.tanh(self.loc)
        return deterministic


class CQLRLModule(DefaultCQLTorchRLModule):
    action_space: Any

    def get_inference_action_dist_cls(self) -> type:
        return SquashedMeanGaussian

    def get_exploration_action_dist_cls(self) -> type:
        return SquashedMeanGaussian

    def _forward_train(self, batch: dict[str, Any]) -> Any:
        """Draws CQL's random actions on the policy's scale. RLlib draws them on the env's."""
        of_env, self.action_space = self.action_space, Box(-1, 1, self.action_space.shape)
        try:
            return super()._forward_train(batch)
        finally:
            self.action_space = of_env


class CQLConfig(cql.CQLConfig):
    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or CQL)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(CQLRLModule)

    def validate(self) -> None:
        fit_buffer_to_stack(self)
        super().validate()


class CQL(BuildsReplayBuffer, cql.CQL):
    """Conservative Q-learning, for continuous actions. It samples and replays as SAC does."""

    @classmethod
    def get_default_config(cls) -> CQLConfig:
        return CQLConfig()

    def training_step(self) -> None:
        sac.SAC.training_step(self)
