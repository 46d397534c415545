"""What every kind of policy does with an action, whether it was chosen here or elsewhere."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tree

from external_env._core.records import NO_VERSION, Observations, PolicyOutput
from external_env._inference.action_scale import ActionScale
from external_env._inference.actor import DIST_INPUTS
from external_env._spaces.layout import Value
from external_env._spaces.spaces import Agent
from external_env.errors import ConfigurationError

# Our columns in a batch.
ACTION_LOGGED = "action_logged"
BEHAVIOR_LOGP = "behavior_logp"

# A client's numbers that are further than this from our own did not come from recent weights. They
# are not stored, because the ratio of the two probabilities could overflow in a learner.
_LARGEST_DRIFT = 20.0


def chosen(
    scale: ActionScale, drawn: Value, for_env: Value, logp: float, version: int, *, is_greedy: bool
) -> PolicyOutput:
    """Describes an action from RLlib's connectors. ``drawn`` is on the policy's scale."""
    layout = scale.layout
    actions = scale.to_env([np.asarray(part)[None] for part in layout.split(for_env)])
    unclipped = None
    if layout.has_continuous:
        rows = [
            np.reshape(part, (1, *leaf.shape))
            for part, leaf in zip(layout.split(drawn), scale.policy_leaves, strict=True)
        ]
        unclipped = scale.to_env(scale.unsquash(rows), clip=False)
        # A connector of the user's may have changed the action, so only clipping is undone.
        if all(leaf.contains(r).all() for leaf, r in zip(layout.leaves, unclipped, strict=True)):
            unclipped = None
    logp = float(scale.to_env_logp(logp, is_greedy=is_greedy))
    return PolicyOutput(actions, logp, version, unclipped)


def in_place_of(sampled: Value, scale: ActionScale, output: PolicyOutput) -> Value:
    """Returns an action on the policy's scale, with the types of one that the policy sampled."""
    rows = scale.to_policy(output.unclipped or output.actions)
    parts = tree.flatten(scale.layout.nest([each[0] for each in rows]))
    typed = [
        np.asarray(part, np.asarray(model).dtype).reshape(np.shape(model))[()]
        for part, model in zip(parts, tree.flatten(sampled), strict=True)
    ]
    return tree.unflatten_as(sampled, typed)


def as_sampled(
    scale: ActionScale,
    logged: PolicyOutput,
    logp: np.ndarray,
    dist_inputs: np.ndarray | None,
    *,
    is_greedy: bool,
) -> tuple[np.ndarray, Any]:
    """Returns the log-probabilities and the distributions to store for actions from elsewhere.

    ``logp`` and ``dist_inputs`` are the present policy's, with a row for each action. PPO and
    IMPALA learn best from those when a caller chose. But a client with local inference drew its
    actions under its own weights.
    """
    if logged.version == NO_VERSION:
        return logp, dist_inputs
    # RLlib stores 0 for a greedy action, however unlikely it is. A continuous one comes with NaN.
    was_greedy = is_greedy & (np.nan_to_num(logged.logp) == 0)
    uploaded_logp = np.where(was_greedy, 0.0, logged.logp + scale.log_unsquash)
    is_near = was_greedy | (np.abs(uploaded_logp - logp) < _LARGEST_DRIFT)
    uploaded = logged.extras.get(DIST_INPUTS)
    if dist_inputs is not None and uploaded is not None and uploaded.shape == dist_inputs.shape:
        is_taken = is_near & (np.abs(uploaded - dist_inputs).max(axis=1) < _LARGEST_DRIFT)
        dist_inputs = np.where(is_taken[:, None], uploaded, dist_inputs)
    return np.where(is_near, uploaded_logp, logp), dist_inputs


def one_as_drawn(
    scale: ActionScale, logged: PolicyOutput, logp: float, dist_inputs: Any, *, is_greedy: bool
) -> tuple[np.float32, Any]:
    """Does what ``as_sampled`` does, for a single action."""
    rows = None if dist_inputs is None else np.asarray(dist_inputs)[None]
    logps, rows = as_sampled(scale, logged, np.array([logp]), rows, is_greedy=is_greedy)
    return np.float32(logps[0]), None if rows is None else rows[0]


def choice_columns(output: PolicyOutput) -> dict[str, Any]:
    """Returns our own columns for an output of one row."""
    return {
        ACTION_LOGGED: np.bool_(output.version == NO_VERSION),
        BEHAVIOR_LOGP: np.float32(np.ravel(output.logp)[0]),
    }


def by_entry(
    observations: Sequence[Observations], rows: Iterable[PolicyOutput]
) -> list[PolicyOutput]:
    """Joins the outputs for single events into one output for each entry of a request."""
    remaining = iter(rows)
    return [PolicyOutput.join([next(remaining) for _ in each.events]) for each in observations]


def unknown_policy(agent: Agent, policy: Any, known: Iterable[str]) -> ConfigurationError:
    return ConfigurationError(
        f"policy_mapping_fn maps agent {agent!r} to {policy!r}, but the policies are {list(known)}."
    )
