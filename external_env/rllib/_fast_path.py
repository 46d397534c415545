"""Serves RLlib's default networks without its connectors, and makes the same episodes.

With no state to keep, a decision's outputs travel with its ``Choice``, and each episode is built
once, when it is handed over. Logged steps get their forward pass then too, all in one.
"""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.spaces.space_utils import clip_action, unsquash_action

from external_env.core.records import Choice, Chooser, Chunk, End, Episode, Event, Exit, Step, Turn
from external_env.rllib._bridge import ACTION_LOGGED, BEHAVIOR_LOGP
from external_env.rllib._network import draw_categorical, network_of
from external_env.rllib._plain import added_connectors, stock_name
from external_env.rllib.pg.learner import PGTorchRLModule

_MODULES = ("DefaultPPOTorchRLModule", "DefaultAPPOTorchRLModule")
_CALLBACKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


def can_serve(runner: Any, observation_space: Any, action_space: Any) -> bool:
    """Whether nothing of the user's would be skipped."""
    config, module = runner.config, runner.module
    is_box = isinstance(action_space, spaces.Box) and action_space.dtype == np.float32
    return (
        (type(module) is PGTorchRLModule or stock_name(module) in _MODULES)
        and isinstance(observation_space, spaces.Box)
        and (isinstance(action_space, spaces.Discrete) or (is_box and len(action_space.shape) == 1))
        and config.episodes_to_numpy
        and not module.is_stateful()
        and all(stock_name(part) for part in (module.encoder, module.pi))
        and next(module.parameters()).device.type == "cpu"
        and not (added_connectors(runner._env_to_module) or added_connectors(runner._module_to_env))
        and not any(getattr(config, f"callbacks_{name}") for name in _CALLBACKS)
        and all(
            getattr(type(callback), name) is getattr(RLlibCallback, name)
            for callback in runner._callbacks
            for name in _CALLBACKS
        )
    )


_Output = tuple[Any, np.ndarray, float, int]
"""What RLlib stores of a decision: action, logits, logp and weights version.

A bare tuple, which Python's garbage collector stops tracking.
"""


@dataclass(slots=True)
class _Handed:
    """What the next chunk of an episode needs to know of those before."""

    id: str
    steps: Sequence[Step] = ()
    outputs: Sequence[_Output] = ()
    info_before: Any = None


class FastPath:
    """A ``Consumer`` that stands in for the ``ModuleBridge`` which it is given."""

    def __init__(self, bridge: Any, runner: Any) -> None:
        self._bridge, self._runner, self._scale = bridge, runner, bridge.scale()
        self.keeps = bridge.keeps
        self.find_weights()
        self._distribution = runner.module.get_exploration_action_dist_cls()
        self._space = bridge.env.action_space
        self._is_discrete = isinstance(self._space, spaces.Discrete)
        self._handed: dict[Episode, _Handed] = {}

    def find_weights(self) -> None:
        """For each batch, since user code may have put other tensors in their place."""
        self._network = network_of(self._runner.module)

    def decide(self, turns: Sequence[Turn]) -> list[Choice]:
        if turns[0].logged is not None:  # Then all are.
            return [turn.logged for turn in turns if turn.logged]
        version = self._runner._weights_seq_no
        if self._bridge.acts_at_random:
            return [self._bridge.random_choice(turn.agent) for turn in turns]
        logits = self._logits([turn.observation for turn in turns])
        actions, logps = self._draw(logits)
        stretch, policy = self._scale.log_stretch, Chooser.POLICY
        if self._is_discrete:
            own, unclipped = actions.tolist(), [None] * len(turns)
        else:
            own, unclipped = actions, [self._scale.unclipped(action) for action in actions]
        rows = zip(self._for_env(actions), unclipped, own, logits, logps, strict=True)
        return [
            Choice(for_env, policy, logp - stretch, version, drawn, (action, row, logp, version))
            for for_env, drawn, action, row, logp in rows
        ]

    def conclude(self, exit_: Exit) -> None:
        """No connector needs to see the last observation."""

    def retract(self, event: Turn | Exit) -> None:
        """Nothing has been kept of it."""

    def confirm(self, events: Sequence[Event]) -> None:
        end = events[-1] if events else None
        if isinstance(end, End) and end.summary.length and not self.keeps(end.episode):
            self._bridge.report_untrained(end.summary)

    def hand_over(self, chunks: Sequence[Chunk]) -> list[SingleAgentEpisode | None]:
        scored = iter(self._score([s for c in chunks for s in c.steps if s.choice.note is None]))
        episodes = []
        for chunk in chunks:
            outputs = [step.choice.note or next(scored) for step in chunk.steps]
            handed = self._handed.pop(chunk.episode, None) or _Handed(uuid.uuid4().hex)
            episodes.append(self._episode(handed, chunk.steps, outputs) if outputs else None)
            if chunk.summary is None:
                self._handed[chunk.episode] = handed
        return episodes

    def logps(self, observations: Any, env_actions: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        """The actions on the policy's scale, the network's outputs, and the log-probabilities."""
        actions = self._scale.to_policy(env_actions)
        exists = (actions >= 0) & (actions < self._space.n) if self._is_discrete else True
        logits = self._logits(observations)
        own = self._from_logits(logits).logp(torch.from_numpy(actions * exists))
        return actions, logits, np.where(exists, own.numpy(), -np.inf)

    def _logits(self, observations: Any) -> np.ndarray:
        return self._network(np.array(observations, np.float32))

    def _from_logits(self, logits: np.ndarray) -> Any:
        return self._distribution.from_logits(torch.from_numpy(logits))

    def _draw(self, logits: np.ndarray) -> tuple[np.ndarray, list[float]]:
        if not self._bridge.explores:
            if np.isnan(logits).any():
                raise ValueError("the network's output holds NaN")
            best = self._from_logits(logits).to_deterministic().sample()
            return best.numpy(), [0.0] * len(logits)
        if self._is_discrete:
            return draw_categorical(logits)
        distribution = self._from_logits(logits)
        drawn = distribution.sample()
        return drawn.numpy(), distribution.logp(drawn).tolist()

    def _for_env(self, actions: np.ndarray) -> Sequence[Any]:
        if self._is_discrete:
            return list(actions + self._space.start if self._space.start else actions)
        config = self._runner.config
        if config.normalize_actions or config.clip_actions:
            fit = unsquash_action if config.normalize_actions else clip_action
            actions = fit(actions, self._space)
        return [self._scale.to_env(action) for action in actions]

    def _score(self, steps: list[Step]) -> list[_Output]:
        """For the steps whose action was not drawn here."""
        if not steps:
            return []
        choices = [step.choice for step in steps]
        given = np.array([c.action if c.unclipped is None else c.unclipped for c in choices])
        actions, logits, logps = self.logps([step.observation for step in steps], given)
        version = self._runner._weights_seq_no
        return [(*row, version) for row in zip(actions, logits, logps, strict=True)]

    def _episode(
        self, handed: _Handed, steps: Sequence[Step], outputs: Sequence[_Output]
    ) -> SingleAgentEpisode:
        first, lookback = steps[0].index, len(handed.steps)
        steps, outputs = [*handed.steps, *steps], [*handed.outputs, *outputs]
        actions, logits, logps, versions = zip(*outputs, strict=True)
        choices, last = [step.choice for step in steps], steps[-1]
        infos = [handed.info_before or {}] + [step.info for step in steps]
        cut = max(0, len(steps) - self._runner.config.episode_lookback_horizon)
        handed.steps, handed.outputs, handed.info_before = steps[cut:], outputs[cut:], infos[cut]
        behavior = [math.nan if choice.logp is None else choice.logp for choice in choices]
        return SingleAgentEpisode(
            handed.id,
            observations=np.array([step.observation for step in steps] + [last.next_observation]),
            observation_space=self._bridge.env.observation_space,
            infos=infos,
            actions=np.array(actions, np.int32 if self._is_discrete else np.float32),
            action_space=self._scale.policy_space,
            rewards=np.array([step.reward for step in steps]),
            terminated=last.terminated,
            truncated=last.truncated,
            extra_model_outputs={
                Columns.ACTION_DIST_INPUTS: np.array(logits),
                Columns.ACTION_LOGP: np.array(logps, np.float32),
                WEIGHTS_SEQ_NO: np.array(versions),
                ACTION_LOGGED: np.array([choice.chooser is Chooser.CALLER for choice in choices]),
                BEHAVIOR_LOGP: np.array(behavior, np.float32),
            },
            t_started=first,
            len_lookback_buffer=lookback,
        )
