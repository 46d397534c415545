"""A real RLlib runner of either API stack round one env, with its samples as plain steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import mock_envs
from external_env import rllib
from external_env._spaces.spaces import Spaces
from external_env.env import ExternalEnv, has_many_agents, state_of
from external_env.errors import ConfigurationError, ServingFinished
from external_env.rllib import (
    ExternalEnvRunner,
    ExternalMultiAgentEnvRunner,
    PGConfig,
)
from external_env.rllib.runners.actions import ACTION_LOGGED, BEHAVIOR_LOGP

_POLICIES = {
    "random": {"new": mock_envs.MockRLModule, "old": mock_envs.MockPolicy},
    "scripted": {"new": mock_envs.ScriptedRLModule, "old": mock_envs.ScriptedPolicy},
    "bad": {"new": mock_envs.BadRLModule, "old": mock_envs.BadPolicy},
}


@dataclass(frozen=True)
class SampledStep:
    """One row of training data, the same on both API stacks."""

    episode: str | int
    """RLlib's id, not the caller's."""
    t: int
    observation: Any
    action: Any
    """On the policy's scale: a bounded Box runs from -1 to 1."""
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
    info: dict[Any, Any]
    logged: bool
    behavior_logp: float | None
    """The chooser's own log-probability; ``None`` if unknown."""
    action_logp: float | None
    """The policy's log-probability; ``None`` if it gives none."""
    agent: Any = None
    """``None`` unless the env has many. ``t`` counts this agent's steps."""


class Rig:
    """Samples an env with a mock policy. It needs no running Ray. Use it in a ``with`` block.

    Args:
        env: The rig closes it. Each listed agent gets a policy of its own, named after it.
        stack: ``"new"`` or ``"old"``.
        policy: ``"random"``, ``"scripted"`` or ``"bad"`` from ``mock_envs``, or a class of yours.
        configure: Changes the ``AlgorithmConfig`` in place, before the runner is built.
    """

    def __init__(
        self,
        env: ExternalEnv,
        stack: str = "new",
        *,
        policy: str | type = "random",
        batch_mode: str = "truncate_episodes",
        fragment_length: int = 40,
        seed: int = 0,
        configure: Callable[[AlgorithmConfig], object] | None = None,
    ) -> None:
        if stack not in ("new", "old"):
            raise ConfigurationError(f"stack is {stack!r}. Choose 'new' or 'old'.")
        if isinstance(policy, str) and policy not in _POLICIES:
            raise ConfigurationError(f"policy is {policy!r}. Choose from {list(_POLICIES)}.")
        policy_class = _POLICIES[policy][stack] if isinstance(policy, str) else policy
        config = mock_config(stack, policy_class).debugging(seed=seed)
        config.env_runners(batch_mode=batch_mode, rollout_fragment_length=fragment_length)
        is_multi_agent = has_many_agents(env)
        if is_multi_agent:
            _give_policies(config, state_of(env).spaces)
        if configure is not None:
            configure(config)
        self.env = env
        self._agents: dict[tuple[int, int], Any] = {}
        runner_class: Any = ExternalMultiAgentEnvRunner if is_multi_agent else ExternalEnvRunner
        if stack == "old":
            runner_class = rllib.ExternalRolloutWorker
            if is_multi_agent:
                config.policy_mapping_fn = _noting(config.policy_mapping_fn, self._agents)
        self.runner = build_quickly(
            runner_class,
            config=config,
            env_creator=lambda _: env,
            default_policy_class=policy_class,
        )

    def sample(self) -> list[SampledStep]:
        """One batch. Raises what the runner's ``sample()`` raises."""
        return sampled_steps(self.runner.sample(), self._agents)

    def sample_all(self) -> list[list[SampledStep]]:
        """Every batch, of an env whose ``run()`` returns or that gets closed."""
        batches = []
        while True:
            try:
                batches.append(self.sample())
            except ServingFinished:
                return batches

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.stop()


def build_quickly(build: Callable[..., Any], **arguments: Any) -> Any:
    """On a new thread: each connector inspects its whole call stack, which is slow under pytest."""
    thread = ThreadPoolExecutor(1)
    built = thread.submit(build, **arguments)
    try:
        return built.result()
    finally:
        thread.shutdown(wait=built.done())  # A test's time limit must be able to end the wait.


def mock_config(stack: str, policy_class: type) -> AlgorithmConfig:
    """A config for a mock policy, that leaves nested values nested on the old stack too."""
    new = stack == "new"
    config = PGConfig()
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    if new:
        return config.rl_module(rl_module_spec=RLModuleSpec(module_class=policy_class))
    return config.experimental(_disable_preprocessor_api=True, _disable_action_flattening=True)


def _give_policies(config: AlgorithmConfig, spaces: Spaces) -> None:
    config.multi_agent(
        policies={f"of_{key}" for key in spaces.pairs},
        policy_mapping_fn=lambda agent, *_, **__: f"of_{spaces.key(agent)}",
    )


def _noting(map_to_policy: Callable[..., str], agents: dict[tuple[int, int], Any]) -> Any:
    """The old stack's batches hold only a number for each agent."""

    def note_and_map(agent: Any, episode: Any, **more: Any) -> str:
        if episode is not None:
            agents[episode.episode_id, episode.agent_index(agent)] = agent
        return map_to_policy(agent, episode, **more)

    return note_and_map


def sampled_steps(sample: Any, agents: Mapping[Any, Any] | None = None) -> list[SampledStep]:
    """Reads what a runner of either stack returns, RLlib's own runners included."""
    if not isinstance(sample, list):
        batches = sample.as_multi_agent().policy_batches.values()
        return [step for batch in batches for step in _steps_of_batch(batch, agents or {})]
    chunks = [c for e in sample for c in getattr(e, "agent_episodes", {None: e}).values()]
    return [step for chunk in chunks for step in _steps_of_episode(chunk)]


def _steps_of_episode(episode: Any) -> Iterator[SampledStep]:
    for i in range(len(episode)):
        is_last = i == len(episode) - 1
        yield SampledStep(
            episode.multi_agent_episode_id or episode.id_,
            episode.t_started + i,
            episode.get_observations(i),
            episode.get_actions(i),
            float(episode.get_rewards(i)),
            episode.get_observations(i + 1),
            is_last and bool(episode.is_terminated),
            is_last and bool(episode.is_truncated),
            episode.get_infos(i + 1),
            *_choice({name: column[i] for name, column in episode.extra_model_outputs.items()}),
            episode.agent_id,
        )


def _steps_of_batch(batch: Any, agents: Mapping[Any, Any]) -> Iterator[SampledStep]:
    # A recurrent policy's batch has these once for each sequence, not for each step.
    left_out = "infos", "seq_lens", "state_in"
    columns = {name: batch[name] for name in batch if not name.startswith(left_out)}
    for i in range(batch.count):
        row = tree.map_structure(lambda column, i=i: column[i], columns)
        yield SampledStep(
            int(row["eps_id"]),
            int(row["t"]),
            row["obs"],
            row["actions"],
            float(row["rewards"]),
            row.get("new_obs"),
            bool(row["terminateds"]),
            bool(row["truncateds"]),
            batch["infos"][i],
            *_choice(row),
            agents.get((row["eps_id"], row.get("agent_index"))),
        )


def _choice(row: dict[str, Any]) -> tuple[bool, float | None, float | None]:
    names = BEHAVIOR_LOGP, "action_logp"
    behavior, policy = (float(np.sum(row.get(name, math.nan))) for name in names)
    return (
        bool(row.get(ACTION_LOGGED, False)),
        None if math.isnan(behavior) else behavior,
        None if math.isnan(policy) else policy,
    )
