"""What differs, on the new API stack, when an episode has many agents."""

from collections.abc import Sequence
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env._core.records import EpisodeState, Event
from external_env._spaces.spaces import Agent
from external_env.rllib.runners.actions import unknown_policy
from external_env.rllib.runners.formats import Formats
from external_env.rllib.runners.new_stack.connectors import ConnectorPolicy, LiveEpisode
from external_env.rllib.runners.new_stack.multi_agent_episode import AgentsEpisode


class AgentsConnectorPolicy(ConnectorPolicy):
    def _open(self) -> LiveEpisode:
        return LiveEpisode(AgentsEpisode(agent_to_module_mapping_fn=self._config.policy_mapping_fn))

    def _new_chunk(self, live: LiveEpisode, agent: Agent, formats: Formats) -> SingleAgentEpisode:
        module_id, modules = live.shown.module_for(agent), self._runner.module
        if module_id not in modules:
            raise unknown_policy(agent, module_id, modules.keys())
        chunk = super()._new_chunk(live, agent, formats)
        chunk.agent_id, chunk.module_id = agent, module_id
        chunk.multi_agent_episode_id = live.shown.id_
        return chunk

    def _show_chunk(self, live: LiveEpisode, agent: Agent, chunk: SingleAgentEpisode) -> None:
        live.shown.agent_episodes[agent] = chunk

    def _set_chunk(self, live: LiveEpisode, agent: Agent, chunk: SingleAgentEpisode | None) -> None:
        super()._set_chunk(live, agent, chunk)
        if chunk is None:
            live.shown.agent_episodes.pop(agent, None)
            live.shown.stepped = tuple(other for other in live.shown.stepped if other != agent)
            live.shown.forget_a_policy(live.tracks)

    def _show(self, events: Sequence[Event]) -> list[Any]:
        agents: dict[EpisodeState, list[Agent]] = {}
        for event in events:
            agents.setdefault(event.trajectory.episode, []).append(event.trajectory.agent)
        for episode, own in agents.items():
            self._live[episode].shown.stepped = tuple(own)
        return [self._live[episode].shown for episode in agents]

    def _by_module(self, outputs: dict[str, Any]) -> list[dict[str, Any]]:
        return list(outputs.values())

    def _rows(self, outputs: dict[str, Any], events: Sequence[Event]) -> list[dict[str, Any]]:
        episodes = dict.fromkeys(event.trajectory.episode for event in events)
        places, rows = {episode: i for i, episode in enumerate(episodes)}, []
        for event in events:
            agent, place = event.trajectory.agent, places[event.trajectory.episode]
            by_agent = {name: column[place] for name, column in outputs.items()}
            rows.append({name: each[agent] for name, each in by_agent.items() if agent in each})
        return rows

    def _module_of(self, chunk: SingleAgentEpisode) -> Any:
        return self._runner.module[chunk.module_id]

    def _note_env_step(self, live: LiveEpisode) -> None:
        live.shown.env_t += 1

    def _assemble(
        self, live: LiveEpisode, chunks: dict[Agent, Any], length: int, ended: EpisodeState | None
    ) -> Any:
        return live.shown.next_part(chunks, length, ended)
