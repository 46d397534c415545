"""The runner behind ``add_estimates``. Checkpoints name these classes, so they stay here."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.offline.offline_evaluation_runner import OfflineEvaluationRunner
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.utils.metrics import DATASET_NUM_ITERS_EVALUATED

from external_env._recording.reader import RecordingFiles, spaces_in
from external_env._spaces.spaces import ONLY_AGENT
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError
from external_env.offline._candidates import Candidate
from external_env.offline._estimate import add_up, warned
from external_env.offline._verdict import conclude
from external_env.rllib import internals
from external_env.rllib.checkpoints.checkpoint import bare_runner
from external_env.rllib.checkpoints.policy import fastest_policy


class Unread(OfflinePreLearner):
    """RLlib wants a class to map its data set with. That takes each row for an episode."""

    def __init__(self, **kwargs: Any) -> None:
        """It needs no module."""

    def __call__(self, batch: Any) -> Any:
        return batch


class EstimateRunner(OfflineEvaluationRunner):
    """Reads the whole recording itself, since averaging several runners' ratios would be wrong."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        files = [Path(file) for file in self.config.input_]
        recording = RecordingFiles(files, spaces_in(files[0]))
        env = ExternalEnv(*recording.spaces.pairs[ONLY_AGENT])
        policy = fastest_policy(functools.partial(self._runner, env))
        candidate = Candidate(policy, recording.spaces, explore=self.config.explore)
        episodes = recording.episodes(recording.batches())
        totals = add_up(episodes, candidate.logps, self.config.gamma)
        is_discrete = not recording.spaces.layouts[ONLY_AGENT].action.has_continuous
        estimates = warned(conclude(totals, None, has_probabilities=True, is_discrete=is_discrete))
        numbers = {name: dataclasses.asdict(estimate) for name, estimate in estimates.items()}
        self.metrics.log_dict(numbers | {"loss": estimates.loss}, window=1)
        self.metrics.log_value((ALL_MODULES, DATASET_NUM_ITERS_EVALUATED), 1, reduce="sum")
        return self.metrics.reduce()

    def get_loss_for_module_fn(self) -> Any:
        """``run`` needs none, and RLlib would not find one that a learner inherits."""
        return lambda *_, **__: None

    def _runner(self, env: ExternalEnv) -> Any:
        runner = bare_runner(self.config, env, explore=False)
        if any(isinstance(c, MeanStdFilter) for c in internals.env_to_module(runner).connectors):
            raise ConfigurationError(
                "RLlib does not pass a MeanStdFilter's statistics to offline evaluation. Call "
                "estimate_value() on a checkpoint instead."
            )
        runner.module.set_state(self.module[DEFAULT_MODULE_ID].get_state(inference_only=True))
        return runner
