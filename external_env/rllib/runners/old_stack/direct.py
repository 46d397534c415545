"""The direct policy on the old API stack: where it may serve, and the batches that it makes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from external_env._core import buffer
from external_env._core.records import (
    NO_VERSION,
    Ending,
    EpisodePart,
    EpisodeState,
    Event,
    Fragment,
    Trajectory,
)
from external_env._inference.actor import DIST_INPUTS, POLICY_LOGP, Actor
from external_env._spaces.spaces import Layouts
from external_env.errors import CannotExport
from external_env.rllib import internals
from external_env.rllib.runners.actions import ACTION_LOGGED, BEHAVIOR_LOGP
from external_env.rllib.runners.direct import (
    DirectPolicy,
    Team,
    TorchNoise,
    added_too_late,
    maps_without_episode,
)
from external_env.rllib.runners.exploration import Exploration
from external_env.rllib.runners.formats import has_stock_models, is_stock, overrides
from external_env.rllib.runners.old_stack import default_models
from external_env.rllib.runners.old_stack.batches import WorkerLink
from external_env.rllib.runners.old_stack.episode import PolicyEpisode

_CALLBACKS_ON_STEPS = (
    *("on_episode_created", "on_episode_start", "on_episode_step", "on_postprocess_trajectory"),
)


def can_serve(link: WorkerLink) -> bool:
    """Whether every part that RLlib's pipeline would run is one that this policy reproduces."""
    worker, config, callbacks = link.worker, link.sampling.config, link.worker.callbacks
    if (
        link.sampling.only_acts
        or len(worker.policy_map) > config.policy_map_capacity
        or not all(_is_known(each, config) for each in worker.policy_map.values())
        or any(overrides(callbacks, name) for name in _CALLBACKS_ON_STEPS)
        or not maps_without_episode(worker.policy_mapping_fn, link.sampling.spaces)
    ):
        return False
    formats = link.sampling.formats.values()
    return all(
        len(leaf.shape) <= 1 for each in formats for leaf in each.action.policy_leaves
    ) and all(
        any(_takes(policy, each.observation) for policy in worker.policy_map.values())
        for each in formats
    )


def _is_known(policy: Any, config: Any) -> bool:
    try:
        default_models.head_of(policy)
    except CannotExport:
        return False
    connectors = *policy.agent_connectors.connectors, *policy.action_connectors.connectors
    return (
        has_stock_models(policy.config)
        and not (policy.is_recurrent() or policy.config["_disable_action_flattening"])
        and policy.config["explore"] == config.explore
        and policy.device.type == "cpu"
        and isinstance(policy.observation_space, spaces.Box | spaces.MultiBinary)
        and not internals.has_forward_hooks(policy.model)
        and all(is_stock(type(each)) for each in connectors)
        and {type(each).__name__ for each in connectors} <= default_models.PLAIN_CONNECTORS
    )


def _takes(policy: Any, shown_as: Any) -> bool:
    try:
        default_models.preprocessing(shown_as, policy.agent_connectors)
    except Exception:  # It may be the policy of agents with other spaces.
        return False
    return True


class DirectModels(DirectPolicy):
    """A batch has the critic's values by the weights that the worker has when it is made."""

    def __init__(self, link: WorkerLink) -> None:
        super().__init__(Exploration(link.sampling.config.explore))
        self._link, self._unroll_ids = link, itertools.count()
        self.merges_agents = link.sampling.spaces.is_multi_agent

    def lookback(self, config: Any) -> int:
        return 1

    def prepare(self) -> None:
        self._link.acting.update()
        super().prepare()

    def networks(self) -> list[Any]:
        return self._link.networks()

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        for event in events:
            if event.ending is not None:
                is_kept = self._link.sampling.keeps(event.trajectory.episode)
                event.trajectory.episode.policy_notes.skip_to_end(event, has_steps_left=is_kept)
        if ended and ended.length:
            episode = ended.policy_notes
            episode.active_env_steps = episode.total_env_steps = ended.length
            episode.sum_up(ended)
            self._link.call_back("on_episode_end", episode)

    def to_samples(self, parts: list[EpisodePart]) -> MultiAgentBatch:
        by_team: dict[Team, list[Fragment]] = {}
        for each in (fragment for part in parts for fragment in part.fragments):
            by_team.setdefault(self.group_of(each.trajectory), []).append(each)
            each.trajectory.policy_notes.samples.has_finished = each.ending is not None
        steps: dict[Fragment, SampleBatch] = {}
        for team, fragments in by_team.items():
            steps.update(zip(fragments, self._batches(team, fragments), strict=True))
        episodes = [part.episode.policy_notes for part in parts]
        return self._link.batch(parts, episodes, ([steps[f] for f in p.fragments] for p in parts))

    def _parts(self) -> list[Any]:
        worker = self._link.worker
        return [worker.policy_mapping_fn, len(worker.policy_map), *worker.policy_map.cache.values()]

    def _can_serve(self) -> bool:
        return can_serve(self._link)

    def _admit(self, trajectory: Trajectory) -> tuple[str, Any]:
        link, episode = self._link, trajectory.episode
        episode.policy_notes = episode.policy_notes or PolicyEpisode(link.worker, link.new_id())
        track = episode.policy_notes.join(trajectory.agent, key=0)
        return track.policy_id, track

    def _new_team(self, policy_id: str, layouts: Layouts) -> Team:
        policy, sampling = self._link.worker.policy_map[policy_id], self._link.sampling
        if not _is_known(policy, sampling.config):
            raise added_too_late(policy_id)
        formats, network = sampling.formats[layouts], default_models.network_of(policy)
        actor = Actor(network, default_models.head_of(policy), formats.action, TorchNoise())
        actor.keeps_action_values = True
        steps = default_models.preprocessing(formats.observation, policy.agent_connectors)
        return Team(policy_id, layouts.observation, steps, actor)

    def _update(self, team: Team) -> None:
        if team.policy_id in self._link.worker.policy_map:
            policy, actor = self._link.acting[team.policy_id], team.actor
            team.follow(policy.model, lambda: default_models.network_of(policy))
            actor.explore, actor.version = self._exploration.is_on, int(policy.num_grad_updates)

    def _note_steps(self, team: Team, trajectories: Sequence[Trajectory]) -> None:
        """Exploration schedules run on the policy's count of the steps that are trained on."""
        policy = self._link.acting[team.policy_id]
        if (schedule := getattr(policy.exploration, "epsilon_schedule", None)) is not None:
            policy.exploration.last_timestep = policy.global_timestep
            team.actor.epsilon = float(schedule(policy.global_timestep))
        for each in trajectories:
            policy.global_timestep += each.episode.training_enabled

    def _batches(self, team: Team, fragments: list[Fragment]) -> list[SampleBatch]:
        """Has the columns of RLlib's collector, as far as the policy asks for them."""
        policy = self._link.worker.policy_map[team.policy_id]
        wanted = {*policy.view_requirements, SampleBatch.INFOS, ACTION_LOGGED, BEHAVIOR_LOGP}
        columns = _columns(team, fragments[0].columns)
        if SampleBatch.VF_PREDS in wanted:
            spans = [range(f.offset + f.lookback, f.offset + f.size) for f in fragments]
            rows = np.fromiter(itertools.chain(*spans), int)
            values = columns[SampleBatch.VF_PREDS] = np.zeros_like(columns[SampleBatch.REWARDS])
            values[rows] = default_models.state_values(policy, columns[SampleBatch.OBS][rows])
        batches = (self._fragment(each, columns) for each in fragments)
        return [
            SampleBatch({name: own[name] for name in own if name in wanted}, is_training=False)
            for own in batches
        ]

    def _fragment(self, fragment: Fragment, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        trajectory, steps = fragment.trajectory, np.arange(fragment.start, fragment.stop)
        first, last = fragment.offset + fragment.lookback, fragment.offset + fragment.size
        own = {name: column[first:last] for name, column in columns.items()}
        for name, earlier in (
            (SampleBatch.ACTIONS, SampleBatch.PREV_ACTIONS),
            (SampleBatch.REWARDS, SampleBatch.PREV_REWARDS),
        ):
            before = columns[name][fragment.offset : first]
            before = before if fragment.lookback else np.zeros_like(own[name][:1])
            own[earlier] = np.concatenate([before, own[name][:-1]])
        is_last = steps == fragment.stop - 1
        return own | {
            SampleBatch.NEXT_OBS: columns[SampleBatch.OBS][first + 1 : last + 1].copy(),
            SampleBatch.TERMINATEDS: is_last & (fragment.ending is Ending.TERMINATED),
            SampleBatch.TRUNCATEDS: is_last & (fragment.ending is Ending.TRUNCATED),
            SampleBatch.INFOS: np.array([fragment.infos.get(t) or {} for t in steps.tolist()]),
            SampleBatch.T: steps,
            SampleBatch.EPS_ID: np.full_like(steps, trajectory.episode.policy_notes.episode_id),
            SampleBatch.UNROLL_ID: np.full_like(steps, next(self._unroll_ids)),
            SampleBatch.AGENT_INDEX: np.full_like(steps, trajectory.policy_notes.samples.index),
        }


def _columns(team: Team, gathered: Any) -> dict[str, np.ndarray]:
    """Returns the columns that have an entry for each gathered row, under RLlib's names."""
    scale, observations = team.actor.scale, gathered[team.input_column]
    drawn = team.drawn(gathered)
    actions = drawn[0]
    if scale.layout.is_nested:  # This stack joins the parts of an action into one vector.
        parts = [each.reshape(len(each), -1) for each in tree.flatten(scale.layout.nest(drawn))]
        actions = _single_precision(np.hstack(parts))
    # Epsilon-greedy reports a probability of 1 for everything.
    logps = gathered.get(POLICY_LOGP, np.zeros(len(actions))).astype(np.float32)
    return {
        SampleBatch.OBS: _single_precision(observations),
        SampleBatch.ACTIONS: actions,
        SampleBatch.REWARDS: gathered[buffer.REWARD].astype(np.float32),
        SampleBatch.ACTION_DIST_INPUTS: gathered[DIST_INPUTS],
        "q_values": gathered[DIST_INPUTS],
        SampleBatch.ACTION_LOGP: logps,
        SampleBatch.ACTION_PROB: np.exp(logps),
        ACTION_LOGGED: gathered[buffer.VERSION] == NO_VERSION,
        BEHAVIOR_LOGP: gathered[buffer.LOGP].astype(np.float32),
    }


def _single_precision(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float64 else array
