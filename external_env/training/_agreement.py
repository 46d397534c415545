"""Compares a policy that has learned from a recording with episodes that it has not seen."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from external_env._recording.reader import RecordingFiles, is_held_out
from external_env._spaces.layout import join
from external_env.policy.loading import load_policy
from external_env.policy.player import Played, follow
from external_env.training.record import Agreement

_MOST_STEPS = 20_000
# A continuous action agrees if it is within this share of the range of the recorded ones.
_NEAR = 0.05


def agreement(checkpoint: Path, recording: RecordingFiles, *, holds_out: bool) -> Agreement | None:
    policy, spaces = load_policy(checkpoint, recording.spaces), recording.spaces
    rows = (row for row in recording.rows() if not holds_out or is_held_out(row["eps_id"]))
    by_agent: dict[Any, dict[str, list[dict[str, Any]]]] = {}
    for row in itertools.islice(rows, _MOST_STEPS):
        by_agent.setdefault(row["agent_id"], {}).setdefault(row["eps_id"], []).append(row)
    agrees, logps = [], []
    for agent, episodes in by_agent.items():
        layouts = spaces.layouts[spaces.key(agent)]
        played = [
            Played(
                join([layouts.observation.batch(row["obs"]) for row in own]),
                join([layouts.action.batch(row["actions"]) for row in own]),
                np.array([row["rewards"] for row in own]),
            )
            for own in episodes.values()
        ]
        policy.explore = False
        best = follow(
            policy,
            layouts,
            played,
            lambda step: policy.compute_actions([step])[0].actions,
            None,
            agent,
        )
        is_near = [
            abs(ours.astype(float) - theirs)
            <= leaf.is_continuous * _NEAR * np.ptp(theirs.astype(float), 0)
            for leaf, ours, theirs in zip(
                layouts.action.leaves, best, join([each.actions for each in played]), strict=True
            )
        ]
        agrees += np.all([each.reshape(len(each), -1).all(axis=1) for each in is_near], 0).tolist()
        policy.explore = True
        logps += follow(policy, layouts, played, lambda s: [policy.score(s)], None, agent)[
            0
        ].tolist()
    if not agrees:
        return None
    loss, count = -float(np.mean(logps)), len(set().union(*by_agent.values()))
    return Agreement(
        count, holds_out, loss if math.isfinite(loss) else None, float(np.mean(agrees))
    )
