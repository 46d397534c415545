"""What the two runners have in common: the way from an ``ExternalEnv`` to chunks of steps."""

import abc
import logging
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tree

from external_env.core import values
from external_env.core.batching import Quota, Unit
from external_env.core.records import ONLY_AGENT, Agent, Choice, Chooser, Chunk, Episode
from external_env.core.runner import ExportedPolicy
from external_env.core.sampler import Consumer, Sampler
from external_env.env import ExternalEnv, broker_of, desk_of
from external_env.errors import ConfigurationError, PolicyFailed
from external_env.rllib._action_scale import ActionScale
from external_env.rllib._ahead import RunAhead

# Our columns in a batch, and the key under which untrained episodes are reported.
ACTION_LOGGED = "action_logged"
BEHAVIOR_LOGP = "behavior_logp"
TRAINING_DISABLED = "training_disabled"
POLICY_LAG = "policy_lag"

RETURN_WINDOW = 100


@dataclass
class Progress:
    """What has been handed to the learner. RLlib's own mean changes its window between releases."""

    steps: int = 0
    episodes: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RETURN_WINDOW))

    def add(self, other: "Progress") -> None:
        self.steps += other.steps
        self.episodes += other.episodes
        self.recent_returns.extend(other.recent_returns)

    @property
    def mean_return(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None


class Bridge(Consumer, abc.ABC):
    """One env's link to one runner. A subclass speaks to the policy, on one API stack."""

    def __init__(self, env: object, config: Any, worker_index: int) -> None:
        self.env = _require_external_env(env)
        self.spaces = desk_of(self.env).spaces
        self._scales = {
            agent: ActionScale(pair.action, normalize=config.normalize_actions)
            for agent, pair in self.spaces.pairs.items()
        }
        if config.is_multi_agent and not self.spaces.is_multi_agent:
            raise ConfigurationError(
                "An ExternalEnv has one agent. Remove multi_agent(policies=...) from the config, "
                "or build on ExternalMultiAgentEnv."
            )
        self._config = config
        self._worker_index = worker_index
        self._sampler: Sampler | None = None
        self._progress = Progress()
        self.ahead = RunAhead(broker_of(self.env))
        self.policy_lag = 0
        self.explores, self.keeps_nothing = True, False
        self._uses_vtrace = bool(getattr(config, "vtrace", False))

    @property
    @abc.abstractmethod
    def weights_version(self) -> int: ...

    @abc.abstractmethod
    def export_policy(self) -> ExportedPolicy:
        """Any thread may call this."""

    def serve_only(self) -> None:
        """Answers the env's calls and keeps no step, until it raises ``ServingFinished``."""
        self.keeps_nothing, self.explores = True, self._config.explore
        while True:
            try:
                self._next_chunks(Quota(1, Unit.STEPS), None)
            except PolicyFailed:  # Its caller has been told.
                logging.getLogger(__name__).exception("The policy failed")

    def stop(self) -> None:
        try:
            self.env._close_for_runner()
        finally:
            with self.ahead.paused():  # For good, now that the env is closed.
                pass

    def scale(self, agent: Agent = ONLY_AGENT) -> ActionScale:
        return self._scales[self.spaces.key(agent)]

    def agent_spaces(self) -> dict[Agent, tuple[Any, Any]]:
        """The observation space and the action space, as a policy sees them."""
        pairs = self.spaces.pairs
        return {a: (pairs[a].observation, self._scales[a].policy_space) for a in pairs}

    def keeps(self, episode: Episode) -> bool:
        # Evaluation trains on nothing, and would wait for ever for an episode that it may count.
        return (episode.training_enabled or self._config.in_evaluation) and not self.keeps_nothing

    def default_quota(self) -> Quota:
        whole = self._config.batch_mode == "complete_episodes"
        return Quota(
            self._config.get_rollout_fragment_length(self._worker_index),
            Unit.STEPS_IN_WHOLE_EPISODES if whole else Unit.STEPS,
        )

    def take_progress(self) -> Progress:
        """What has been sampled since the last call."""
        progress, self._progress = self._progress, Progress()
        return progress

    def _next_chunks(self, quota: Quota, trainer_timeout_s: float | None) -> list[Chunk]:
        if self._sampler is None:  # Not earlier: RLlib builds runners that it never samples.
            by_agent = self._config.count_steps_by == "agent_steps"
            self._sampler = Sampler(self.env._attach_sampler(), self._consumer(), by_agent)
        self.ahead.plan(self._sampler, quota)
        # The trainer throws away a remote sample that comes after its time-out. So we answer well
        # before that, with nothing, and keep our steps; it then asks again.
        # APPO and IMPALA wait for any length of time, and take every sample for a full one.
        may_be_late = self._worker_index and (self._config.in_evaluation or not self._uses_vtrace)
        patience = trainer_timeout_s / 2 if may_be_late and trainer_timeout_s else None
        if may_be_late and (own := self.env._patience_s()) is not None:
            patience = min(own, patience or own)
        chunks = self._sampler.sample(quota, patience)
        self._note_lag(chunks)
        for chunk in chunks:
            self._progress.steps += chunk.length
            if chunk.summary is not None:
                self._progress.episodes += 1
                self._progress.recent_returns.append(chunk.summary.total_reward)
        return chunks

    def _consumer(self) -> Consumer:
        return self

    def _note_lag(self, chunks: list[Chunk]) -> None:
        """Within a chunk, versions only rise."""
        oldest = (
            next((v for step in c.steps if (v := step.choice.weights_version) is not None), None)
            for c in chunks
        )
        if versions := [version for version in oldest if version is not None]:
            self.policy_lag = max(0, self.weights_version - min(versions))

    def _in_place_of(self, sampled: Any, agent: Agent, choice: Choice) -> Any:
        """A choice on the policy's scale, with the types of an action that it ``sampled``."""
        action = choice.action if choice.unclipped is None else choice.unclipped
        like = tree.flatten(sampled)
        parts = tree.flatten(self.scale(agent).to_policy(action))
        return tree.unflatten_as(
            sampled,
            [
                np.asarray(part, np.asarray(model).dtype).reshape(np.shape(model))[()]
                for part, model in zip(parts, like, strict=True)
            ],
        )


def choice_columns(choice: Choice) -> dict[str, Any]:
    return {
        ACTION_LOGGED: np.bool_(choice.chooser is Chooser.CALLER),
        BEHAVIOR_LOGP: np.float32(math.nan if choice.logp is None else choice.logp),
    }


def refuse_stepping_settings(config: Any, episode_horizon: int | None) -> None:
    """Refuses what only a trainer that steps the env could do."""
    if episode_horizon is not None:
        raise ConfigurationError(
            f"episode_horizon={episode_horizon}: the trainer cannot cut the episodes of an env "
            "that runs its own loop. Count the steps in the loop, and call "
            "end_episode(..., truncated=True)."
        )
    if config.num_envs_per_env_runner > 1:
        raise ConfigurationError(
            f"num_envs_per_env_runner={config.num_envs_per_env_runner}: the trainer cannot copy an "
            "env that runs its own loop. Set it to 1, and either open several episodes in one env "
            "(see MultiServing) or raise num_env_runners."
        )


def unknown_policy(agent: Agent, policy: Any, known: Iterable[str]) -> ConfigurationError:
    return ConfigurationError(
        f"policy_mapping_fn maps agent {agent!r} to {policy!r}, but the policies are {list(known)}."
    )


def _require_external_env(env: object) -> ExternalEnv:
    if isinstance(env, ExternalEnv):
        if not env._is_initialised():
            raise ConfigurationError(
                f"{type(env).__name__}.__init__ must call "
                "super().__init__(action_space, observation_space)."
            )
        return env
    bases: Sequence[str] = [cls.__name__ for cls in type(env).__mro__]
    remedy = (
        "It is built on RLlib's class: change the import to `from external_env import ...`."
        if "ExternalEnv" in bases
        else "Wrap a gymnasium env in serving_adapters.SimpleServing, or use RLlib's own runner."
    )
    raise ConfigurationError(
        f"The env is {values.brief(env)}, not an external_env.ExternalEnv. {remedy}"
    )
