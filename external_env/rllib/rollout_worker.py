"""The runner for RLlib's old API stack."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.base_env import BaseEnv
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.offline.input_reader import InputReader
from ray.rllib.policy.sample_batch import MultiAgentBatch

from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError, ServingFailed
from external_env.rllib import _compat, internals
from external_env.rllib.algorithms.last_good import is_finite
from external_env.rllib.algorithms.stock import warn_of_faults
from external_env.rllib.runners.formats import Networks
from external_env.rllib.runners.group import introduce, reporting_failure
from external_env.rllib.runners.old_stack import direct
from external_env.rllib.runners.old_stack.acting import ActingPolicies
from external_env.rllib.runners.old_stack.batches import WorkerLink
from external_env.rllib.runners.old_stack.export import WorkerExporter
from external_env.rllib.runners.old_stack.policy import OldStackPolicy
from external_env.rllib.runners.policy import RunnerPolicy
from external_env.rllib.runners.sampling import Sampling, create_env, is_trainers_own, sampling_of
from external_env.rllib.runners.settings import refuse_unsupported

_log = logging.getLogger(__name__)


class ExternalRolloutWorker(RolloutWorker):
    """Samples an ``ExternalEnv``, of one agent or many. It takes ``RolloutWorker``'s arguments,
    and serves as ``env_runner_cls``.

    The env is ``worker.env``. Its ``run()`` starts with the first ``sample()``, and it is served
    while ``sample()`` is running, or with a ``max_policy_lag`` always. ``stop()`` closes it.
    """

    @reporting_failure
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
        # Only an Algorithm passes tune_trial_id. A worker on its own runs on any config.
        if "tune_trial_id" in kwargs and config.enable_env_runner_and_connector_v2:
            raise ConfigurationError(
                "The config is for RLlib's new API stack. Use ExternalEnvRunner, or turn both "
                "switches of api_stack(...) off."
            )
        refuse_unsupported(config, "old", episode_horizon)
        _compat.seed_runner(config, kwargs.get("worker_index", 0))
        self._sampling: Sampling | None = None
        self._networks = Networks(config, "old", kwargs.get("default_policy_class"))
        if is_trainers_own(config, kwargs):
            warn_of_faults(config, self._networks)
        self._episode_metrics: list[RolloutMetrics] = []
        self._group_id = kwargs.get("log_dir")
        # A local worker that is told the spaces has remote ones to do the sampling.
        is_idle = spaces and kwargs.get("num_workers") and not kwargs.get("worker_index")
        needs_env = not is_idle or config.create_env_on_local_worker
        known_spaces = dict(spaces or {})

        def create_unseen(context: Any) -> None:
            """The base class would build a stepping sampler round an env: it gets the spaces."""
            self.preprocessing_enabled = internals.has_preprocessors(config)
            if needs_env:
                sampling = self._connect(create_env(env_creator, config, context))
                known_spaces.update(_spaces_by_policy(config, sampling.agent_spaces()))
                if validate_env is not None:
                    validate_env(sampling.env, context)

        super().__init__(env_creator=create_unseen, config=config, spaces=known_spaces, **kwargs)
        self.env_creator = env_creator
        self._original_kwargs.update(
            env_creator=env_creator, validate_env=validate_env, spaces=spaces
        )
        if self._sampling is not None:
            self.async_env, self.sampler = (
                _BaseEnvView(self),
                _Reader(self._next_batch, self._take_metrics),
            )
            self.input_reader: InputReader = self._get_input_creator_from_config()(self.io_context)
            self._introduce(self._sampling)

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
        is_server = self._sampling is not None and self._sampling.state.server is not None
        if is_server and not is_finite(args[0] if args else kwargs.get("weights")):
            _log.error("The new weights are not finite, so the server keeps the ones before.")
            return
        with self._changing_weights():
            super().set_weights(*args, **kwargs)

    def get_state(self) -> Any:
        with self._paused():
            state = super().get_state()
        return self._sampling.state_with_spaces(state) if self._sampling else state

    def set_state(self, state: dict[str, Any]) -> None:
        with self._changing_weights():
            super().set_state(state)

    def _connect(self, env: object) -> Sampling:
        earlier = self._sampling
        self._sampling = sampling = Sampling(
            env,
            self.config,
            self.worker_index,
            self._networks,
            make_policy=self._make_policy,
            weights_version=lambda: self._acting.version(),
            export_policy=lambda: exporter.export(),
        )
        if earlier is not None:
            sampling.progress = earlier.progress
        is_served_in_training = sampling.state.max_policy_lag or sampling.state.server is not None
        needs_copies = bool(is_served_in_training) and not self.worker_index
        self._acting = ActingPolicies(self, needs_copies=needs_copies)
        exporter = WorkerExporter(self, sampling, self._acting)
        return sampling

    def _make_policy(self, sampling: Sampling) -> RunnerPolicy:
        link = WorkerLink(self, sampling, self._acting, self._episode_metrics.append)
        return direct.DirectModels(link) if direct.can_serve(link) else OldStackPolicy(link)

    def _introduce(self, sampling: Sampling) -> None:
        self.env = sampling.env
        self.callbacks.on_sub_environment_created(
            worker=self, sub_environment=self.env, env_context=self.env_context
        )
        introduce(sampling, self.worker_index, self.num_workers, self._group_id)

    def _next_batch(self) -> MultiAgentBatch:
        # Evaluation waits for late samples on this stack, and takes every sample for an episode.
        timeout_s = None if self.config.in_evaluation else self.config.sample_timeout_s
        while (sampling := self._sampling) is not None:
            try:
                with sampling.background.paused():
                    parts = sampling.next_batch(sampling.default_size(), timeout_s)
                    return sampling.policy.to_samples(parts)
            except ServingFailed:
                if not self.config.restart_failed_sub_environments:
                    raise
                _log.exception("The env failed, and is replaced by a new one")
                sampling.stop()
                env = create_env(self.env_creator, self.config, self.env_context)
                self._introduce(self._connect(env))
        raise AssertionError("Only a worker with an env has a reader.")

    def _take_metrics(self) -> list[RolloutMetrics]:
        with self._paused():
            metrics, self._episode_metrics[:] = self._episode_metrics[:], []
        return metrics

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        if self._sampling is None:
            yield
            return
        with self._paused():
            with self._acting.changing_weights:
                yield
            self._sampling.note_new_state(has_new_weights=True)

    def _paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self._sampling is None else self._sampling.background.paused()


def _spaces_by_policy(config: Any, by_agent: dict[Any, tuple[Any, Any]]) -> dict[str, Any]:
    """Returns spaces for the policies that declare none, from the agents that they act for."""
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

    def __init__(
        self, next_batch: Callable[[], MultiAgentBatch], metrics: Callable[[], list[RolloutMetrics]]
    ) -> None:
        self._next_batch, self.get_metrics = next_batch, metrics

    def next(self) -> MultiAgentBatch:
        return self._next_batch()


class _BaseEnvView(BaseEnv):
    """Leads ``foreach_env``, ``stop`` and callbacks' ``base_env`` to the ``ExternalEnv``."""

    def __init__(self, worker: ExternalRolloutWorker) -> None:
        self._worker = worker

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return {0: self._worker.env} if as_dict else [self._worker.env]

    def stop(self) -> None:
        sampling_of(self._worker).stop()

    @property
    def observation_space(self) -> Any:
        return self._worker.env.observation_space

    @property
    def action_space(self) -> Any:
        return self._worker.env.action_space
