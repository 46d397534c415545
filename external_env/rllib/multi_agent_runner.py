"""The runner for many agents on RLlib's new API stack."""

from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

from external_env.core.records import ONLY_AGENT
from external_env.errors import ConfigurationError
from external_env.rllib import _compat
from external_env.rllib._agents_bridge import AgentsBridge
from external_env.rllib._module_bridge import ModuleBridge
from external_env.rllib.env_runner import Serving, VectorView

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
        super().__init__(config=config, **kwargs)
        if self._bridge is not None and self._bridge.spaces.takes_any_agent:
            _compat.admit_any_agent(self._env_to_module)
            _compat.admit_any_agent(self._module_to_env)

    def _connect(self, env: object) -> tuple[ModuleBridge, VectorView]:
        bridge = AgentsBridge(env, self)
        pairs = bridge.agent_spaces()
        by_agent: Any = _AnyAgent if bridge.spaces.takes_any_agent else gym.spaces.Dict
        names = {agent: _ANY_AGENT if agent is ONLY_AGENT else agent for agent in pairs}
        spaces = [by_agent([(names[a], pair[i]) for a, pair in pairs.items()]) for i in (0, 1)]
        return bridge, _AgentsView(env, *spaces)


class _AgentsView(VectorView):
    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(env, observation_space, action_space)
        # RLlib reads the spaces from here, and must find them by agent and on the policy's scale.
        self.unwrapped = self


class _AnyAgent(gym.spaces.Dict):
    """Spaces by agent, for agents that are not known beforehand."""

    def __getitem__(self, agent: Any) -> gym.Space[Any]:
        return self.spaces[_ANY_AGENT]
