"""The calls, for episodes with many agents."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, SupportsFloat, TypeVar

from gymnasium import Space

from external_env.core import values
from external_env.core.desk import by_episode
from external_env.core.intake import Call
from external_env.core.records import Ending
from external_env.core.spaces import Spaces
from external_env.core.tap import tapped
from external_env.env import ExternalEnv, desk_of
from external_env.errors import (
    InvalidAction,
    InvalidCall,
    InvalidInfo,
    InvalidObservation,
    InvalidReward,
)

_Id = TypeVar("_Id", bound=Hashable)
_SpaceOrSpaces = Space[Any] | dict[Any, Space[Any]]
# RLlib's key for the part of an info that concerns every agent.
_COMMON = "__common__"


class ExternalMultiAgentEnv(ExternalEnv):
    """An ``ExternalEnv`` whose calls take dicts by agent. Agent ids are strings or integers.

    An agent joins an episode with its first observation, and acts whenever it is observed. It
    leaves when ``log_returns`` marks it as done, or with the episode.

    Args:
        action_space: One space for all agents, or a dict with each agent's.
        observation_space: Likewise. Two gymnasium ``Dict`` spaces with the same keys are read as
            dicts by agent too, unless ``agents`` names others.
        agents: Every agent that may appear. By default those that have a space, or else any.
        options: Those of ``ExternalEnv``.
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
        self.__spaces = Spaces.multi(action_space, observation_space, agents)
        super().__init__(action_space, observation_space, max_concurrent, **options)  # type: ignore[arg-type]

    @tapped
    def get_action(
        self, episode_id: Hashable, observation_dict: Mapping[Any, Any]
    ) -> dict[Any, Any]:
        """Returns an action for each observed agent, and blocks as ``ExternalEnv.get_action`` does.

        An agent that has finished gets none. If it has only just finished, this is its last
        observation.
        """
        observed = [(episode_id, _observations(Call("get_action", episode_id), observation_dict))]
        return desk_of(self).ask("get_action", observed)[episode_id]

    @tapped
    def get_actions(
        self, observations: Mapping[_Id, Mapping[Any, Any]]
    ) -> dict[_Id, dict[Any, Any]]:
        """``get_action`` for several episodes, by id, in one forward pass. All succeed or none."""
        observed = [
            (i, _observations(Call("get_actions", i), each)) for i, each in by_episode(observations)
        ]
        return desk_of(self).ask("get_actions", observed)

    @tapped
    def log_action(  # type: ignore[override]
        self,
        episode_id: Hashable,
        observation_dict: Mapping[Any, Any],
        action_dict: Mapping[Any, Any],
        *,
        action_logp: Mapping[Any, float | None] | None = None,
    ) -> None:
        """Records the actions of the agents that you chose for. Others may use ``get_action``."""
        call = Call("log_action", episode_id)
        desk_of(self).log(
            episode_id,
            _observations(call, observation_dict),
            _by_agent(call, "action_dict", action_dict, InvalidAction),
            _if_given(call, "action_logp", action_logp, InvalidAction),
        )

    @tapped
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
        call = Call("log_returns", episode_id)
        done = _if_given(call, "multiagent_done_dict", multiagent_done_dict, InvalidCall)
        truncated = _if_given(call, "truncated_dict", truncated_dict, InvalidCall)
        endings = {agent: Ending.TERMINATED for agent in done if done[agent]}
        endings |= {agent: Ending.TRUNCATED for agent in truncated if truncated[agent]}
        infos = _if_given(call, "info_dict", info_dict, InvalidInfo)
        rewards = _by_agent(call, "reward_dict", reward_dict, InvalidReward)
        if _COMMON in infos:
            agents = {**rewards, **infos}.keys() - {_COMMON}
            infos = {agent: _with_common(infos.get(agent), infos[_COMMON]) for agent in agents}
        desk_of(self).reward(episode_id, rewards, infos, endings, step)

    @tapped
    def end_episode(
        self, episode_id: Hashable, observation_dict: Mapping[Any, Any], *, truncated: bool = False
    ) -> None:
        """Ends the episode, and every agent that is left, with their last observations.

        For an agent without one, its observation before is repeated.
        """
        call = Call("end_episode", episode_id)
        desk_of(self).end(episode_id, _observations(call, observation_dict), truncated)

    def _declare_spaces(self) -> Spaces:
        return self.__spaces


def _observations(call: Call, value: Any) -> Mapping[Any, Any]:
    return _by_agent(call, "observation_dict", value, InvalidObservation)


def _with_common(info: Any, common: Any) -> Any:
    is_sound = info is None or isinstance(info, Mapping)  # Any other is refused later.
    return {**(info or {}), _COMMON: common} if is_sound else info


def _if_given(call: Call, name: str, value: Any, error: type[InvalidCall]) -> Mapping[Any, Any]:
    is_absent = value is None or (isinstance(value, str) and not value)
    return {} if is_absent else _by_agent(call, name, value, error)


def _by_agent(call: Call, name: str, value: Any, error: type[InvalidCall]) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise error(
            f"{call}: {name} is {values.brief(value)}, but this env has many agents. The episode "
            "is unchanged; pass a dict by agent id."
        )
    return value
