"""The calls, for episodes with many agents."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, SupportsFloat

from gymnasium import Space

from external_env._spaces.spaces import Spaces
from external_env.env import ExternalEnv, declare_spaces

_SpaceOrSpaces = Space[Any] | dict[Any, Space[Any]]


class ExternalMultiAgentEnv(ExternalEnv):
    """An ``ExternalEnv`` whose calls take dicts by agent. Agent ids are strings or integers.

    An agent joins an episode with its first observation, and acts whenever it is observed. It
    leaves when ``log_returns`` marks it as done, or with the episode.

    Args:
        action_space: One space for all agents, or a dict with each agent's.
        observation_space: The same. Two gymnasium ``Dict`` spaces with the same keys are read as
            dicts by agent too, unless ``agents`` names others.
        max_concurrent: How many episodes may be open at once.
        agents: Every agent that may appear. By default those that have a space, or else any.
        **options: The other options of ``ExternalEnv``.

    Example:
        >>> actions = self.get_action(episode, {"red": observation})
        >>> self.log_returns(episode, {"red": 1, "blue": -1})
    """

    def __init__(
        self,
        action_space: _SpaceOrSpaces,
        observation_space: _SpaceOrSpaces,
        max_concurrent: int | None = None,
        *,
        agents: Iterable[str | int] | None = None,
        **options: Any,
    ) -> None:
        declare_spaces(self, Spaces.multi(action_space, observation_space, agents))
        super().__init__(action_space, observation_space, max_concurrent, **options)  # type: ignore[arg-type]

    def get_action(
        self, episode_id: Hashable, observation_dict: Mapping[Any, Any]
    ) -> dict[Any, Any]:
        """Returns an action for each observed agent, and blocks as ``ExternalEnv.get_action`` does.

        An agent that has finished gets none. If it has only just finished, this is its last
        observation, and any later one draws a warning.
        """
        actions: dict[Any, Any] = self._external_env.calls.get_action(episode_id, observation_dict)
        return actions

    def log_action(  # type: ignore[override]
        self,
        episode_id: Hashable,
        observation_dict: Mapping[Any, Any],
        action_dict: Mapping[Any, Any],
        *,
        action_logp: Mapping[Any, float | None] | None = None,
    ) -> None:
        """Records the actions of the agents that you chose for. Others may use ``get_action``.

        An action for an agent that has finished raises ``InvalidAction``.
        """
        self._external_env.calls.log_action(episode_id, observation_dict, action_dict, action_logp)

    def log_returns(  # type: ignore[override]
        self,
        episode_id: Hashable,
        reward_dict: Mapping[Any, SupportsFloat],
        info_dict: Mapping[Any, Mapping[Any, Any] | None] | None = None,
        multiagent_done_dict: Mapping[Any, bool] | None = None,
        *,
        truncated_dict: Mapping[Any, bool] | None = None,
        step: int | None = None,
    ) -> None:
        """Adds each reward to that agent's latest action, or with ``step=n`` to its n-th.

        An agent that is true in ``multiagent_done_dict`` is terminated, and one that is true in
        ``truncated_dict`` is truncated, whether it is done or not. ``"__all__"`` stands for the
        other agents. The episode itself stays open until ``end_episode``.
        """
        flags = multiagent_done_dict, truncated_dict
        self._external_env.calls.log_returns(episode_id, reward_dict, info_dict, step, *flags)

    def end_episode(
        self, episode_id: Hashable, observation_dict: Mapping[Any, Any], *, truncated: bool = False
    ) -> None:
        """Ends the episode, and every agent that is left, with their last observations.

        An agent without one has its previous observation repeated.
        """
        self._external_env.calls.end_episode(episode_id, observation_dict, truncated)


def env_without_loop(spaces: Spaces) -> ExternalEnv:
    """Returns an env that only has these spaces, to build a runner with."""
    kind = ExternalMultiAgentEnv if spaces.is_multi_agent else ExternalEnv
    return kind(*spaces.as_declared())
