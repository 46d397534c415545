"""Feeds a recording back, with every action logged."""

import itertools
import os
from collections.abc import Callable
from typing import Any

from external_env import ExternalEnv, ExternalMultiAgentEnv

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

    It passes over the episodes for whose ``eps_id`` the function ``leave_out`` gives True.
    ``options`` go to ``ExternalEnv``. It has as many agents as the recording.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        epochs: int | None = 1,
        leave_out: Callable[[str], bool] | None = None,
        **options: Any,
    ) -> None:
        from external_env.offline import Recording  # It brings pyarrow.

        recording = Recording(path)
        self._recording, self._epochs = recording, epochs
        self._leave_out = leave_out or (lambda _: False)
        if recording.has_many_agents:
            # Only the recording says which of the two base classes has the right calls.
            self.__class__ = type(type(self).__name__, (type(self), ExternalMultiAgentEnv), {})
            options["agents"] = recording.agents
        super().__init__(recording.action_space, recording.observation_space, **options)

    def run(self) -> None:
        for _ in itertools.count() if self._epochs is None else range(self._epochs):
            if isinstance(self, ExternalMultiAgentEnv):
                for rows in self._recording.episodes():
                    if not self._leave_out(rows[0]["eps_id"]):
                        _play_agents(self, rows)
            else:
                self._play()

    def _play(self) -> None:
        last_rows: dict[str, dict[str, Any]] = {}
        for row in self._recording:
            if self._leave_out(episode := row["eps_id"]):
                continue
            before = last_rows.pop(episode, None)
            if before and row["t"] != before["t"] + 1:  # A file between the two is missing.
                self.end_episode(episode, before["new_obs"], truncated=True)
                before = None
            if before is None:
                self.start_episode(episode, row["training_enabled"])
            self.log_action(episode, row["obs"], row["actions"], action_logp=row["action_logp"])
            self.log_returns(episode, row["rewards"], row["infos"])
            if row["terminateds"] or row["truncateds"]:
                self.end_episode(episode, row["new_obs"], truncated=row["truncateds"])
            else:
                last_rows[episode] = row
        for episode, row in last_rows.items():  # The recording stopped before they did.
            self.end_episode(episode, row["new_obs"], truncated=True)


def _play_agents(env: ExternalMultiAgentEnv, rows: list[dict[str, Any]]) -> None:
    episode = env.start_episode(rows[0]["eps_id"], rows[0]["training_enabled"])
    last_seen: dict[Any, Any] = {}
    for _, group in itertools.groupby(rows, lambda row: row["env_t"]):
        moves = {row["agent_id"]: row for row in group}
        obs, actions, logps, rewards, infos, done, cut, after = (
            {agent: row[name] for agent, row in moves.items()} for name in _COLUMNS
        )
        env.log_action(episode, obs, actions, action_logp=logps)
        env.log_returns(episode, rewards, infos, done, truncated_dict=cut)
        # The agents that have finished take no action, so this only gives their last observations.
        env.log_action(episode, {a: after[a] for a in moves if done[a] or cut[a]}, {})
        last_seen |= after
    env.end_episode(episode, last_seen, truncated=not any(done.values()))
