"""Runs a runner's policy on the caller's thread, without sampling an env."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput, Trajectory
from external_env._inference.actor import POLICY_LOGP
from external_env._spaces.layout import Batch, Value, join
from external_env._spaces.spaces import ONLY_AGENT, Agent
from external_env._spaces.validation import Validator
from external_env.rllib.runners.new_stack.direct import DirectPolicy
from external_env.rllib.runners.sampling import sampling_of


class Player:
    """Plays one agent. Each episode has its own state in recurrent modules and connectors."""

    def __init__(self, runner: Any, agent: Agent = ONLY_AGENT) -> None:
        sampling = sampling_of(runner)
        self._policy, self._layouts = (
            sampling.policy,
            sampling.spaces.layouts[sampling.spaces.key(agent)],
        )
        self._agent = agent
        self._scale = sampling.formats[self._layouts].action
        self._validator = Validator(self._layouts.observation)
        self._is_greedy = _has_no_distribution(runner.config)
        self._policy.prepare()

    @classmethod
    def for_scoring(cls, make_runner: Callable[..., Any]) -> "Player":
        """``make_runner`` takes ``explore``."""
        runner = make_runner(explore=True)
        return cls(make_runner(explore=False) if _has_no_distribution(runner.config) else runner)

    def begin(self) -> Trajectory:
        """Returns a new episode. It is untrained, so it moves no filter and no schedule on."""
        trajectory = Trajectory(EpisodeState(None, False, 0, 0.0), self._agent, self._layouts)
        trajectory.episode.trajectories[self._agent] = trajectory
        trajectory.rewards = [0.0]
        return trajectory

    def act(self, trajectory: Trajectory, observation: Value) -> Value:
        output = self.step(trajectory, self._validator.check(observation, []))
        return self._layouts.action.value(output.actions)

    def step(self, trajectory: Trajectory, observation: Batch) -> PolicyOutput:
        event = _event(trajectory, observation)
        output = self._choose([event])
        self._commit([event])
        return output

    def reward(self, trajectory: Trajectory, reward: float) -> None:
        trajectory.rewards[0] += reward

    def end(self, trajectory: Trajectory) -> None:
        self._policy.forget(trajectory.episode)

    def logps(self, episodes: Sequence[Any]) -> list[np.ndarray]:
        """Returns the log-probability of each recorded action, or its density on the env's scale.

        A policy without a distribution, such as DQN's, is taken to be greedy.
        """
        observations = [self._layouts.observation.split(each.observations) for each in episodes]
        actions = [self._layouts.action.split(each.drawn_actions) for each in episodes]
        lengths = [len(episode.rewards) for episode in episodes]
        if isinstance(self._policy, DirectPolicy):
            logps = self._score_at_once(self._policy, join(observations), join(actions))
            return np.split(logps, np.cumsum(lengths)[:-1])
        trajectories, results = [self.begin() for _ in episodes], [np.empty(n) for n in lengths]
        for t in range(max(lengths)):
            going = [i for i, length in enumerate(lengths) if t < length]
            events = [_event(trajectories[i], _row(observations[i], t)) for i in going]
            logps = self._score(events, [_row(actions[i], t) for i in going])
            for i, logp in zip(going, logps, strict=True):
                results[i][t] = logp
                self.reward(trajectories[i], float(episodes[i].rewards[t]))
        for trajectory in trajectories:
            self.end(trajectory)
        return results

    def _score_at_once(
        self, policy: DirectPolicy, observations: Batch, actions: Batch
    ) -> np.ndarray:
        inputs = policy.inputs(observations)
        if self._is_greedy:
            return _logp_if_equal(policy.actor.act(inputs, [])[0].actions, actions)
        return policy.actor.score(inputs, [], actions)[0][POLICY_LOGP] - self._scale.log_unsquash

    def _score(self, events: list[Event], actions: list[Batch]) -> np.ndarray:
        if self._is_greedy:
            logps = _logp_if_equal(self._choose(events).actions, join(actions))
            self._policy.rollback(events)
        pairs = zip(events, actions, strict=True)
        events = [dataclasses.replace(event, logged=PolicyOutput(own)) for event, own in pairs]
        self._policy.observe(events)
        if not self._is_greedy:
            logps = (
                np.array(list(map(self._policy.proposed_logp, events))) - self._scale.log_unsquash
            )
        self._commit(events)
        return logps

    def _choose(self, events: list[Event]) -> PolicyOutput:
        values = join([event.observation for event in events if event.observation])
        trajectories = [event.trajectory for event in events]
        request = Observations(
            (), self._layouts, values, self._agent, trajectories=trajectories, events=events
        )
        output: PolicyOutput = self._policy.compute_actions([request])[0]
        return output

    def _commit(self, events: list[Event]) -> None:
        for event in events:
            event.trajectory.num_actions += 1
            event.trajectory.rewards[0] = 0.0
        self._policy.commit(events, None)


def _has_no_distribution(config: Any) -> bool:
    return isinstance(config, DQNConfig) and not isinstance(config, SACConfig)


def _event(trajectory: Trajectory, observation: Batch) -> Event:
    return Event(trajectory, trajectory.num_actions, observation, trajectory.rewards[0], {})


def _row(batch: Batch, t: int) -> Batch:
    return [leaf[t : t + 1] for leaf in batch]


def _logp_if_equal(best: Batch, actions: Batch) -> np.ndarray:
    return np.where(best[0] == actions[0], 0.0, -np.inf)
