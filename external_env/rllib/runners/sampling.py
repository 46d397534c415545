"""What the runners of both API stacks have in common: the way from an env to batches of steps."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from external_env import _loading
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.buffer import VERSION
from external_env._core.records import NO_VERSION, EpisodePart, EpisodeState
from external_env._core.sampler import Sampler
from external_env._diagnosis.steps import StepMeter
from external_env._inference.actor import ExportedPolicy
from external_env._ray import store
from external_env._spaces import json_format
from external_env._spaces.spaces import Agent
from external_env.env import (
    ExternalEnv,
    close_for_runner,
    require_external_env,
    start_loop,
    state_of,
)
from external_env.errors import ConfigurationError, ProgramFailed, ServingFailed
from external_env.net.trainer import server_of
from external_env.rllib import internals
from external_env.rllib._compat import runner_seed
from external_env.rllib.runners.background import BackgroundSampling
from external_env.rllib.runners.formats import Networks, is_stock
from external_env.rllib.runners.handover import Handover
from external_env.rllib.runners.policy import RunnerPolicy
from external_env.rllib.runners.progress import Progress

# The keys under which untrained episodes and the policy's lag are reported.
TRAINING_DISABLED = "training_disabled"
POLICY_LAG = "policy_lag"

# The key under which a runner's state, and so a checkpoint, holds the env's own spaces.
SPACES = "external_env_spaces"

# How long a runner whose program has failed takes for each empty sample.
_PAUSE_S = 0.1


class Sampling:
    """One env's link to one runner.

    Args:
        make_policy: Is called when the policy is first needed, since RLlib builds runners that it
            never samples, and builds a runner's networks after its env.
        export_policy: Any thread may call it.
    """

    def __init__(
        self,
        env: object,
        config: Any,
        worker_index: int,
        networks: Networks,
        *,
        make_policy: Callable[["Sampling"], RunnerPolicy],
        weights_version: Callable[[], int],
        export_policy: Callable[[], ExportedPolicy],
    ) -> None:
        self.env = require_external_env(env)
        self.state, self.config = state_of(self.env), config
        self.spaces = self.state.spaces
        if config.is_multi_agent and not self.spaces.is_multi_agent:
            raise ConfigurationError(
                "An ExternalEnv has one agent. Remove multi_agent(policies=...) from the config, "
                "or build on ExternalMultiAgentEnv."
            )
        self.formats = {each: networks.formats(each) for each in self.spaces.layouts.values()}
        self.weights_version, self.export_policy = weights_version, export_policy
        self.background = BackgroundSampling(self.state.collector, self.state.max_policy_lag)
        self.policy_lag = 0
        self.is_in_run = config.env is _loading.NamedServing
        """Whether ``progress`` also has measurements of the steps, and the numbers in infos."""
        self.progress, self._meter = Progress(), StepMeter()
        # Evaluation trains on nothing, and would wait for ever for an episode that it may count.
        self._keeps: tuple[bool, ...] = (True, False) if config.in_evaluation else (True,)
        self._worker_index, self._make_policy = worker_index, make_policy
        self._policy: RunnerPolicy | None = None
        self._sampler: Sampler | None = None
        self._weight_writes = 0

    @property
    def policy(self) -> RunnerPolicy:
        if self._policy is None:
            self._policy = self._make_policy(self)
        return self._policy

    @property
    def only_acts(self) -> bool:
        return not self._keeps

    def agent_spaces(self) -> dict[Agent, tuple[Any, Any]]:
        """Returns each agent's observation space and action space, as RLlib is shown them."""
        formats = {agent: self.formats[each] for agent, each in self.spaces.layouts.items()}
        return {a: (f.observation.space, f.action.policy_space) for a, f in formats.items()}

    def state_with_spaces(self, state: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConfigurationError):  # JSON cannot hold a Dict whose keys are not strings.
            state[SPACES] = json_format.to_json(self.spaces)
        return state

    def keeps(self, episode: EpisodeState) -> bool:
        """Whether an episode's steps go into batches."""
        return episode.training_enabled in self._keeps

    def default_size(self) -> BatchSize:
        whole = self.config.batch_mode == "complete_episodes"
        return BatchSize(
            self.config.get_rollout_fragment_length(self._worker_index),
            Unit.STEPS_IN_WHOLE_EPISODES if whole else Unit.STEPS,
        )

    def next_batch(self, size: BatchSize, trainer_timeout_s: float | None) -> list[EpisodePart]:
        """Serves the env until a batch is ready. The background sampling must be paused."""
        sampler = self._start()
        self.background.plan(sampler, size)
        started = time.perf_counter()
        try:
            parts = sampler.sample(size, self._timeout_s(trainer_timeout_s))
        except ServingFailed as error:
            if self._worker_index and self.is_in_run and isinstance(error.__cause__, ProgramFailed):
                # RLlib would restart this runner for ever, so the run is told to stop instead.
                store.put(_loading.failure_key(self.config.env_config), str(error.__cause__))
                time.sleep(_PAUSE_S)
                parts = []
            # An env that is going to be replaced first gives up the steps that it still has.
            elif not (
                self.config.restart_failed_sub_environments and (parts := sampler.take(size))
            ):
                raise
        if self.state.max_policy_lag:
            self._note_lag(parts)
        ended = self.ended(parts)
        self.progress.steps += sum([part.length for part in parts])
        self.progress.episodes += len(ended)
        if self.is_in_run:
            self._meter.add(parts, time.perf_counter() - started)
            for fragment in (each for part in parts for each in part.fragments if each.infos):
                self.progress.add_infos(fragment)
        self.progress.recent_returns.extend([part.episode.total_reward for part in ended])
        return parts

    def ended(self, parts: list[EpisodePart]) -> list[EpisodePart]:
        """Returns the last parts of the episodes whose results count."""
        if not (self.config.in_evaluation and self._sampler):
            return [part for part in parts if part.is_last]
        return [part for part in parts if part.is_last and not self._sampler.is_stale(part.episode)]

    def note_new_state(self, *, has_new_weights: bool) -> None:
        """Hears that the runner has been given a state. The background sampling must be paused."""
        if self._sampler is not None:
            if not self.policy.can_go_on():
                self._policy = Handover(self.policy, self._make_policy(self))
                self._sampler.hand_over(self._policy)
            self.policy.prepare()
            writes = internals.count_writes(self.policy.networks())
            if has_new_weights or writes != self._weight_writes:
                self._sampler.note_new_weights()
            self._weight_writes = writes

    def take_untrained(self) -> tuple[int, list[tuple[int, float]]]:
        """Returns how many untrained episodes have ended, and their latest lengths and returns."""
        count, results = self._sampler.take_untrained() if self._sampler else (0, [])
        return count, results[-self.config.metrics_num_episodes_for_smoothing :]

    def take_progress(self) -> Progress:
        """Returns what has been sampled since the last call."""
        progress, self.progress = self.progress, Progress()
        progress.measurements = [self._meter.take()] if self.is_in_run else []
        return progress

    def keep_nothing(self) -> None:
        """Is for a policy that only acts. It then forgets each episode as that ends."""
        self._keeps = ()

    def stop(self) -> None:
        try:
            close_for_runner(self.env)
        finally:
            with self.background.paused():  # For good, now that the env is closed.
                pass

    def _start(self) -> Sampler:
        # Weights may also be written into a network directly, without a word to its runner.
        self.note_new_state(has_new_weights=False)
        if self._sampler is None:
            self.policy.prepare()
            self._weight_writes = internals.count_writes(self.policy.networks())
            config = self.config
            rules = BatchRules(
                self._keeps, config.count_steps_by == "agent_steps", bool(config.in_evaluation)
            )
            # A stateful policy has kept the steps itself, in RLlib's form.
            is_stateful = self.policy.is_stateful
            lookback = 0 if is_stateful else self.policy.lookback(config)
            self._sampler = Sampler(
                self.state.collector,
                self.policy,
                rules,
                lookback,
                with_rows=self.is_in_run or not is_stateful,
            )
            start_loop(self.env)
        return self._sampler

    def _timeout_s(self, trainer_timeout_s: float | None) -> float | None:
        """The trainer throws away a remote sample that comes after its timeout.

        So a remote runner answers well before that, with nothing, and keeps its steps. On the new
        API stack, RLlib's own APPO and IMPALA would take that for a full sample.
        """
        config = self.config
        needs_full_samples = (
            config.get("vtrace") and config.enable_rl_module_and_learner
        ) and not (config.in_evaluation or config.get("takes_empty_samples"))
        if not self._worker_index or needs_full_samples:
            return None
        limits = [trainer_timeout_s / 2] if trainer_timeout_s else []
        limits += [server.sample_timeout_s()] if (server := server_of(self.state)) else []
        return min(limits, default=None)

    def _note_lag(self, parts: list[EpisodePart]) -> None:
        versions = [
            each.columns[VERSION][each.offset + each.lookback : each.offset + each.size]
            for part in parts
            for each in part.fragments
        ]
        joined = np.concatenate([[NO_VERSION], *versions])
        if len(chosen := joined[joined != NO_VERSION]):
            self.policy_lag = max(0, self.weights_version() - int(chosen.min()))


def create_env(creator: Callable[[Any], Any], config: Any, context: Any) -> object:
    """Calls an env creator. An env's class is built by the rule that the commands follow too."""
    env = config.env
    if not (isinstance(env, type) and issubclass(env, ExternalEnv)):
        return creator(context)
    if creator is not env and not is_stock(creator):
        return creator(context)
    return _loading.build_env(env, runner_seed(config, context.worker_index), context)


def is_trainers_own(config: Any, arguments: dict[str, Any]) -> bool:
    """Whether a runner with these arguments is the one that an algorithm has in its own process."""
    is_built_by_algorithm = arguments.get("log_dir") is not None
    return is_built_by_algorithm and not (arguments.get("worker_index") or config.in_evaluation)


def sampling_of(runner: object) -> Any:
    """Returns a runner's ``Sampling``, or ``None`` if the runner has no env."""
    return getattr(runner, "_sampling", None)
