"""Feeds a recording back, with every action logged."""

import itertools
import os
from typing import Any

from external_env import ExternalEnv
from external_env.core.spaces import Spaces
from external_env.env import desk_of

_COLUMNS = (
    "obs",
    "actions",
    "action_logp",
    "rewards",
    "infos",
    "terminateds",
    "truncateds",
    "new_obs",
)


class ReplayServing(ExternalEnv):
    """Plays the recording ``epochs`` times; ``None`` is for ever.

    ``options`` go to ``ExternalEnv``. It has as many agents as the recording.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, epochs: int | None = 1, **options: Any
    ) -> None:
        from external_env._recording.reader import Recording  # It brings pyarrow.

        self._recording, self._epochs = Recording.open(path), epochs
        super().__init__(*self._recording.spaces.as_declared(), **options)

    def run(self) -> None:
        play = self._play_agents if self._recording.spaces.is_multi_agent else self._play
        for _ in itertools.count() if self._epochs is None else range(self._epochs):
            play()

    def _play(self) -> None:
        last_seen: dict[str, Any] = {}
        for row in self._recording.rows():
            episode = row["eps_id"]
            if episode not in last_seen:
                self.start_episode(episode, row["training_enabled"])
            self.log_action(episode, row["obs"], row["actions"], action_logp=row["action_logp"])
            self.log_returns(episode, row["rewards"], row["infos"])
            last_seen[episode] = row["new_obs"]
            if row["terminateds"] or row["truncateds"]:
                self.end_episode(episode, last_seen.pop(episode), truncated=row["truncateds"])
        for episode, observation in last_seen.items():  # The recording stopped before they did.
            self.end_episode(episode, observation, truncated=True)

    def _play_agents(self) -> None:
        for episode, rows in self._recording.games():
            self.start_episode(episode, rows[0]["training_enabled"])
            last_seen: dict[Any, Any] = {}
            for _, group in itertools.groupby(rows, lambda row: row["env_t"]):
                moves = {row["agent_id"]: row for row in group}
                obs, actions, logps, rewards, infos, done, cut, after = (
                    {agent: row[name] for agent, row in moves.items()} for name in _COLUMNS
                )
                desk_of(self).log_action(episode, obs, actions, logps)
                desk_of(self).log_returns(episode, rewards, infos, None, done, cut)
                finished = {agent: after[agent] for agent in moves if done[agent] or cut[agent]}
                desk_of(self).log_action(episode, finished, {}, None)
                last_seen |= after
            self.end_episode(episode, last_seen, truncated=not any(done.values()))

    def _declare_spaces(self) -> Spaces:
        return self._recording.spaces
