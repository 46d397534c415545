"""RLlib's multi-agent episode, put together from each agent's own."""

from collections.abc import Collection
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from external_env._core.records import REMEMBERED_AGENTS, Ending, EpisodeState
from external_env.rllib import _compat, internals


class AgentsEpisode(MultiAgentEpisode):
    """RLlib's class lays the agents on one time line, which a loop that calls in does not have.

    Here an index into observations, actions and the rest counts each agent's own steps.
    """

    stepped: tuple[Any, ...] = ()
    """The agents that the connectors are being run for."""

    def get_agents_that_stepped(self) -> Any:
        return dict.fromkeys(self.stepped or self.agent_episodes).keys()  # A set, in order.

    def get_agents_to_act(self) -> set[Any]:
        return {a for a in self.get_agents_that_stepped() if not self.agent_episodes[a].is_done}

    def part(self, chunks: dict[Any, Any], start: int, length: int) -> "AgentsEpisode":
        """A piece of this episode, of ``length`` env steps."""
        part = AgentsEpisode(
            self.id_,
            agent_module_ids={agent: chunk.module_id for agent, chunk in chunks.items()},
            agent_t_started={agent: chunk.t_started for agent, chunk in chunks.items()},
            agent_to_module_mapping_fn=self.agent_to_module_mapping_fn,
            env_t_started=start,
        )
        part.env_t, part.agent_episodes = start + length, chunks
        for agent, chunk in chunks.items():  # Replay buffers look every step up in this.
            part.env_t_to_agent_t[agent] = InfiniteLookbackBuffer(
                list(range(chunk.t_started, chunk.t + 1))
            )
        internals.copy_identity(self, part)
        return part

    def next_part(
        self, chunks: dict[Any, Any], length: int, ended: EpisodeState | None
    ) -> "AgentsEpisode":
        """Returns the piece that follows the last one."""
        part = self.part(chunks, self.env_t_started, length)
        self.env_t_started += length
        if ended is not None:
            part.end_as(ended, self)
        return part

    def end_as(self, ended: EpisodeState, whole: "AgentsEpisode") -> None:
        mark_ended(self, ended)
        # The metrics are also about agents whose steps have gone before.
        internals.modules_by_agent(self).update(internals.modules_by_agent(whole))

    def forget_a_policy(self, playing: Collection[Any]) -> None:
        """Forgets that of the earliest agent to have left, if too many have."""
        modules = internals.modules_by_agent(self)
        if len(modules) > len(playing) + REMEMBERED_AGENTS:
            del modules[next(agent for agent in modules if agent not in playing)]

    def slice(self, slice_: slice, *, len_lookback_buffer: int | None = None) -> "AgentsEpisode":
        """Gives the piece its share of each agent's steps. Several learners split batches so."""
        start, stop, _ = slice_.indices(len(self))
        chunks = {}
        for agent, whole in self.agent_episodes.items():
            first, last = (i * len(whole) // max(len(self), 1) for i in (start, stop))
            if first < last:
                chunks[agent] = whole.slice(
                    slice(first, last), len_lookback_buffer=len_lookback_buffer
                )
                internals.copy_identity(whole, chunks[agent])
        part = self.part(chunks, self.env_t_started + start, stop - start)
        if stop == len(self):
            part.is_terminated, part.is_truncated = self.is_terminated, self.is_truncated
        return part

    def concat_episode(self, other: "AgentsEpisode") -> None:
        super().concat_episode(other)
        _compat.renumber_joined_steps(self, other)

    def _get(
        self, *, indices: Any, agent_ids: Any = None, env_steps: bool = True, **how: Any
    ) -> Any:
        if env_steps and agent_ids is None and indices == -1:
            agent_ids = list(self.get_agents_that_stepped())
        return super()._get(indices=indices, agent_ids=agent_ids, env_steps=False, **how)


def mark_ended(shown: Any, episode: EpisodeState) -> None:
    shown.is_terminated = episode.ending is Ending.TERMINATED
    shown.is_truncated = episode.ending is Ending.TRUNCATED
