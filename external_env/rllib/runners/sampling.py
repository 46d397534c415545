"""What the runners of both API stacks have in common: the way from an env to batches of steps."""

import abc
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from external_env import _loading
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.buffer import VERSION
from external_env._core.policy import Policy
from external_env._core.records import NO_VERSION, EpisodePart, EpisodeState, Fragment
from external_env._core.sampler import Sampler
from external_env._inference.actor import ExportedPolicy
from external_env._spaces import json_format
from external_env._spaces.spaces import Agent
from external_env.env import (
    ExternalEnv,
    close_for_runner,
    require_external_env,
    start_loop,
    state_of,
)
from external_env.errors import ConfigurationError, PolicyFailed, ServingFailed
from external_env.rllib import internals
from external_env.rllib._compat import runner_seed
from external_env.rllib.runners.background import BackgroundSampling
from external_env.rllib.runners.formats import Networks, is_stock

# The keys under which untrained episodes and the policy's lag are reported.
TRAINING_DISABLED = "training_disabled"
POLICY_LAG = "policy_lag"

# The key under which a runner's state, and so a checkpoint, holds the env's own spaces.
SPACES = "external_env_spaces"

RETURN_WINDOW = 100
_MOST_INFO_KEYS = 100

_log = logging.getLogger(__name__)


@dataclass
class Progress:
    """What has gone to the learner. RLlib's own mean changes its window between releases."""

    steps: int = 0
    episodes: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RETURN_WINDOW))

    logged_steps: int = 0
    agent_steps: int = 0
    info_sums: dict[str, list[float]] = field(default_factory=dict)
    """For each number in the infos, its sum and its count."""

    def add_details(self, fragment: Fragment) -> None:
        start = fragment.offset + fragment.lookback
        versions = fragment.columns[VERSION][start : fragment.offset + fragment.size].tolist()
        self.agent_steps += len(versions)
        self.logged_steps += versions.count(NO_VERSION)
        for t, info in fragment.infos.items():
            for key, value in info.items() if t >= fragment.start else ():
                if (
                    isinstance(value, int | float | np.number | np.bool_)
                    and abs(cast(float, value)) < 1e300
                ):
                    self._add_info(str(key), float(value), 1)

    def _add_info(self, key: str, total: float, count: float) -> None:
        if key in self.info_sums or len(self.info_sums) < _MOST_INFO_KEYS:
            sums = self.info_sums.setdefault(key, [0.0, 0])
            sums[0], sums[1] = sums[0] + total, sums[1] + count

    def add(self, other: "Progress") -> None:
        self.logged_steps += other.logged_steps
        self.agent_steps += other.agent_steps
        for key, sums in other.info_sums.items():
            self._add_info(key, *sums)
        self.steps += other.steps
        self.episodes += other.episodes
        self.recent_returns.extend(other.recent_returns)

    @property
    def mean_return(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None


class RunnerPolicy(Policy):
    """A runner's networks as the core's policy. It also makes RLlib's data of a batch."""

    def prepare(self) -> None:
        """Takes up the runner's present weights and settings. The policy is idle meanwhile."""

    @abc.abstractmethod
    def networks(self) -> list[Any]:
        """Returns the modules or the models that choose the actions."""

    @abc.abstractmethod
    def to_samples(self, parts: list[EpisodePart]) -> Any:
        """Returns what the runner's ``sample()`` is made of."""


class Sampling:
    """One env's link to one runner.

    Args:
        make_policy: Is called when the policy is first needed, since RLlib builds runners that it
            never samples, and builds a runner's networks after its env.
        export_policy: Takes ``for_one_row``. Any thread may call it.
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
        export_policy: Callable[[bool], ExportedPolicy],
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
        self.keeps_details = False
        """Whether ``progress`` also counts logged steps and the numbers in infos."""
        self.progress = Progress()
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
        try:
            parts = sampler.sample(size, self._timeout_s(trainer_timeout_s))
        except ServingFailed:
            # An env that is going to be replaced first gives up the steps that it still has.
            if not (self.config.restart_failed_sub_environments and (parts := sampler.take(size))):
                raise
        if self.state.max_policy_lag:
            self._note_lag(parts)
        ended = self.ended(parts)
        self.progress.steps += sum([part.length for part in parts])
        self.progress.episodes += len(ended)
        for part in parts if self.keeps_details else ():
            for fragment in part.fragments:
                self.progress.add_details(fragment)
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
        return progress

    def serve_only(self) -> None:
        """Answers the env's calls and keeps no step, until it raises ``ServingFinished``."""
        self._keeps = ()
        while True:
            try:
                self._start().gather(BatchSize(1, Unit.STEPS))
            except PolicyFailed:  # Its caller has the error too.
                _log.exception("The policy failed")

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
            lookback = config.episode_lookback_horizon
            self._sampler = Sampler(self.state.collector, self.policy, rules, lookback)
            start_loop(self.env)
        return self._sampler

    def _timeout_s(self, trainer_timeout_s: float | None) -> float | None:
        """The trainer throws away a remote sample that comes after its timeout.

        So a remote runner answers well before that, with nothing, and keeps its steps. APPO and
        IMPALA wait for any length of time, and take every sample for a full one.
        """
        is_waited_for = getattr(self.config, "vtrace", False) and not self.config.in_evaluation
        if not self._worker_index or is_waited_for:
            return None
        limits = [trainer_timeout_s / 2] if trainer_timeout_s else []
        limits += [self.state.server.sample_timeout_s()] if self.state.server else []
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
    return _loading.build_for_runner(env, context, runner_seed(config, context.worker_index))


def is_trainers_own(config: Any, arguments: dict[str, Any]) -> bool:
    """Whether a runner with these arguments is the one that an algorithm has in its own process."""
    is_built_by_algorithm = arguments.get("log_dir") is not None
    return is_built_by_algorithm and not (arguments.get("worker_index") or config.in_evaluation)


def sampling_of(runner: object) -> Any:
    """Returns a runner's ``Sampling``, or ``None`` if the runner has no env."""
    return getattr(runner, "_sampling", None)
