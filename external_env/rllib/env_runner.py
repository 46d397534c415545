"""The runner for one agent on RLlib's new API stack."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    EPISODE_LEN_MEAN,
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from external_env.core.batching import Quota, Unit
from external_env.core.records import ONLY_AGENT
from external_env.env import ExternalEnv, has_many_agents
from external_env.errors import ConfigurationError
from external_env.rllib import _compat
from external_env.rllib._bridge import TRAINING_DISABLED, refuse_stepping_settings
from external_env.rllib._group import RunnerInGroup
from external_env.rllib._module_bridge import ModuleBridge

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

    def __init__(self, *, config: Any, episode_horizon: int | None = None, **kwargs: Any) -> None:
        refuse_stepping_settings(config, episode_horizon)
        if not config.enable_env_runner_and_connector_v2:
            raise ConfigurationError(
                "The config is for RLlib's old API stack. Use ExternalRolloutWorker."
            )
        self._env_creator = kwargs.get("env_creator")
        self._bridge: ModuleBridge | None = None
        # Over all runners; exploration schedules run on it.
        self._lifetime_steps = 0
        self._group_id = kwargs.get("log_dir")
        self._num_workers = kwargs.get("num_workers", config.num_env_runners)
        _compat.seed_runner(config, kwargs.get("worker_index") or 0)
        super().__init__(config=config, **kwargs)
        if self.module is None:
            raise ConfigurationError(
                "RLlib could build no RLModule for this config and these spaces. Start from an "
                "algorithm's config, such as PGConfig(), and check that it supports the spaces."
            )
        self._introduce()

    def make_env(self) -> None:
        """Closes the env, if there is one, and builds another."""
        self.stop()
        context = EnvContext(
            self.config.env_config,
            worker_index=self.worker_index or 0,
            num_workers=self._num_workers,
        )
        self._bridge, self.env = self._connect(self._create_env(context))
        self.num_envs = 1
        make_callback(
            "on_environment_created",
            callbacks_objects=self._callbacks,
            callbacks_functions=self.config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": self._bridge.env,
                "env_context": context,
            },
        )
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
        if self._bridge is None:
            raise ConfigurationError(
                "This runner has no env, because remote runners do the sampling. To sample here "
                "too, set env_runners(create_env_on_local_worker=True)."
            )
        if num_episodes is not None:
            self._quota = Quota(int(num_episodes), Unit.EPISODES)
        elif num_timesteps is not None:
            self._quota = Quota(int(num_timesteps), Unit.STEPS)
        else:
            self._quota = self._bridge.default_quota()
        # The base class pulls fresh weights, calls _sample, and fires on_sample_end.
        with self._paused():
            return super().sample(num_timesteps=num_timesteps, num_episodes=num_episodes, **kwargs)

    def get_metrics(self) -> dict[str, Any]:
        with self._paused():
            return _compat.reduce_with_exact_means(
                self.metrics, _EPISODE_MEANS, super().get_metrics
            )

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            return super().get_state(*args, **kwargs)

    def set_state(self, state: dict[str, Any]) -> None:
        with self._paused(), self._bridge.changing_weights if self._bridge else nullcontext():
            super().set_state(state)
        self._lifetime_steps = int(state.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, self._lifetime_steps))

    def stop(self) -> None:
        if self._bridge is not None:
            self._bridge.stop()

    def _paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self._bridge is None else self._bridge.ahead.paused()

    def _introduce(self) -> None:
        if (bridge := self._bridge) is not None:
            index = self.worker_index or 0
            bridge.env._meet_runner(RunnerInGroup(bridge, self.config, index, self._group_id))

    def _sample(self, *, explore: bool, random_actions: bool = False, **_: Any) -> list[Any]:
        assert self._bridge is not None
        episodes = self._bridge.sample(self._quota, explore, random_actions)
        self._lifetime_steps += sum(map(len, episodes)) * (self.config.num_env_runners or 1)
        return episodes

    def _connect(self, env: object) -> tuple[ModuleBridge, "VectorView"]:
        raise NotImplementedError

    def _create_env(self, context: EnvContext) -> object:
        env = self.config.env
        if self._env_creator is not None:
            return self._env_creator(context)
        if env is None:
            raise ConfigurationError("The config names no env. Set environment(env=...).")
        if callable(env):
            return env(context)
        _, create = Algorithm._get_env_id_and_creator(env, self.config)
        return create(context)


class ExternalEnvRunner(Serving, SingleAgentEnvRunner):
    """Samples an ``ExternalEnv``: ``config.env_runners(env_runner_cls=ExternalEnvRunner)``.

    The env is ``runner.env.unwrapped``. Its ``run()`` starts with the first ``sample()``, and it is
    served while ``sample()`` is running, or with a ``max_policy_lag`` always. ``stop()`` closes it.
    """

    def _connect(self, env: object) -> tuple[ModuleBridge, "VectorView"]:
        if has_many_agents(env):
            raise ConfigurationError(
                f"{type(env).__name__} has many agents. Use ExternalMultiAgentEnvRunner."
            )
        bridge = ModuleBridge(env, self)
        return bridge, VectorView(bridge.env, *bridge.agent_spaces()[ONLY_AGENT])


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
