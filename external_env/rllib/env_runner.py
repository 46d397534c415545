"""The runner for one agent on RLlib's new API stack."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    EPISODE_LEN_MEAN,
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    NUM_EPISODES,
    WEIGHTS_SEQ_NO,
)

from external_env._core.batching import BatchSize, Unit
from external_env._core.records import EpisodePart
from external_env._spaces.spaces import ONLY_AGENT
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError, ServingFailed
from external_env.rllib import _compat, internals
from external_env.rllib.algorithms.last_good import is_finite
from external_env.rllib.algorithms.stock import warn_of_faults
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.formats import Networks
from external_env.rllib.runners.group import introduce, reporting_failure
from external_env.rllib.runners.new_stack import direct
from external_env.rllib.runners.new_stack.callbacks import call_back
from external_env.rllib.runners.new_stack.connectors import ConnectorPolicy
from external_env.rllib.runners.new_stack.export import Exporter
from external_env.rllib.runners.policy import RunnerPolicy
from external_env.rllib.runners.sampling import (
    POLICY_LAG,
    TRAINING_DISABLED,
    Sampling,
    create_env,
    is_trainers_own,
)
from external_env.rllib.runners.settings import refuse_unsupported

_log = logging.getLogger(__name__)

_EPISODE_MEANS = (
    (EPISODE_LEN_MEAN,),
    (EPISODE_RETURN_MEAN,),
    ("agent_episode_return_mean",),
    ("agent_episode_returns_mean",),
    ("module_episode_return_mean",),
    ("module_episode_returns_mean",),
    (TRAINING_DISABLED, EPISODE_LEN_MEAN),
    (TRAINING_DISABLED, EPISODE_RETURN_MEAN),
)


class Serving(EnvRunner):
    """What our two runners for this stack override in RLlib's."""

    @reporting_failure
    def __init__(self, *, config: Any, episode_horizon: int | None = None, **kwargs: Any) -> None:
        if not config.enable_env_runner_and_connector_v2:
            raise ConfigurationError(
                "The config is for RLlib's old API stack. Use ExternalRolloutWorker."
            )
        refuse_unsupported(config, "new", episode_horizon)
        self._env_creator = kwargs.get("env_creator")
        self._sampling: Sampling | None = None
        self._exploration = Exploration(config.explore)
        self._exporter = Exporter(self, self._exploration)
        self._group_id = kwargs.get("log_dir")
        self._num_workers = kwargs.get("num_workers", config.num_env_runners)
        _compat.seed_runner(config, kwargs.get("worker_index") or 0)
        if is_trainers_own(config, kwargs):
            warn_of_faults(config, Networks(config, "new"))
        with ExitStack() as on_failure:
            on_failure.callback(self.stop)
            super().__init__(config=config, **kwargs)
            if self.module is None:
                raise ConfigurationError(
                    "RLlib could build no RLModule for this config and these spaces. Start from an "
                    "algorithm's config, such as PGConfig(), and check that it supports the spaces."
                )
            self._introduce()
            on_failure.pop_all()

    def make_env(self) -> None:
        """Closes the env, if there is one, and builds another."""
        self.stop()
        context = EnvContext(
            self.config.env_config,
            worker_index=self.worker_index or 0,
            num_workers=self._num_workers,
        )
        earlier = self._sampling
        self._sampling = sampling = Sampling(
            self._create_env(context),
            self.config,
            self.worker_index or 0,
            Networks(self.config, "new"),
            make_policy=self._make_policy,
            weights_version=lambda: internals.weights_version(self),
            export_policy=lambda: self._exporter.export(sampling),
        )
        if earlier is not None:
            sampling.progress = earlier.progress
        self.env, self.num_envs = self._view(sampling), 1
        call_back(self, "on_environment_created", env=sampling.env, env_context=context)
        if getattr(self, "module", None) is not None:
            self._introduce()

    def sample(
        self, *, num_timesteps: int | None = None, num_episodes: int | None = None, **kwargs: Any
    ) -> list[Any]:
        """Serves the env until a batch is ready: as the config says, unless a size is given.

        ``force_reset`` has no effect, since only the env can start an episode. A remote runner
        returns ``[]`` if the batch takes more than half of ``sample_timeout_s``, and goes on with
        the same batch next time.

        Raises:
            PolicyFailed, ServingFailed: from the policy's error, or from that of ``run()``.
            ServingFinished: ``run()`` has returned, and nothing is left.
        """
        if self._sampling is None:
            raise ConfigurationError(
                "This runner has no env, because remote runners do the sampling. To sample here "
                "too, set env_runners(create_env_on_local_worker=True)."
            )
        if num_episodes is not None:
            self._size = BatchSize(int(num_episodes), Unit.EPISODES)
        elif num_timesteps is not None:
            self._size = BatchSize(int(num_timesteps), Unit.STEPS)
        else:
            self._size = self._sampling.default_size()
        # The base class pulls fresh weights, calls _sample, and fires on_sample_end.
        sizes = {"num_timesteps": num_timesteps, "num_episodes": num_episodes}
        while True:
            try:
                with self._paused():
                    episodes: list[Any] = super().sample(**sizes, **kwargs)
                    return episodes
            except ServingFailed:
                if not self.config.restart_failed_sub_environments:
                    raise
                _log.exception("The env failed, and is replaced by a new one")
                self.make_env()

    def get_metrics(self) -> dict[str, Any]:
        with self._paused():
            self._log_untrained()
            return _compat.reduce_with_exact_means(
                self.metrics, _EPISODE_MEANS, super().get_metrics
            )

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            state = super().get_state(*args, **kwargs)
        is_for_sync = args or kwargs.get("components") is not None
        return (
            state if is_for_sync or not self._sampling else self._sampling.state_with_spaces(state)
        )

    def set_state(self, state: dict[str, Any]) -> None:
        if self._keeps_weights_instead_of(state.get(COMPONENT_RL_MODULE)):
            state = {
                k: v for k, v in state.items() if k not in (COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO)
            }
        with self._paused():
            version = internals.weights_version(self)
            with self._exporter.changing_weights:
                super().set_state(state)
            if NUM_ENV_STEPS_SAMPLED_LIFETIME in state:
                self._exploration.timestep = int(state[NUM_ENV_STEPS_SAMPLED_LIFETIME])
            if self._sampling is not None:
                # RLlib takes any weights without a version, and otherwise only later ones.
                given = state.get(WEIGHTS_SEQ_NO, 0)
                is_new = COMPONENT_RL_MODULE in state and (given == 0 or given > version)
                self._sampling.note_new_state(has_new_weights=is_new)

    def copy_weights(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], version: int) -> None:
        """Takes a learner's weights. Each pair is one of the module's tensors and the learner's."""
        if self._keeps_weights_instead_of([trained for _, trained in pairs]):
            return
        with self._paused():
            with self._exporter.changing_weights, torch.no_grad():
                for own, trained in pairs:
                    own.copy_(trained)
                internals.set_weights_version(self, version)
            if self._sampling is not None:
                self._sampling.note_new_state(has_new_weights=True)

    def stop(self) -> None:
        if self._sampling is not None:
            self._sampling.stop()

    def _keeps_weights_instead_of(self, weights: Any) -> bool:
        if self._sampling is None or self._sampling.state.server is None or is_finite(weights):
            return False
        _log.error("The new weights are not finite, so the server keeps the ones before.")
        return True

    def _paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self._sampling is None else self._sampling.background.paused()

    def _introduce(self) -> None:
        if self._sampling is not None:
            introduce(self._sampling, self.worker_index or 0, self._num_workers, self._group_id)

    def _sample(self, *, explore: bool, random_actions: bool = False, **_: Any) -> list[Any]:
        sampling, config = self._sampling, self.config
        assert sampling is not None
        self._exploration.is_on, self._exploration.is_random = explore, random_actions
        is_evaluation = config.in_evaluation
        timeout_s = config.evaluation_sample_timeout_s if is_evaluation else config.sample_timeout_s
        parts = sampling.next_batch(self._size, timeout_s)
        episodes = sampling.policy.to_samples(parts)
        if parts and sampling.state.max_policy_lag:
            self.metrics.log_value(POLICY_LAG, sampling.policy_lag, window=1)
        self._log_metrics(parts, episodes, sampling.ended(parts))
        steps = sum([part.length for part in parts])
        self._exploration.timestep += steps * (config.num_env_runners or 1)
        return [episode for part, episode in zip(parts, episodes, strict=True) if part.fragments]

    def _log_untrained(self) -> None:
        count, results = self._sampling.take_untrained() if self._sampling else (0, [])
        window = self.config.metrics_num_episodes_for_smoothing
        if count:
            _compat.log_count(self.metrics, (TRAINING_DISABLED, NUM_EPISODES), count)
        for length, total in results:
            self.metrics.log_value((TRAINING_DISABLED, EPISODE_LEN_MEAN), length, window=window)
            self.metrics.log_value((TRAINING_DISABLED, EPISODE_RETURN_MEAN), total, window=window)

    def _make_policy(self, sampling: Sampling) -> RunnerPolicy:
        raise NotImplementedError

    def _view(self, sampling: Sampling) -> "VectorView":
        raise NotImplementedError

    def _log_metrics(
        self, parts: list[EpisodePart], episodes: list[Any], ended: list[EpisodePart]
    ) -> None:
        raise NotImplementedError

    def _create_env(self, context: EnvContext) -> object:
        env = self.config.env
        if self._env_creator is not None:
            return create_env(self._env_creator, self.config, context)
        if env is None:
            raise ConfigurationError("The config names no env. Set environment(env=...).")
        if callable(env):
            return create_env(env, self.config, context)
        return internals.env_creator(Algorithm, self.config)(context)


class ExternalEnvRunner(Serving, SingleAgentEnvRunner):
    """Samples an ``ExternalEnv``: ``config.env_runners(env_runner_cls=ExternalEnvRunner)``.

    The env is ``runner.env.unwrapped``. Its ``run()`` starts with the first ``sample()``, and it is
    served while ``sample()`` is running, or with a ``max_policy_lag`` always. ``stop()`` closes it.
    """

    def _make_policy(self, sampling: Sampling) -> RunnerPolicy:
        kind = direct.DirectModules if direct.can_serve(self, sampling) else ConnectorPolicy
        return kind(self, sampling, self._exploration)

    def _view(self, sampling: Sampling) -> "VectorView":
        if sampling.spaces.is_multi_agent:
            raise ConfigurationError(
                f"{type(sampling.env).__name__} has many agents. Use ExternalMultiAgentEnvRunner."
            )
        return VectorView(sampling.env, *sampling.agent_spaces()[ONLY_AGENT])

    def _log_metrics(
        self, parts: list[EpisodePart], episodes: list[Any], ended: list[EpisodePart]
    ) -> None:
        # RLlib keeps these figures for a window of episodes, so earlier ones would be dropped.
        for part in ended[-max(1, self.config.metrics_num_episodes_for_smoothing) :]:
            episode = part.episode
            internals.log_episode(self, episode.length, episode.total_reward, episode.seconds)
        internals.log_steps(self, sum([part.length for part in parts]), len(ended))


class VectorView:
    """An ``ExternalEnv`` in the shape of the vector env whose spaces RLlib reads."""

    num_envs = 1

    def __init__(self, env: ExternalEnv, observation_space: Any, action_space: Any) -> None:
        self.unwrapped: Any = env
        self.envs = [env]
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space)
        self.action_space = batch_space(action_space)
