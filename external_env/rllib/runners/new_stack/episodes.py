"""Makes RLlib's episodes of gathered fragments. Their arrays are slices of the gather."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from external_env._core import buffer
from external_env._core.records import NO_VERSION, Ending, Fragment
from external_env._inference.action_scale import ActionScale
from external_env._inference.actor import DIST_INPUTS, POLICY_LOGP, drawn_column
from external_env.rllib.runners.actions import ACTION_LOGGED, BEHAVIOR_LOGP

# The direct policy's own columns in the buffer.
INPUTS = "inputs"
"""An observation after preprocessing."""
SCORED_VERSION = "scored_version"
"""The version of the weights that scored a logged action."""


class EpisodeMaker:
    """Gives each episode an id of ours, because RLlib needs a string that never comes again."""

    def __init__(self, id_prefix: str, observation_space: Any, scale: ActionScale) -> None:
        self._id_prefix, self._observation_space, self._scale = id_prefix, observation_space, scale

    def make(self, fragments: Sequence[Fragment], key: Hashable) -> list[SingleAgentEpisode]:
        """``key`` names the column that holds the observations as the learner takes them."""
        columns, scale = fragments[0].columns, self._scale
        observations, rewards = columns[key], columns[buffer.REWARD]
        actions = [
            columns[drawn_column(i)].astype(np.float32 if leaf.dtype.kind == "f" else np.int32)
            for i, leaf in enumerate(scale.policy_leaves)
        ]
        outputs, episodes = _model_outputs(columns).items(), []
        for fragment in fragments:
            lookback, first = fragment.lookback, fragment.offset
            last = first + fragment.size
            # Filling an empty episode skips a check that takes longer than all the rest.
            episode = SingleAgentEpisode(
                f"{self._id_prefix}{fragment.trajectory.episode.serial:012x}",
                observation_space=self._observation_space,
                action_space=scale.policy_space,
                terminated=fragment.ending is Ending.TERMINATED,
                truncated=fragment.ending is Ending.TRUNCATED,
                t_started=fragment.start,
            )
            episode.t = fragment.stop
            # RLlib keeps a step's info beside the observation that follows it.
            steps = range(fragment.start - lookback - 1, fragment.stop)
            infos = fragment.infos
            episode.infos.data = (
                [infos.get(t) or {} for t in steps] if infos else [{} for _ in steps]
            )
            episode.infos.lookback = lookback
            for own, data in (
                (episode.observations, observations[first : last + 1]),
                (episode.actions, scale.layout.nest([leaf[first:last] for leaf in actions])),
                (episode.rewards, rewards[first:last]),
            ):
                own.data, own.lookback, own.finalized = data, lookback, True
            episode.extra_model_outputs.update(
                {name: InfiniteLookbackBuffer(data[first:last], lookback) for name, data in outputs}
            )
            episodes.append(episode)
        return episodes


def _model_outputs(columns: Mapping[Hashable, np.ndarray]) -> dict[str, np.ndarray]:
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
