"""Asks a policy without a collector, and keeps its memory in step as a ``Sampler`` would."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from external_env._core.policy import BasePolicy
from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput, Trajectory
from external_env._spaces.layout import Batch, join
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts

Ask = Callable[[Observations], Batch]


def choose(policy: BasePolicy, requests: Sequence[Observations]) -> list[PolicyOutput]:
    """Returns actions that are sure to be executed. If it raises, no memory has changed."""
    if not policy.is_stateful:
        return policy.compute_actions(requests)
    events = _add_events(requests)
    try:
        outputs = policy.compute_actions(requests)
    except BaseException:
        policy.rollback(events)
        raise
    policy.commit(events, None)
    return outputs


class Player:
    """Plays any number of episodes, by ids of the caller's. One thread at a time may use it."""

    def __init__(self, policy: BasePolicy) -> None:
        self._policy = policy
        self._episodes: dict[Hashable, EpisodeState] = {}

    def act(self, episode_id: Hashable, requests: Sequence[Observations]) -> list[PolicyOutput]:
        """Takes one row for each agent that acts."""
        if not self._policy.is_stateful:
            return self._policy.compute_actions(requests)
        episode = self._episodes.setdefault(episode_id, _new_episode())
        for each in requests:
            each.trajectories = [_trajectory(episode, each.agent, each.layouts)]
        outputs = choose(self._policy, requests)
        for each in requests:
            _count_step(each.trajectories[0], 0.0)
        return outputs

    def reward(self, episode_id: Hashable, reward: float) -> None:
        """Hears what the only agent's last action has earned, which some networks take in."""
        if episode := self._episodes.get(episode_id):
            episode.trajectories[ONLY_AGENT].rewards[-1] += reward

    def end(self, episode_id: Hashable) -> None:
        if episode := self._episodes.pop(episode_id, None):
            self._policy.forget(episode)


class Played(NamedTuple):
    """One agent's episode as somebody else played it."""

    observations: Batch
    actions: Batch
    rewards: np.ndarray


def follow(
    policy: BasePolicy,
    layouts: Layouts,
    episodes: Sequence[Played],
    ask: Ask,
    asked: Batch | None = None,
    agent: Agent = ONLY_AGENT,
) -> Batch:
    """Asks the policy about every step, with its memory of what really happened before that.

    Args:
        ask: Takes some steps as a request, and returns arrays with a row for each.
        asked: An action for each step, for the request's output. By default the one that was taken.

    Returns:
        Those rows, episode after episode.
    """
    seen, taken = join([e.observations for e in episodes]), join([e.actions for e in episodes])
    output = PolicyOutput(asked or taken)
    if not policy.is_stateful:
        return ask(Observations((), layouts, seen, agent, output))
    lengths = np.array([len(each.rewards) for each in episodes])
    trajectories = [_trajectory(_new_episode(), agent, layouts) for _ in episodes]
    answers, places = [], []
    for t in range(lengths.max()):
        going = np.flatnonzero(t < lengths)
        places.append(rows := (lengths.cumsum() - lengths)[going] + t)
        request = Observations((), layouts, [leaf[rows] for leaf in seen], agent)
        request.trajectories = [trajectories[i] for i in going]
        request.output = PolicyOutput([leaf[rows] for leaf in output.actions])
        events = _add_events([request])
        answers.append(ask(request))
        policy.rollback(events)
        request.output = PolicyOutput([leaf[rows] for leaf in taken])
        policy.observe(events := as_logged(request))
        policy.commit(events, None)
        for number in going.tolist():
            _count_step(trajectories[number], float(episodes[number].rewards[t]))
    for trajectory in trajectories:
        policy.forget(trajectory.episode)
    return [leaf[np.concatenate(places).argsort()] for leaf in join(answers)]


def as_logged(request: Observations) -> list[Event]:
    """Returns a request's events, with the actions of its output as the caller's own."""
    assert request.output is not None
    return [replace(e, logged=request.output.rows(i, i + 1)) for i, e in enumerate(request.events)]


def _new_episode() -> EpisodeState:
    """It is not trained on, so it moves no filter and no schedule on."""
    return EpisodeState(None, False, 0, 0.0)


def _trajectory(episode: EpisodeState, agent: Agent, layouts: Layouts) -> Trajectory:
    if agent not in episode.trajectories:
        episode.trajectories[agent] = Trajectory(episode, agent, layouts)
    return episode.trajectories[agent]


def _count_step(trajectory: Trajectory, reward: float) -> None:
    trajectory.num_actions += 1
    trajectory.rewards = [reward]


def _add_events(requests: Sequence[Observations]) -> list[Event]:
    for each in requests:
        each.events = [
            Event(own, own.num_actions, [v[i : i + 1] for v in each.values], sum(own.rewards), {})
            for i, own in enumerate(each.trajectories)
        ]
    return [event for each in requests for event in each.events]
