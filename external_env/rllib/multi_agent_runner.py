"""The runner for many agents on RLlib's new API stack."""

from collections import Counter, defaultdict
from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.utils.metrics import NUM_AGENT_STEPS_SAMPLED, NUM_MODULE_STEPS_SAMPLED

from external_env._core.records import REMEMBERED_AGENTS, EpisodePart, EpisodeState
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env.errors import ConfigurationError
from external_env.rllib import _compat, internals
from external_env.rllib.env_runner import Serving, VectorView
from external_env.rllib.runners.new_stack import direct
from external_env.rllib.runners.new_stack.multi_agent import AgentsConnectorPolicy
from external_env.rllib.runners.new_stack.multi_agent_episode import AgentsEpisode
from external_env.rllib.runners.policy import RunnerPolicy
from external_env.rllib.runners.sampling import Sampling

_ANY_AGENT = "any agent"


class ExternalMultiAgentEnvRunner(Serving, MultiAgentEnvRunner):
    """``ExternalEnvRunner`` for an ``ExternalMultiAgentEnv``.

    The env is ``runner.env.envs[0]``. The config names the policies, in ``multi_agent(...)``.
    """

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        if not config.is_multi_agent:
            raise ConfigurationError(
                "On the new API stack, many agents need named policies. Add "
                'multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared").'
            )
        self._reported_agents: set[Agent] = set()
        super().__init__(config=config, **kwargs)
        if self._sampling is not None and self._sampling.spaces.takes_any_agent:
            internals.admit_any_agent(internals.env_to_module(self))
            internals.admit_any_agent(internals.module_to_env(self))

    def _make_policy(self, sampling: Sampling) -> RunnerPolicy:
        is_direct = direct.can_serve(self, sampling)
        kind = direct.AgentsDirectModules if is_direct else AgentsConnectorPolicy
        return kind(self, sampling, self._exploration)

    def _log_metrics(
        self, parts: list[EpisodePart], episodes: list[Any], ended: list[EpisodePart]
    ) -> None:
        by_agent, by_module, counted = Counter[str](), Counter[str](), set(ended)
        for part, episode in zip(parts, episodes, strict=True):
            internals.log_steps(self, part.length, [], episode)
            for agent, chunk in episode.agent_episodes.items():
                by_module[chunk.module_id] += len(chunk)
                if self._is_reported(agent):
                    by_agent[str(agent)] += len(chunk)
            if part in counted:
                self._log_episode(part.episode, episode)
        if not parts:  # Algorithms read the step count even then.
            internals.log_steps(self, 0, [], AgentsEpisode())
        # RLlib's own method would log these step by step.
        for key, counts in (
            (NUM_AGENT_STEPS_SAMPLED, by_agent),
            (NUM_MODULE_STEPS_SAMPLED, by_module),
        ):
            for name, count in counts.items():
                _compat.log_count(self.metrics, (key, name), count)
                _compat.log_lifetime_count(self.metrics, (f"{key}_lifetime", name), count)

    def _log_episode(self, ended: EpisodeState, episode: AgentsEpisode) -> None:
        returns = ended.returns_by_agent()
        by_module: dict[str, float] = defaultdict(float)
        for agent, total in returns.items():
            by_module[episode.module_for(agent)] += total
        reported = list(filter(self._is_reported, returns))
        lengths = {agent: each.length for agent, each in ended.trajectories.items()}
        internals.log_episode(
            self,
            ended.length,
            ended.total_reward,
            ended.seconds,
            {str(agent): returns[agent] for agent in reported},
            dict(by_module),
            {str(agent): lengths.get(agent, 0) for agent in reported},
        )

    def _is_reported(self, agent: Agent) -> bool:
        """RLlib keeps every key of its metrics for ever, so only the first agents get their own."""
        if len(self._reported_agents) < REMEMBERED_AGENTS:
            self._reported_agents.add(agent)
        return agent in self._reported_agents

    def _view(self, sampling: Sampling) -> VectorView:
        pairs = sampling.agent_spaces()
        by_agent: Any = _AnyAgent if sampling.spaces.takes_any_agent else gym.spaces.Dict
        names = {agent: _ANY_AGENT if agent is ONLY_AGENT else agent for agent in pairs}
        spaces = [by_agent([(names[a], pair[i]) for a, pair in pairs.items()]) for i in (0, 1)]
        return _AgentsView(sampling.env, *spaces)


class _AgentsView(VectorView):
    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(env, observation_space, action_space)
        # RLlib reads the spaces from here, and must find them by agent and on the policy's scale.
        self.unwrapped = self


class _AnyAgent(gym.spaces.Dict):
    """Spaces by agent, for agents that are not known beforehand."""

    def __getitem__(self, agent: Any) -> gym.Space[Any]:
        return self.spaces[_ANY_AGENT]
