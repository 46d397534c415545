"""RLlib's BC, MARWIL and CQL, fed by our runner instead of by Ray Data.

The runner replays a recording, and so gives them whole trajectories, scaled actions and scaled
observations. Checkpoints name these classes, so they stay here.
"""

import copy
import random
from collections import deque
from typing import Any

from gymnasium.spaces import Box
from ray.rllib.algorithms import bc, cql, marwil, sac
from ray.rllib.algorithms.cql.torch.cql_torch_learner import CQLTorchLearner
from ray.rllib.algorithms.cql.torch.default_cql_torch_rl_module import DefaultCQLTorchRLModule
from ray.rllib.algorithms.marwil.torch.marwil_torch_learner import MARWILTorchLearner
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.rllib.algorithms.base import ServedAlgorithm
from external_env.rllib.algorithms.configs import ScalingConfig
from external_env.rllib.algorithms.replay import ReplayConfig, Replaying
from external_env.rllib.algorithms.training_step import sample_episodes, sync_weights, update
from external_env.rllib.learners import (
    ActionValueLearner,
    ForEachTrainedModule,
    SACLearner,
    ScalingLearner,
)
from external_env.rllib.modules import BCRLModule, MARWILRLModule, SACRLModule

# An update mixes new episodes with some of so many earlier ones, since a log is ordered by time.
_REMEMBERED_BATCHES = 100


class _LearnsFromReplay(ServedAlgorithm):
    def setup(self, config: Any) -> None:
        super().setup(config)
        self._earlier: deque[list[Any]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._rng = random.Random(config.seed)

    def training_step(self) -> None:
        if not (episodes := sample_episodes(self, self.config.total_train_batch_size)):
            return
        self._earlier.append(episodes)
        known = [episode for batch in self._earlier for episode in batch]
        mixed = [*episodes, *self._rng.sample(known, min(len(episodes), len(known)))]
        # The learner's connectors write into the episodes, and tell them apart by their ids.
        mixed = list(map(copy.deepcopy, mixed))
        for number, episode in enumerate(mixed):
            episode.id_ = f"{number}"
        update(
            self,
            episodes=mixed,
            num_epochs=self.config.num_epochs,
            minibatch_size=self.config.minibatch_size,
            shuffle_batch_per_epoch=True,
        )
        sync_weights(self)


class _MARWILLearner(ScalingLearner, MARWILTorchLearner):
    variables = ("moving_avg_sqd_adv_norms_per_module",)

    def build(self) -> None:
        super().build()
        if self._learner_connector[GeneralAdvantageEstimation]:
            scaling = ForEachTrainedModule(self, self.scale_rewards)
            self._learner_connector.insert_before(GeneralAdvantageEstimation, scaling)


class _CQLLearner(ActionValueLearner, CQLTorchLearner):
    variables = SACLearner.variables


class BCConfig(ScalingConfig, bc.BCConfig):
    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or BC)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(BCRLModule)

    def get_default_learner_class(self) -> type:
        return _MARWILLearner


class BC(_LearnsFromReplay, bc.BC):
    """Behaviour cloning: it learns to choose the logged actions."""

    @classmethod
    def get_default_config(cls) -> BCConfig:
        return BCConfig()


class MARWILConfig(ScalingConfig, marwil.MARWILConfig):
    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or MARWIL)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(MARWILRLModule)

    def get_default_learner_class(self) -> type:
        return _MARWILLearner


class MARWIL(_LearnsFromReplay, marwil.MARWIL):
    """It clones the logged actions, with more weight on those that did better than expected."""

    @classmethod
    def get_default_config(cls) -> MARWILConfig:
        return MARWILConfig()


class CQLRLModule(SACRLModule, DefaultCQLTorchRLModule):
    action_space: Any

    def _forward_train(self, batch: dict[str, Any]) -> Any:
        """Draws CQL's random actions on the policy's scale. RLlib draws them on the env's."""
        of_env, self.action_space = self.action_space, Box(-1, 1, self.action_space.shape)
        try:
            return super()._forward_train(batch)
        finally:
            self.action_space = of_env


class CQLConfig(ReplayConfig, cql.CQLConfig):
    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or CQL)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(CQLRLModule)

    def get_default_learner_class(self) -> type:
        return _CQLLearner


class CQL(Replaying, cql.CQL):
    """Conservative Q-learning, for continuous actions. It samples and replays as SAC does."""

    @classmethod
    def get_default_config(cls) -> CQLConfig:
        return CQLConfig()

    def train_as_rllib_does(self) -> None:
        sac.SAC.training_step(self)
