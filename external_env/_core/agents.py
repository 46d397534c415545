"""The rules for many agents: who is playing, who has finished, and what an env step is."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, cast

from external_env import errors
from external_env._core.lifecycle import EpisodeTable, finish
from external_env._core.records import (
    REMEMBERED_AGENTS,
    Call,
    Ending,
    EpisodeState,
    Observations,
    Trajectory,
)
from external_env._messages import call_error, unchanged
from external_env._spaces.spaces import EVERYONE, Agent, Spaces


class AgentsEpisodeState(EpisodeState):
    """Here ``trajectories`` holds the agents that have acted and have not finished.

    An env step is a set of actions with no reward between them and at most one from each agent.
    """

    __slots__ = (
        "env_step",
        "finished",
        "incomplete_steps",
        "is_env_step_open",
        "leaving",
        "unseen",
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.leaving: dict[Agent, Ending] = {}
        """Agents that are marked as done. The next call may hold their last observations.

        A truncated agent stays here until its own comes, since the learner bootstraps from it.
        """
        self.finished: OrderedDict[Agent, Trajectory] = OrderedDict()
        self.unseen: set[Agent] = set()
        """Finished agents whose last observation has not come. A late one draws no warning."""
        self.env_step = -1
        self.is_env_step_open = False
        self.incomplete_steps: Counter[int] = Counter()
        """For each env step, how many of its actions have no next observation yet."""

    def has_finished(self, agent: Agent) -> bool:
        return agent in self.finished or agent in self.leaving or EVERYONE in self.leaving


class AgentsTable(EpisodeTable):
    """The open episodes of an env with many agents."""

    def log(self, call: Call) -> None:
        """An entry of ``call.observations`` lacks its ``output`` or its ``values`` if none came."""
        episode = cast(AgentsEpisodeState, self.get(call.name, call.episode_ids[0], "log"))
        for each in call.observations:
            has_finished = episode.has_finished(each.agent)
            if has_finished and each.output:
                problem = "the agent was marked as done, so it takes no more steps"
                remedy = "give an agent that comes back a new id, or mark it only at its end"
            elif not (has_finished or (each.output and each.values)):
                problem = "the agent is in only one of the two dicts"
                remedy = "pass an observation and an action for each agent that acts"
            else:
                continue
            text = unchanged(problem, remedy)
            raise call_error(errors.InvalidAction, call.name, episode.id, text, each.agent)
        super().log(call)

    def reward_agents(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, float],
        endings: Mapping[Agent, Ending],
        step: int | None,
    ) -> dict[Agent, Trajectory | None]:
        """Returns the trajectory that gets each reward, or ``None`` if it has no action yet.

        Agents that have finished are left out.
        """
        episode = cast(
            AgentsEpisodeState,
            self.get("log_returns", episode_id)
            if step is None
            else self._get_for_late_reward(episode_id),
        )
        found: dict[Agent, Trajectory | None] = {}
        for agent, reward in rewards.items():
            if agent not in episode.finished:
                if step is not None:
                    self._require_reachable(self._trajectory(episode, agent), step)
                found[agent] = episode.trajectories.get(agent)
            elif not episode.finished[agent].num_actions:
                found[agent] = None
            elif reward:
                text = unchanged(
                    "the agent has finished, and reward_window holds steps back only until then",
                    "mark an agent as done after its last reward",
                )
                raise call_error(errors.StepGone, "log_returns", episode_id, text, agent)
        if step is None or endings:
            episode.is_env_step_open = False
        for agent, ending in endings.items():
            if agent not in episode.finished:
                episode.leaving.setdefault(agent, ending)
        self._touch(episode)
        return found

    def _new_episode(
        self, episode_id: Hashable, training_enabled: bool, serial: int, now: float
    ) -> EpisodeState:
        return AgentsEpisodeState(episode_id, training_enabled, serial, now)

    def _find_trajectories(self, call: Call) -> None:
        episodes = {episode.id: cast(AgentsEpisodeState, episode) for episode in call.episodes}
        acting, ignored = [], []
        for each in call.observations:
            episode = episodes[each.episode_ids[0]]
            if not episode.has_finished(each.agent):
                each.trajectories = (self._trajectory(episode, each.agent),)
                acting.append(each)
            elif each.agent in episode.unseen:
                episode.unseen.remove(each.agent)
            elif each.agent in episode.finished:
                ignored.append(each)
        for episode in episodes.values():
            self._finish_agents(call, episode, may_wait=True)
        call.observations, call.ignored = acting, ignored

    def _count_actions(self, call: Call) -> None:
        by_episode: dict[Any, list[Trajectory]] = {}
        for each in call.observations:
            by_episode.setdefault(each.trajectories[0].episode, []).append(each.trajectories[0])
        for episode, acting in by_episode.items():
            acts_again = any(t.num_actions and t.env_step == episode.env_step for t in acting)
            if acts_again or not episode.is_env_step_open:
                episode.env_step += 1
                episode.is_env_step_open = True
            for trajectory in acting:
                if trajectory.num_actions:
                    _complete_step(episode, trajectory)
                episode.trajectories[trajectory.agent] = trajectory
                episode.incomplete_steps[episode.env_step] += 1
                trajectory.env_step = episode.env_step
                trajectory.num_actions += 1

    def _finish_all(self, call: Call, ending: Ending | None) -> None:
        episode = cast(AgentsEpisodeState, call.episodes[0])
        if ending is not None and episode.leaving.get(EVERYONE) is not Ending.TRUNCATED:
            episode.leaving[EVERYONE] = ending
        self._finish_agents(call, episode, may_wait=False)
        abandoned = list(episode.trajectories.values())
        call.finished = (*call.finished, *(finish(each, None, None) for each in abandoned))
        episode.finished.update(episode.trajectories)
        # The env steps of abandoned agents stay incomplete, and so were never counted.
        episode.length = max([episode.length, *(t.length for t in episode.finished.values())])
        episode.ending = episode.leaving.get(EVERYONE, Ending.TRUNCATED)
        episode.trajectories = episode.finished

    def _finish_agents(self, call: Call, episode: AgentsEpisodeState, *, may_wait: bool) -> None:
        """Ends the trajectories of the agents that have been marked as done."""
        if not episode.leaving:
            return
        everyone = episode.leaving.pop(EVERYONE, None)
        endings = dict.fromkeys(episode.trajectories, everyone) if everyone else {}
        endings |= episode.leaving
        last = {o.agent: o.values for o in call.observations if _is_about(o, episode)}
        awaited = [
            agent
            for agent, ending in endings.items()
            if ending is Ending.TRUNCATED and agent in episode.trajectories and agent not in last
        ]
        waiting = awaited[-REMEMBERED_AGENTS:] if may_wait else ()
        episode.leaving = {agent: endings.pop(agent) for agent in waiting}
        episode.leaving |= {EVERYONE: everyone} if everyone else {}
        finished = list(call.finished)
        for agent, ending in endings.items():
            trajectory = episode.finished[agent] = self._trajectory(episode, agent)
            if agent not in last:
                episode.unseen.add(agent)
            if episode.trajectories.pop(agent, None) is not None:
                _complete_step(episode, trajectory)
                finished.append(finish(trajectory, ending, last.get(agent)))
        call.finished = finished
        while len(episode.finished) > max(REMEMBERED_AGENTS, len(endings)):
            episode.unseen.discard(episode.finished.popitem(last=False)[0])

    def _trajectory(self, episode: EpisodeState, agent: Agent) -> Trajectory:
        """An agent that has not acted gets a new one, which joins the episode with its action."""
        layouts = self.spaces.layouts[self.spaces.key(agent)]
        return episode.trajectories.get(agent) or Trajectory(episode, agent, layouts)


def table_for(spaces: Spaces, **options: Any) -> EpisodeTable:
    """Returns a table for one agent or for many. ``options`` are those of ``EpisodeTable``."""
    return (AgentsTable if spaces.is_multi_agent else EpisodeTable)(spaces, **options)


def _is_about(observations: Observations, episode: EpisodeState) -> bool:
    return bool(observations.values) and episode.id in observations.episode_ids


def _complete_step(episode: AgentsEpisodeState, trajectory: Trajectory) -> None:
    episode.incomplete_steps[trajectory.env_step] -= 1
    trajectory.completes_env_step = not episode.incomplete_steps[trajectory.env_step]
    if trajectory.completes_env_step:
        del episode.incomplete_steps[trajectory.env_step]
        episode.length += 1
