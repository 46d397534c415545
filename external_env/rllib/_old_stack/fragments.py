"""Keeps the fragments of an old-stack batch apart, so that each bootstraps from its own end."""

from typing import Any

import numpy as np
import tree
from ray.rllib.evaluation.postprocessing import compute_bootstrap_value
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.numpy import convert_to_numpy

from external_env.rllib.algorithms.targets import BatchSteps
from external_env.rllib.runners.actions import ACTION_LOGGED

_ENDS_FRAGMENT = "ends_fragment"


def mark_fragment(policy: Any, fragment: SampleBatch) -> SampleBatch:
    """Adds the columns that ``steps_of`` needs, once the fragments have been joined."""
    fragment = compute_bootstrap_value(fragment, policy)
    count = len(fragment[SampleBatch.REWARDS])
    fragment[_ENDS_FRAGMENT] = np.arange(count) == count - 1
    if ACTION_LOGGED not in fragment:  # RLlib's own worker has sampled it.
        fragment[ACTION_LOGGED] = np.zeros(count, bool)
    return fragment


def steps_of(batch: SampleBatch, values: Any = None, is_real: Any = None) -> BatchSteps:
    """Takes the critic's present ``values``, if they may differ from those that the worker saw."""

    def column(name: str) -> Any:
        return convert_to_numpy(batch[name])

    seen, bootstrapped = column(SampleBatch.VF_PREDS), column(SampleBatch.VALUES_BOOTSTRAPPED)
    values = seen if values is None else convert_to_numpy(values)
    is_last = column(_ENDS_FRAGMENT).astype(bool)
    is_last[-1] = True  # A minibatch may end within a fragment.
    leaves = tree.flatten(column(SampleBatch.OBS))
    return BatchSteps(
        observations=np.hstack([each.reshape(len(values), -1) for each in leaves]),
        rewards=column(SampleBatch.REWARDS),
        values=values,
        next_values=np.where(is_last, bootstrapped, np.roll(values, -1)),
        is_terminated=column(SampleBatch.TERMINATEDS).astype(bool),
        is_last=is_last,
        is_logged=column(ACTION_LOGGED).astype(bool),
        is_real=np.ones(len(values), bool) if is_real is None else convert_to_numpy(is_real),
    )
