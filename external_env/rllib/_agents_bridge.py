"""What differs, on the new API stack, when an episode has many agents."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env.core.records import Agent, Chunk, Exit, Summary, Turn
from external_env.rllib._agents_episode import AgentsEpisode
from external_env.rllib._bridge import unknown_policy
from external_env.rllib._module_bridge import Live, ModuleBridge


class AgentsBridge(ModuleBridge):
    def _open(self) -> Live:
        return Live(AgentsEpisode(agent_to_module_mapping_fn=self._config.policy_mapping_fn))

    def _new_chunk(self, live: Live, agent: Agent) -> SingleAgentEpisode:
        module_id, modules = live.shown.module_for(agent), self._runner.module
        if module_id not in modules:
            raise unknown_policy(agent, module_id, modules.keys())
        chunk = super()._new_chunk(live, agent)
        chunk.agent_id, chunk.module_id = agent, module_id
        chunk.multi_agent_episode_id = live.shown.id_
        return chunk

    def _show_chunk(self, live: Live, agent: Agent, chunk: SingleAgentEpisode) -> None:
        live.shown.agent_episodes[agent] = chunk

    def _set_chunk(self, live: Live, agent: Agent, chunk: SingleAgentEpisode | None) -> None:
        super()._set_chunk(live, agent, chunk)
        if chunk is None:
            live.shown.agent_episodes.pop(agent, None)
            live.shown.stepped = tuple(other for other in live.shown.stepped if other != agent)

    def _show(self, events: Sequence[Turn | Exit]) -> list[Any]:
        episodes = []
        for episode, own in itertools.groupby(events, lambda event: event.episode):
            episodes.append(self._live[episode].shown)
            episodes[-1].stepped = tuple(event.agent for event in own)
        return episodes

    def _rows(self, outputs: dict[str, Any], turns: Sequence[Turn]) -> list[dict[str, Any]]:
        places = {episode: i for i, episode in enumerate(dict.fromkeys(t.episode for t in turns))}
        rows = []
        for turn in turns:
            by_agent = {name: column[places[turn.episode]] for name, column in outputs.items()}
            rows.append({n: each[turn.agent] for n, each in by_agent.items() if turn.agent in each})
        return rows

    def _module_of(self, chunk: SingleAgentEpisode) -> Any:
        return self._runner.module[chunk.module_id]

    def _note_env_step(self, live: Live) -> None:
        live.shown.env_t += 1

    def _assemble(
        self, live: Live, parts: dict[Agent, Any], length: int, summary: Summary | None = None
    ) -> Any:
        episode = live.shown.part(parts, live.shown.env_t_started, length)
        live.shown.env_t_started += length
        if summary is not None:
            self._mark_ended(episode, summary)
            # The metrics are about agents whose steps have gone before, too.
            episode._agent_to_module_mapping |= live.shown._agent_to_module_mapping
        return episode

    def _log_metrics(self, chunks: list[Chunk], episodes: list[Any]) -> None:
        for chunk, episode in zip(chunks, episodes, strict=True):
            agents = [step.agent for step in chunk.steps]
            self._runner._increase_sampled_metrics(chunk.length, agents, episode)
            if (summary := chunk.summary) is None:
                continue
            by_module: dict[str, float] = defaultdict(float)
            for agent, tally in summary.agents.items():
                by_module[episode.module_for(agent)] += tally.total_reward
            self._runner._log_episode_metrics(
                summary.length,
                summary.total_reward,
                summary.seconds,
                {str(agent): tally.total_reward for agent, tally in summary.agents.items()},
                dict(by_module),
                {str(agent): tally.length for agent, tally in summary.agents.items()},
            )
        if not chunks:  # Algorithms read the step count even then.
            self._runner._increase_sampled_metrics(0, [], AgentsEpisode())
