"""The runner for RLlib's old API stack."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.base_env import BaseEnv
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.offline.input_reader import InputReader
from ray.rllib.policy.sample_batch import MultiAgentBatch

from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError
from external_env.rllib import _compat
from external_env.rllib._bridge import refuse_stepping_settings
from external_env.rllib._group import RunnerInGroup
from external_env.rllib._policy_bridge import PolicyBridge


class ExternalRolloutWorker(RolloutWorker):
    """Samples an ``ExternalEnv``, of one agent or many. It takes ``RolloutWorker``'s arguments,
    and serves as ``env_runner_cls``.

    The env is ``worker.env``. Its ``run()`` starts with the first ``sample()``, and it is served
    while ``sample()`` is running, or with a ``max_policy_lag`` always. ``stop()`` closes it.
    """

    def __init__(
        self,
        *,
        env_creator: Callable[[Any], ExternalEnv],
        validate_env: Callable[[Any, Any], None] | None = None,
        config: Any = None,
        spaces: dict[str, Any] | None = None,
        episode_horizon: int | None = None,
        **kwargs: Any,
    ) -> None:
        if config is None or isinstance(config, dict):
            config = AlgorithmConfig().update_from_dict(config or {})
        refuse_stepping_settings(config, episode_horizon)
        # Only an Algorithm passes tune_trial_id. A worker on its own runs on any config.
        if "tune_trial_id" in kwargs and config.enable_env_runner_and_connector_v2:
            raise ConfigurationError(
                "The config is for RLlib's new API stack. Use ExternalEnvRunner, or turn both "
                "switches of api_stack(...) off."
            )
        _compat.seed_runner(config, kwargs.get("worker_index", 0))
        self._bridge: PolicyBridge | None = None
        # A local worker that is told the spaces has remote ones to do the sampling.
        is_idle = spaces and kwargs.get("num_workers") and not kwargs.get("worker_index")
        needs_env = not is_idle or config.create_env_on_local_worker
        known_spaces = dict(spaces or {})

        def create_unseen(context: Any) -> None:
            """The base class would build a stepping sampler round an env: it gets the spaces."""
            if needs_env:
                self._bridge = bridge = PolicyBridge(env_creator(context), self)
                known_spaces.update(_spaces_by_policy(config, bridge.agent_spaces()))
                if validate_env is not None:
                    validate_env(bridge.env, context)

        super().__init__(env_creator=create_unseen, config=config, spaces=known_spaces, **kwargs)
        self.env_creator = env_creator
        self._original_kwargs.update(
            env_creator=env_creator, validate_env=validate_env, spaces=spaces
        )
        if self._bridge is not None:
            self.env = self._bridge.env
            self.async_env = _BaseEnvView(self._bridge)
            self.sampler = _Reader(self._bridge)
            self.input_reader: InputReader = self._get_input_creator_from_config()(self.io_context)
            self.callbacks.on_sub_environment_created(
                worker=self, sub_environment=self.env, env_context=self.env_context
            )
            group = RunnerInGroup(self._bridge, config, self.worker_index, kwargs.get("log_dir"))
            self.env._meet_runner(group)

    def sample(self, **kwargs: Any) -> MultiAgentBatch:
        """Serves the env until a batch is ready.

        A remote worker returns an empty batch if that takes more than half of
        ``sample_timeout_s``, and goes on with the same batch next time.

        Raises:
            PolicyFailed, ServingFailed: from the policy's error, or from that of ``run()``.
            ServingFinished: ``run()`` has returned, and nothing is left.
        """
        if not isinstance(self.input_reader, _Reader):  # No env, or offline input mixed in.
            return super().sample(**kwargs)
        # The base class reads on until it has a full batch, and would lose a last short one.
        batch = self.input_reader.next()
        if batch.policy_batches:
            self.callbacks.on_sample_end(worker=self, samples=batch)
            self.output_writer.write(batch)
            if self.config.compress_observations:
                batch.compress(bulk=self.config.compress_observations == "bulk")
        return batch

    def set_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._paused():
            super().set_weights(*args, **kwargs)

    def get_state(self) -> Any:
        with self._paused():
            return super().get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        with self._paused():
            super().set_state(state)

    def _paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self._bridge is None else self._bridge.ahead.paused()


def _spaces_by_policy(config: Any, by_agent: dict[Any, tuple[Any, Any]]) -> dict[str, Any]:
    """For the policies that declare none: the spaces of the agents that they act for."""
    first = next(iter(by_agent.values()))
    if all(pair == first for pair in by_agent.values()):
        return dict.fromkeys(config.policies, first)
    found: dict[str, Any] = {}
    if isinstance(config.policies, dict) and all(map(_declares_spaces, config.policies.values())):
        return found
    for agent, pair in by_agent.items():
        policy = config.policy_mapping_fn(agent, None, worker=None)
        if found.setdefault(policy, pair) != pair:
            raise ConfigurationError(
                f"Agent {agent!r} is mapped to the policy {policy!r}, like an agent with other "
                "spaces. Give it a policy of its own, in multi_agent(policies=..., "
                "policy_mapping_fn=...)."
            )
    return found


def _declares_spaces(spec: Any) -> bool:
    return (spec[1] if isinstance(spec, tuple | list) else spec.observation_space) is not None


class _Reader(InputReader):
    """Stands where ``RolloutWorker`` expects its sampler."""

    def __init__(self, bridge: PolicyBridge) -> None:
        self._bridge = bridge

    def next(self) -> MultiAgentBatch:
        with self._bridge.ahead.paused():
            return self._bridge.sample()

    def get_metrics(self) -> list[RolloutMetrics]:
        with self._bridge.ahead.paused():
            return self._bridge.take_metrics()


class _BaseEnvView(BaseEnv):
    """Leads ``foreach_env``, ``stop`` and callbacks' ``base_env`` to the ``ExternalEnv``."""

    def __init__(self, bridge: PolicyBridge) -> None:
        self._bridge, self._env = bridge, bridge.env

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return {0: self._env} if as_dict else [self._env]

    def stop(self) -> None:
        self._bridge.stop()

    @property
    def observation_space(self) -> Any:
        return self._env.observation_space

    @property
    def action_space(self) -> Any:
        return self._env.action_space
