"""Serves an env from an RLModule and its connectors, and makes RLlib's episodes of the steps."""

import copy
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import (
    EPISODE_LEN_MEAN,
    EPISODE_RETURN_MEAN,
    NUM_EPISODES,
    WEIGHTS_SEQ_NO,
)
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from external_env.core.batching import Quota
from external_env.core.records import (
    ONLY_AGENT,
    Agent,
    Choice,
    Chooser,
    Chunk,
    End,
    Ending,
    Episode,
    Event,
    Exit,
    Summary,
    Turn,
)
from external_env.core.runner import ExportedPolicy
from external_env.core.sampler import Consumer
from external_env.env import broker_of
from external_env.rllib import _compat
from external_env.rllib._bridge import POLICY_LAG, TRAINING_DISABLED, Bridge, choice_columns
from external_env.rllib._export import Exporter, refusal
from external_env.rllib._fast_path import FastPath, can_serve

# How many steps of an episode that is not trained on are held before they are let go.
_UNTRAINED_CHUNK_LENGTH = 256


@dataclass(frozen=True, slots=True)
class _Output:
    """What RLlib stores of one decision."""

    action: Any
    extras: dict[str, Any]


@dataclass(slots=True)
class _Track:
    """An agent from its first turn until its last step has been sampled."""

    chunk: SingleAgentEpisode
    proposed: _Output | None = None
    executed: _Output | None = None
    has_exited: bool = False


@dataclass(slots=True)
class Live:
    """An episode from its first turn until its last step has been sampled."""

    shown: Any = None
    """What callbacks and connectors see of it."""
    tracks: dict[Agent, _Track] = field(default_factory=dict)
    earlier_chunks: list[Any] = field(default_factory=list)
    has_started: bool = False


class ModuleBridge(Bridge):
    """The working half of ``ExternalEnvRunner``, whose module, connectors and metrics it uses.

    The last group of methods is what differs with many agents.
    """

    def __init__(self, env: object, runner: Any) -> None:
        super().__init__(env, runner.config, runner.worker_index or 0)
        self._runner = runner
        self._live: dict[Episode, Live] = {}
        self.changing_weights = threading.Lock()
        self._exporter: Exporter | None = None
        self._fast_path: FastPath | None = None
        self.acts_at_random = False
        self._random_actions = {a: copy.deepcopy(p.action) for a, p in self.spaces.pairs.items()}
        for space in self._random_actions.values():
            space.seed(int(np.random.randint(2**31)))
        # Only on_episode_end is shown the earlier chunks, and an episode may go on for months.
        self._keeps_earlier_chunks = bool(self._config.callbacks_on_episode_end) or any(
            type(callback).on_episode_end is not RLlibCallback.on_episode_end
            for callback in runner._callbacks
        )

    def sample(self, quota: Quota, explore: bool, at_random: bool) -> list[Any]:
        self.explores, self.acts_at_random = explore, at_random
        config = self._config
        timeout_s = (
            config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s
        )
        if self._fast_path is not None:
            self._fast_path.find_weights()
        chunks = self._next_chunks(quota, timeout_s)
        fast = self._fast_path
        episodes = fast.hand_over(chunks) if fast else [self._hand_over(c) for c in chunks]
        if chunks and broker_of(self.env).max_policy_lag:
            self._runner.metrics.log_value(POLICY_LAG, self.policy_lag, window=1)
        self._log_metrics(chunks, episodes)
        return [episode for chunk, episode in zip(chunks, episodes, strict=True) if chunk.steps]

    @property
    def weights_version(self) -> int:
        return int(self._runner._weights_seq_no)

    def export_policy(self) -> ExportedPolicy:
        if self.spaces.is_multi_agent:
            raise refusal("it has many agents")
        if self._exporter is None:
            with self.changing_weights:
                exporter = Exporter(self._runner, self.env.observation_space)
                module = copy.deepcopy(self._runner.module)
            exporter.trace(module)
            self._exporter = exporter
        with self.changing_weights:
            return self._exporter.snapshot(self.explores)

    def proposed_logp(self, turn: Turn) -> float:
        output = self._live[turn.episode].tracks[turn.agent].proposed
        return float(output.extras.get(Columns.ACTION_LOGP, math.nan)) if output else math.nan

    def random_choice(self, agent: Agent) -> Choice:
        action = self._random_actions[self.spaces.key(agent)].sample()
        return Choice(action, Chooser.POLICY, None, self.weights_version)

    def _consumer(self) -> Consumer:
        spaces = self.env.observation_space, self.env.action_space
        if not self.spaces.is_multi_agent and can_serve(self._runner, *spaces):
            self._fast_path = FastPath(self, self._runner)
        return self._fast_path or self

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        # Logged turns too: PPO needs the distribution, and a recurrent module its next state.
        tracks = [self._observe(turn) for turn in turns]
        choices = []
        for turn, track, extras in zip(turns, tracks, self._forward(turns), strict=True):
            action = extras.pop(Columns.ACTIONS)
            for_env = extras.pop(Columns.ACTIONS_FOR_ENV, action)
            if Columns.ACTION_LOGP in extras and not self.explores:
                # RLlib gives a zero of the action's own type and shape.
                extras[Columns.ACTION_LOGP] = np.float32(np.sum(extras[Columns.ACTION_LOGP]))
            version = extras[WEIGHTS_SEQ_NO] = self._runner._weights_seq_no
            choice = turn.logged
            if choice is None and self.acts_at_random:
                choice = self.random_choice(turn.agent)
            if choice is None:
                scale = self.scale(turn.agent)
                logp = scale.to_env_logp(extras.get(Columns.ACTION_LOGP))
                choice = Choice(
                    scale.to_env(for_env), Chooser.POLICY, logp, version, scale.unclipped(action)
                )
            else:
                action = self._in_place_of(action, turn.agent, choice)
                if Columns.ACTION_LOGP in extras:
                    logp = self._logp(track.chunk, extras, action, choice)
                    extras[Columns.ACTION_LOGP] = np.float32(logp)
            track.proposed = _Output(action, extras | choice_columns(choice))
            choices.append(choice)
        return choices

    def conclude(self, exit_: Exit) -> None:
        if exit_.completed is not None:
            self._observe(exit_)
            # Connectors rewrite observations in the episode, and the learner reads this one too.
            self._to_module(self._show([exit_]), {})

    def confirm(self, events: Sequence[Event]) -> None:
        lives = [self._live[event.episode] for event in events]
        for event, live in zip(events, lives, strict=True):
            if not isinstance(event, End):
                self._advance(event, live)
            elif not (self.keeps(event.episode) and event.summary.length):
                del self._live[event.episode]
        for event, live in zip(events, lives, strict=True):
            self._announce(event, live)

    def retract(self, event: Turn | Exit) -> None:
        live = self._live.get(event.episode)
        track = None if live is None else live.tracks.get(event.agent)
        if live is None or track is None:
            return
        if event.completed is not None:
            if track.chunk.t > event.completed.index:
                _remove_last_step(track.chunk)
        elif isinstance(event, Turn):
            self._set_chunk(live, event.agent, None)
            if not (live.tracks or live.has_started):
                del self._live[event.episode]

    def _observe(self, event: Turn | Exit) -> _Track:
        step = event.completed
        if step is None:
            assert isinstance(event, Turn)
            is_new = event.episode not in self._live
            live = self._live.get(event.episode) or self._open()
            chunk = self._new_chunk(live, event.agent)
            self._live[event.episode] = live
            live.tracks[event.agent] = _Track(chunk)
            self._set_chunk(live, event.agent, chunk)
            if is_new:
                self._call_back("on_episode_created", live)
            _compat.add_first_observation(chunk, event.observation)
            return live.tracks[event.agent]
        track = self._live[event.episode].tracks[event.agent]
        assert track.executed is not None
        track.chunk.add_env_step(
            step.next_observation,
            track.executed.action,
            step.reward,
            step.info,
            terminated=step.terminated,
            truncated=step.truncated,
            extra_model_outputs=track.executed.extras,
        )
        return track

    def _advance(self, event: Turn | Exit, live: Live) -> None:
        track = live.tracks[event.agent]
        track.executed, chunk = track.proposed, track.chunk
        for step in event.released:
            if step.is_amended and (place := step.index - chunk.t_started) >= 0:
                chunk.set_rewards(new_data=step.reward, at_indices=place)
                chunk.infos.set(step.info, at_indices=place + 1)
        if isinstance(event, Exit):
            track.has_exited, chunk.is_truncated = True, event.ending is Ending.TRUNCATED
            is_wanted = self.keeps(event.episode) or self._keeps_earlier_chunks
            if not (is_wanted and len(chunk)):
                self._set_chunk(live, event.agent, None)
        elif not self.keeps(event.episode) and len(chunk) > _UNTRAINED_CHUNK_LENGTH:
            head = self._take(live, event.agent, _UNTRAINED_CHUNK_LENGTH)
            if self._keeps_earlier_chunks:
                live.earlier_chunks.append(self._assemble(live, {event.agent: head}, len(head)))

    def _forward(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """The module's outputs after the connectors, one dict for each turn."""
        runner, episodes = self._runner, self._show(turns)
        shared_data: dict[str, Any] = {}
        inputs = self._to_module(episodes, shared_data)
        if self.explores:
            outputs = runner.module.forward_exploration(inputs, t=runner._lifetime_steps)
        else:
            outputs = runner.module.forward_inference(inputs)
        return self._rows(
            self._connect(runner._module_to_env, outputs, episodes, shared_data), turns
        )

    def _to_module(self, episodes: list[Any], shared_data: dict[str, Any]) -> Any:
        return self._connect(self._runner._env_to_module, {}, episodes, shared_data)

    def _connect(
        self, pipeline: Any, data: Any, episodes: list[Any], shared_data: dict[str, Any]
    ) -> Any:
        config = self._config
        # Given a logger, a pipeline times each connector, which takes longer than running it.
        may_log = config._env_to_module_connector or config._module_to_env_connector
        return pipeline(
            rl_module=self._runner.module,
            batch=data,
            episodes=episodes,
            explore=self.explores,
            shared_data=shared_data,
            metrics=self._runner.metrics if may_log else None,
        )

    def _logp(
        self, chunk: SingleAgentEpisode, outputs: dict[str, Any], action: Any, choice: Choice
    ) -> float:
        """The current policy's log-probability of an action that it did not choose.

        PPO and IMPALA learn far better from this than from the behaviour value, which has its own
        column.
        """
        if not self.scale(chunk.agent_id).policy_could_choose(choice.action):
            return -math.inf
        if Columns.ACTION_DIST_INPUTS not in outputs:
            return math.nan
        logits, actions = convert_to_torch_tensor(
            (batch([outputs[Columns.ACTION_DIST_INPUTS]]), batch([action]))
        )
        distribution = self._module_of(chunk).get_exploration_action_dist_cls()
        with torch.no_grad():
            return float(distribution.from_logits(logits).logp(actions))

    def _hand_over(self, chunk: Chunk) -> Any:
        live = self._live[chunk.episode]
        parts = {
            agent: self._take(live, agent, len(own)) for agent, own in chunk.by_agent().items()
        }
        episode = self._assemble(live, parts, chunk.length, chunk.summary)
        if chunk.summary is not None:
            del self._live[chunk.episode]
        elif self._keeps_earlier_chunks:
            live.earlier_chunks.append(episode)
        return episode.to_numpy() if parts and self._config.episodes_to_numpy else episode

    def _take(self, live: Live, agent: Agent, length: int) -> SingleAgentEpisode:
        """Takes the first steps out of an agent's live chunk."""
        track = live.tracks[agent]
        whole = track.chunk
        if track.has_exited and length == len(whole):
            self._set_chunk(live, agent, None)
            return whole
        head = whole.slice(slice(length))
        rest = whole.slice(
            slice(length, None), len_lookback_buffer=self._config.episode_lookback_horizon
        )
        for part in head, rest:
            _compat.copy_identity(whole, part)
        self._set_chunk(live, agent, rest)
        return head

    def _announce(self, event: Event, live: Live) -> None:
        if isinstance(event, End):
            self._mark_ended(live.shown, event.summary)
            if event.summary.length:
                if not self.keeps(event.episode):
                    self.report_untrained(event.summary)
                self._call_back("on_episode_end", live, prev_episode_chunks=live.earlier_chunks)
        elif not live.has_started:
            live.has_started = True
            self._call_back("on_episode_start", live)
        elif event.completed is not None and event.completed.counts:
            self._note_env_step(live)
            self._call_back("on_episode_step", live)

    def report_untrained(self, summary: Summary) -> None:
        metrics, window = self._runner.metrics, self._config.metrics_num_episodes_for_smoothing
        _compat.log_count(metrics, (TRAINING_DISABLED, NUM_EPISODES), 1)
        metrics.log_value((TRAINING_DISABLED, EPISODE_LEN_MEAN), summary.length, window=window)
        metrics.log_value(
            (TRAINING_DISABLED, EPISODE_RETURN_MEAN), summary.total_reward, window=window
        )

    def _call_back(self, name: str, live: Live, **more: Any) -> None:
        runner = self._runner
        make_callback(
            name,
            callbacks_objects=runner._callbacks,
            callbacks_functions=getattr(self._config, f"callbacks_{name}"),
            kwargs={
                "episode": live.shown,
                "env_runner": runner,
                "metrics_logger": runner.metrics,
                "env": self.env,
                "rl_module": runner.module,
                "env_index": 0,
                **more,
            },
        )

    # One agent's chunk is the episode.

    def _open(self) -> Live:
        return Live()

    def _new_chunk(self, live: Live, agent: Agent) -> SingleAgentEpisode:
        # RLlib picks the id: it needs a string without "_" that never comes again.
        return SingleAgentEpisode(
            observation_space=self.spaces.pairs[self.spaces.key(agent)].observation,
            action_space=self.scale(agent).policy_space,
        )

    def _set_chunk(self, live: Live, agent: Agent, chunk: SingleAgentEpisode | None) -> None:
        """``None`` forgets the agent."""
        if chunk is None:
            del live.tracks[agent]
        else:
            live.tracks[agent].chunk = chunk
            self._show_chunk(live, agent, chunk)

    def _show_chunk(self, live: Live, agent: Agent, chunk: SingleAgentEpisode) -> None:
        live.shown = chunk

    def _show(self, events: Sequence[Turn | Exit]) -> list[Any]:
        """The episodes for the connectors."""
        return [self._live[event.episode].shown for event in events]

    def _rows(self, outputs: dict[str, Any], turns: Sequence[Turn]) -> list[dict[str, Any]]:
        for column in {Columns.ACTIONS, Columns.ACTIONS_FOR_ENV} & outputs.keys():
            outputs[column] = unbatch(outputs[column])
        return [{name: rows[i] for name, rows in outputs.items()} for i in range(len(turns))]

    def _module_of(self, chunk: SingleAgentEpisode) -> Any:
        return self._runner.module

    def _note_env_step(self, live: Live) -> None:
        """The chunk counts its own."""

    def _mark_ended(self, episode: Any, summary: Summary) -> None:
        episode.is_terminated = summary.ending is Ending.TERMINATED
        episode.is_truncated = summary.ending is Ending.TRUNCATED

    def _assemble(
        self, live: Live, parts: dict[Agent, Any], length: int, summary: Summary | None = None
    ) -> Any:
        return parts.get(ONLY_AGENT)

    def _log_metrics(self, chunks: list[Chunk], episodes: list[Any]) -> None:
        summaries = [chunk.summary for chunk in chunks if chunk.summary is not None]
        for summary in summaries:
            self._runner._log_episode_metrics(summary.length, summary.total_reward, summary.seconds)
        self._runner._increase_sampled_metrics(sum(len(c.steps) for c in chunks), len(summaries))


def _remove_last_step(episode: SingleAgentEpisode) -> None:
    columns = episode.observations, episode.infos, episode.actions, episode.rewards
    for column in *columns, *episode.extra_model_outputs.values():
        column.pop()
    episode.t -= 1
    episode.is_terminated = episode.is_truncated = False
