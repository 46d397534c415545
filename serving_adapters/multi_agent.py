"""Many agents, from an RLlib ``MultiAgentEnv`` or a PettingZoo env of either kind."""

from collections.abc import Mapping
from typing import Any

from external_env import ConfigurationError, ExternalMultiAgentEnv


class MultiAgentServing(ExternalMultiAgentEnv):
    """The policies choose every action. ``options`` go to ``ExternalMultiAgentEnv``."""

    def __init__(self, env: Any, *, seed: int | None = None, **options: Any) -> None:
        agents = list(getattr(env, "possible_agents", None) or getattr(env, "agents", ()))
        if callable(env.action_space):  # PettingZoo
            spaces = [
                {a: of(a) for a in agents} for of in (env.action_space, env.observation_space)
            ]
        elif agents:
            getters = env.get_action_space, env.get_observation_space
            spaces = [{agent: of(agent) for agent in agents} for of in getters]
        elif hasattr(env, "get_action_space"):
            spaces = [env.action_space, env.observation_space]
        else:
            raise ConfigurationError(
                f"{env} is neither a MultiAgentEnv nor a PettingZoo env. Use SimpleServing."
            )
        super().__init__(spaces[0], spaces[1], **options)
        self.env = env
        self._seed = seed

    def run(self) -> None:
        play = self._play_in_turns if hasattr(self.env, "agent_iter") else self._play_at_once
        play(self._seed)
        while True:
            play(None)

    def _play_at_once(self, seed: int | None) -> None:
        observations, _ = self.env.reset(seed=seed)
        episode = self.start_episode()
        while True:
            actions = self.get_action(episode, observations)
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            self._report(episode, rewards, infos, terminated, truncated)
            is_pettingzoo = callable(self.env.action_space)
            if (
                terminated.get("__all__")
                or truncated.get("__all__")
                or (is_pettingzoo and not self.env.agents)
            ):
                was_cut = any(truncated.values()) and not terminated.get("__all__")
                self.end_episode(episode, observations, truncated=was_cut)
                return

    def _play_in_turns(self, seed: int | None) -> None:
        env, was_cut = self.env, False
        env.reset(seed=seed)
        episode = self.start_episode()
        for agent in env.agent_iter():
            if env.terminations[agent] or env.truncations[agent]:
                env.step(None)
                continue
            env.step(self.get_action(episode, {agent: env.observe(agent)})[agent])
            infos = {agent: env.infos[agent]}
            self._report(episode, env.rewards, infos, env.terminations, env.truncations)
            finished = [a for a in env.agents if env.terminations[a] or env.truncations[a]]
            # Their last observations. They get no action, so this does not wait.
            self.get_action(episode, {a: env.observe(a) for a in finished})
            was_cut = any(env.truncations.values())
        self.end_episode(episode, {}, truncated=was_cut)

    def _report(
        self,
        episode: str,
        rewards: Mapping[Any, float],
        infos: Mapping[Any, Any],
        terminated: Mapping[Any, bool],
        truncated: Mapping[Any, bool],
    ) -> None:
        # Envs put other things into their infos too, and a true end outranks a time limit.
        infos = {key: info for key, info in infos.items() if key in rewards or key == "__common__"}
        cut = {agent: flag and not terminated.get(agent) for agent, flag in truncated.items()}
        self.log_returns(episode, rewards, infos, terminated, truncated_dict=cut)

    def close(self) -> None:
        super().close()
        self.env.close()
