"""Makes RLlib's episodes of gathered fragments. Their arrays are slices of the gather."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.spaces.space_utils import unbatch

from external_env._core import buffer
from external_env._core.records import NO_VERSION, Ending, Fragment
from external_env._inference.actor import DIST_INPUTS, POLICY_LOGP
from external_env._spaces.spaces import ONLY_AGENT
from external_env.rllib.runners.actions import ACTION_LOGGED, BEHAVIOR_LOGP
from external_env.rllib.runners.direct import SCORED_VERSION, Team


class EpisodeMaker:
    """It takes an episode's id from the ``samples`` of its trajectory's notes.

    Args:
        initial_state: The module's, for its structure.
    """

    def __init__(self, team: Team, observation_space: Any, initial_state: Any) -> None:
        self._team, self._observation_space, self._state = team, observation_space, initial_state

    def make(self, fragments: Sequence[Fragment], *, as_lists: bool) -> list[SingleAgentEpisode]:
        """Takes fragments of one gather. With ``as_lists``, the episodes are as if under way."""
        team, columns = self._team, fragments[0].columns
        scale, rows = team.actor.scale, _listed_rows if as_lists else _rows
        observations, rewards = columns[team.input_column], columns[buffer.REWARD]
        drawn = team.drawn(columns)
        actions, outputs, episodes = scale.layout.nest(drawn), _model_outputs(columns), []
        if team.state_columns:
            states = [columns[name] for name in team.state_columns]
            outputs[Columns.STATE_OUT] = tree.unflatten_as(self._state, states)
        for fragment in fragments:
            lookback, first = fragment.lookback, fragment.offset
            last, episode = first + fragment.size, self._empty_episode(fragment)
            for own, data in (
                (episode.observations, rows(observations, first, last + 1)),
                (episode.actions, rows(actions, first, last)),
                (episode.rewards, rows(rewards, first, last)),
            ):
                own.data, own.lookback, own.finalized = data, lookback, not as_lists
            for name, column in outputs.items():
                data = rows(column, first, last)
                episode.extra_model_outputs[name] = InfiniteLookbackBuffer(data, lookback)
            episodes.append(episode)
        return episodes

    def _empty_episode(self, fragment: Fragment) -> SingleAgentEpisode:
        """Filling an empty episode skips a check that takes longer than all the rest."""
        trajectory, infos = fragment.trajectory, fragment.infos
        episode = SingleAgentEpisode(
            trajectory.policy_notes.samples,
            observation_space=self._observation_space,
            action_space=self._team.actor.scale.policy_space,
            terminated=fragment.ending is Ending.TERMINATED,
            truncated=fragment.ending is Ending.TRUNCATED,
            t_started=fragment.start,
            module_id=None if trajectory.agent is ONLY_AGENT else self._team.policy_id,
        )
        episode.t = fragment.stop
        # RLlib keeps a step's info beside the observation that follows it.
        steps = range(fragment.start - fragment.lookback - 1, fragment.stop)
        episode.infos.data = [infos.get(t) or {} for t in steps] if infos else [{} for _ in steps]
        episode.infos.lookback = fragment.lookback
        return episode


def _rows(column: Any, start: int, stop: int) -> Any:
    if type(column) is np.ndarray:
        return column[start:stop]
    return tree.map_structure(lambda leaf: leaf[start:stop], column)


def _listed_rows(column: Any, start: int, stop: int) -> list[Any]:
    rows = _rows(column, start, stop)
    return list(rows if type(rows) is np.ndarray else unbatch(rows))


def _model_outputs(columns: Mapping[Hashable, np.ndarray]) -> dict[str, Any]:
    versions = columns[buffer.VERSION]
    is_logged = versions == NO_VERSION
    outputs = {
        name: columns[name].astype(np.float32, copy=False)
        for name in (DIST_INPUTS, POLICY_LOGP)
        if name in columns
    }
    return outputs | {
        WEIGHTS_SEQ_NO: np.where(is_logged, columns.get(SCORED_VERSION, 0), versions),
        ACTION_LOGGED: is_logged,
        BEHAVIOR_LOGP: columns[buffer.LOGP].astype(np.float32),
    }
