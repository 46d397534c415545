"""Serves an env from an RLModule and its connectors, and makes RLlib's episodes of the steps."""

import copy
import math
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
from external_env.core.records import Choice, Chooser, Chunk, End, Ending, Episode, Summary, Turn
from external_env.rllib import _compat
from external_env.rllib._bridge import TRAINING_DISABLED, Bridge, choice_columns

# How many steps of an episode that is not trained on are held before they are let go.
_UNTRAINED_CHUNK_LENGTH = 256


@dataclass(frozen=True, slots=True)
class _Output:
    """What RLlib stores of one decision."""

    action: Any
    extras: dict[str, Any]


@dataclass(slots=True)
class _Live:
    """An episode from its first turn until its last step has been sampled."""

    chunk: SingleAgentEpisode
    earlier_chunks: list[SingleAgentEpisode] = field(default_factory=list)
    proposed: _Output | None = None
    executed: _Output | None = None


class ModuleBridge(Bridge):
    """The working half of ``ExternalEnvRunner``, whose module, connectors and metrics it uses."""

    def __init__(self, env: object, runner: Any) -> None:
        super().__init__(env, runner.config, runner.worker_index or 0)
        self._runner = runner
        self._live: dict[Episode, _Live] = {}
        self._explore = True
        self._act_at_random = False
        self._random_actions = copy.deepcopy(self.env.action_space)
        self._random_actions.seed(int(np.random.randint(2**31)))
        # Only on_episode_end is shown the earlier chunks, and an episode may go on for months.
        self._keeps_earlier_chunks = bool(self._config.callbacks_on_episode_end) or any(
            type(callback).on_episode_end is not RLlibCallback.on_episode_end
            for callback in runner._callbacks
        )

    def sample(self, quota: Quota, explore: bool, at_random: bool) -> list[SingleAgentEpisode]:
        self._explore, self._act_at_random = explore, at_random
        config = self._config
        timeout_s = (
            config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s
        )
        chunks = self._next_chunks(quota, timeout_s)
        episodes = [episode for episode in map(self._hand_over, chunks) if len(episode)]
        summaries = [chunk.summary for chunk in chunks if chunk.summary is not None]
        for summary in summaries:
            self._runner._log_episode_metrics(summary.length, summary.total_reward, summary.seconds)
        self._runner._increase_sampled_metrics(sum(map(len, episodes)), len(summaries))
        return episodes

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        # Logged turns too: PPO needs the distribution, and a recurrent module its next state.
        outputs = self._forward([self._observe(turn) for turn in turns])
        choices = []
        for turn, extras in zip(turns, outputs, strict=True):
            action = extras.pop(Columns.ACTIONS)
            for_env = extras.pop(Columns.ACTIONS_FOR_ENV, action)
            version = extras[WEIGHTS_SEQ_NO] = self._runner._weights_seq_no
            choice = turn.logged
            if choice is None and self._act_at_random:
                choice = Choice(self._random_actions.sample(), Chooser.POLICY, None, version)
            if choice is None:
                logp = float(extras[Columns.ACTION_LOGP]) if Columns.ACTION_LOGP in extras else None
                choice = Choice(self.scale.to_env(for_env), Chooser.POLICY, logp, version)
            else:
                action = self._in_place_of(action, choice.action)
                if Columns.ACTION_LOGP in extras:
                    extras[Columns.ACTION_LOGP] = np.float32(self._logp(extras, action, choice))
            self._live[turn.episode].proposed = _Output(action, extras | choice_columns(choice))
            choices.append(choice)
        return choices

    def conclude(self, end: End) -> None:
        if end.completed is not None:
            # Connectors rewrite observations in the episode, and the learner reads this one too.
            self._to_module([self._observe(end)], {})

    def confirm(self, events: Sequence[Turn | End]) -> None:
        lives = [self._live[event.episode] for event in events]
        for event, live in zip(events, lives, strict=True):
            live.executed = live.proposed
            if isinstance(event, End):
                live.chunk.is_truncated = event.summary.ending is Ending.TRUNCATED
                if not (self.keeps(event.episode) and event.summary.length):
                    del self._live[event.episode]
            elif not self.keeps(event.episode) and len(live.chunk) > _UNTRAINED_CHUNK_LENGTH:
                self._split(live, _UNTRAINED_CHUNK_LENGTH)
        for event, live in zip(events, lives, strict=True):
            self._announce(event, live)

    def retract(self, event: Turn | End) -> None:
        live = self._live.get(event.episode)
        if live is None:
            return
        if event.completed is None:
            if isinstance(event, Turn):
                del self._live[event.episode]
        elif live.chunk.t > event.completed.index:
            _remove_last_step(live.chunk)

    def _observe(self, event: Turn | End) -> SingleAgentEpisode:
        step = event.completed
        if step is None:
            assert isinstance(event, Turn)
            # RLlib picks the id: it needs a string without "_" that never comes again.
            chunk = SingleAgentEpisode(
                observation_space=self.env.observation_space, action_space=self.scale.policy_space
            )
            self._live[event.episode] = _Live(chunk)
            self._call_back("on_episode_created", chunk)
            chunk.add_env_reset(event.observation)
            return chunk
        live = self._live[event.episode]
        assert live.executed is not None
        live.chunk.add_env_step(
            step.next_observation,
            live.executed.action,
            step.reward,
            step.info,
            terminated=step.terminated,
            truncated=step.truncated,
            extra_model_outputs=live.executed.extras,
        )
        return live.chunk

    def _forward(self, episodes: list[SingleAgentEpisode]) -> list[dict[str, Any]]:
        """The module's outputs after the connectors, one dict for each episode."""
        runner = self._runner
        shared_data: dict[str, Any] = {}
        inputs = self._to_module(episodes, shared_data)
        if self._explore:
            outputs = runner.module.forward_exploration(inputs, t=runner._lifetime_steps)
        else:
            outputs = runner.module.forward_inference(inputs)
        outputs = self._connect(runner._module_to_env, outputs, episodes, shared_data)
        for column in {Columns.ACTIONS, Columns.ACTIONS_FOR_ENV} & outputs.keys():
            outputs[column] = unbatch(outputs[column])
        return [{name: rows[i] for name, rows in outputs.items()} for i in range(len(episodes))]

    def _to_module(self, episodes: list[SingleAgentEpisode], shared_data: dict[str, Any]) -> Any:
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
            explore=self._explore,
            shared_data=shared_data,
            metrics=self._runner.metrics if may_log else None,
        )

    def _logp(self, outputs: dict[str, Any], action: Any, choice: Choice) -> float:
        """The current policy's log-probability of an action that it did not choose.

        PPO learns far better from this than from the behaviour value, which has its own column.
        """
        if not self.scale.policy_could_choose(choice.action):
            return -math.inf
        if Columns.ACTION_DIST_INPUTS not in outputs:
            return math.nan
        logits, actions = convert_to_torch_tensor(
            (batch([outputs[Columns.ACTION_DIST_INPUTS]]), batch([action]))
        )
        distribution = self._runner.module.get_exploration_action_dist_cls()
        with torch.no_grad():
            return float(distribution.from_logits(logits).logp(actions))

    def _hand_over(self, chunk: Chunk) -> SingleAgentEpisode:
        if chunk.summary is None:
            episode = self._split(self._live[chunk.episode], len(chunk.steps))
        else:
            episode = self._live.pop(chunk.episode).chunk
        return episode.to_numpy() if self._config.episodes_to_numpy else episode

    def _split(self, live: _Live, length: int) -> SingleAgentEpisode:
        """Takes the first steps out of the live chunk."""
        whole = live.chunk
        head = whole.slice(slice(length))
        live.chunk = whole.slice(
            slice(length, None), len_lookback_buffer=self._config.episode_lookback_horizon
        )
        for part in head, live.chunk:
            _compat.copy_custom_data(whole, part)
        if self._keeps_earlier_chunks:
            live.earlier_chunks.append(head)
        return head

    def _announce(self, event: Turn | End, live: _Live) -> None:
        if event.completed is not None:
            self._call_back("on_episode_step", live.chunk)
        elif isinstance(event, Turn):
            self._call_back("on_episode_start", live.chunk)
        if isinstance(event, End) and event.summary.length:
            if not self.keeps(event.episode):
                self._report_untrained(event.summary)
            self._call_back("on_episode_end", live.chunk, prev_episode_chunks=live.earlier_chunks)

    def _report_untrained(self, summary: Summary) -> None:
        metrics, window = self._runner.metrics, self._config.metrics_num_episodes_for_smoothing
        _compat.log_count(metrics, (TRAINING_DISABLED, NUM_EPISODES), 1)
        metrics.log_value((TRAINING_DISABLED, EPISODE_LEN_MEAN), summary.length, window=window)
        metrics.log_value(
            (TRAINING_DISABLED, EPISODE_RETURN_MEAN), summary.total_reward, window=window
        )

    def _call_back(self, name: str, episode: SingleAgentEpisode, **more: Any) -> None:
        runner = self._runner
        make_callback(
            name,
            callbacks_objects=runner._callbacks,
            callbacks_functions=getattr(self._config, f"callbacks_{name}"),
            kwargs={
                "episode": episode,
                "env_runner": runner,
                "metrics_logger": runner.metrics,
                "env": self.env,
                "rl_module": runner.module,
                "env_index": 0,
                **more,
            },
        )


def _remove_last_step(episode: SingleAgentEpisode) -> None:
    columns = episode.observations, episode.infos, episode.actions, episode.rewards
    for column in *columns, *episode.extra_model_outputs.values():
        column.pop()
    episode.t -= 1
    episode.is_terminated = episode.is_truncated = False
