"""Puts questions to a runner's policy directly, on the caller's thread and with no sampling."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.dqn import DQNConfig

from external_env.core import values
from external_env.core.intake import Call
from external_env.core.play import Play, Returns
from external_env.core.records import ONLY_AGENT, Choice, Chooser, Episode, Turn
from external_env.rllib._fast_path import FastPath

_CALL = Call("", None)


class Player:
    """For one agent. Each episode has its own state in recurrent modules and connectors."""

    def __init__(self, runner: Any) -> None:
        self._bridge = bridge = runner._bridge
        self._runner = runner
        bridge.explores = runner.config.explore
        self._consumer = bridge._consumer()
        self._read = values.reader(bridge.env.observation_space, "observation")
        # Schedules of the old stack run on a count that acting raises.
        self._policy = runner.get_policy() if hasattr(runner, "policy_map") else None
        self._timestep = self._policy and self._policy.global_timestep

    @classmethod
    def for_scoring(cls, make_runner: Callable[..., Any]) -> "Player":
        """``make_runner`` takes ``explore``."""
        runner = make_runner(explore=True)
        return cls(make_runner(explore=False) if isinstance(runner.config, DQNConfig) else runner)

    def begin(self) -> Play:
        if self._policy is not None:
            self._policy.global_timestep = self._timestep
        return Play(Episode(None, training_enabled=False), 0.0, 0)

    def act(self, play: Play, observation: Any) -> Any:
        turns = play.observe({ONLY_AGENT: self._read(observation, [])})
        (choice,) = self._consumer.decide(turns)
        self._confirm([play], turns, [choice])
        return values.copy(choice.action)

    def reward(self, play: Play, reward: float) -> None:
        play.reward(_CALL, Returns({ONLY_AGENT: (reward, {})}, {}))

    def end(self, play: Play) -> None:
        events = play.abandon(0.0)
        if events:
            self._consumer.confirm(events)

    def logps(self, episodes: Sequence[Any]) -> list[np.ndarray]:
        """For recorded episodes, each action's log-probability, or log-density on the env's scale.

        A policy without a distribution, such as DQN's, is taken to be greedy.
        """
        lengths = [len(episode.rewards) for episode in episodes]
        if isinstance(self._consumer, FastPath):
            observations = np.concatenate([each.observations for each in episodes])
            actions = np.concatenate([each.drawn_actions for each in episodes])
            logps = (
                self._consumer.logps(observations, actions)[2] - self._bridge.scale().log_stretch
            )
            return np.split(logps, np.cumsum(lengths)[:-1])
        plays, results = [self.begin() for _ in episodes], [np.empty(n) for n in lengths]
        for t in range(max(lengths)):
            going = [i for i, length in enumerate(lengths) if t < length]
            rows = [
                tree.map_structure(
                    lambda column, t=t: column[t],
                    (episodes[i].observations, episodes[i].drawn_actions),
                )
                for i in going
            ]
            for i, logp in zip(going, self._step([plays[i] for i in going], rows), strict=True):
                results[i][t] = logp
                self.reward(plays[i], float(episodes[i].rewards[t]))
        for play in plays:
            self.end(play)
        return results

    def _step(self, plays: list[Play], rows: list[Any]) -> list[float]:
        choices = [Choice(action, Chooser.CALLER) for _, action in rows]
        turns = [
            turn
            for play, (observation, _), choice in zip(plays, rows, choices, strict=True)
            for turn in play.observe(
                {ONLY_AGENT: self._read(observation, [])}, {ONLY_AGENT: choice}
            )
        ]
        is_greedy = isinstance(self._runner.config, DQNConfig)
        if is_greedy:
            logps = self._greedy_logps(turns, choices)
        self._consumer.decide(turns)
        if not is_greedy:
            stretch = self._bridge.scale().log_stretch
            logps = [self._bridge.proposed_logp(turn) - stretch for turn in turns]
        self._confirm(plays, turns, choices)
        return logps

    def _greedy_logps(self, turns: list[Turn], choices: list[Choice]) -> list[float]:
        asked = [dataclasses.replace(turn, logged=None) for turn in turns]
        best = self._consumer.decide(asked)
        for turn in asked:
            self._consumer.retract(turn)
        return [
            0.0 if b.action == c.action else -np.inf for b, c in zip(best, choices, strict=True)
        ]

    def _confirm(self, plays: list[Play], turns: list[Turn], choices: list[Choice]) -> None:
        for play, turn, choice in zip(plays, turns, choices, strict=True):
            play.act([(turn, choice)])
        self._consumer.confirm(turns)
