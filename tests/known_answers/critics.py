"""Reads what a run's critic makes of the last of some observations, in the rewards' own unit."""

from pathlib import Path

import numpy as np
import torch
import tree
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.policy.policy import Policy


@torch.no_grad()
def value_of(run, algo, policy_id, observations, action):
    """An algorithm that learns action values is asked about ``action``, on the policy's scale."""
    rows = torch.tensor(np.array([np.concatenate(tree.flatten(each)) for each in observations]))
    checkpoint = Path(run, "checkpoint")
    if (checkpoint / "policies").is_dir():
        policy = Policy.from_checkpoint(str(checkpoint / "policies" / policy_id))
        return float(_on_old_stack(policy, algo, rows, action)) * _reward_unit(policy)
    module = RLModule.from_checkpoint(checkpoint / "learner_group/learner/rl_module" / policy_id)
    return float(_on_new_stack(module, algo, rows, action)) * _reward_unit(module)


def _reward_unit(owner):
    return getattr(getattr(owner, "reward_scale", None), "unit", 1)


def _on_new_stack(module, algo, rows, action):
    batch = {"obs": rows}
    if module.is_stateful():
        state = tree.map_structure(lambda each: each[None], module.get_initial_state())
        batch = {"obs": rows[None], "state_in": state}
    if algo == "dqn":
        return module.compute_q_values(batch)["qf_preds"].reshape(len(rows), -1)[-1, action]
    if algo != "sac":
        return module.compute_values(batch).ravel()[-1]
    batch = getattr(module, "scaled", dict)(batch)
    if np.ndim(action):
        return module.compute_q_values(batch | {"actions": torch.tensor(action)[None]})
    return module.compute_q_values(batch)[0, action]


def _on_old_stack(policy, algo, rows, action):
    model, state = policy.model, [each[None] for each in policy.model.get_initial_state()]
    if algo == "dqn":
        return policy.compute_single_action(rows[-1].numpy())[2]["q_values"][action]
    features, _ = model({"obs": rows}, state, torch.tensor([len(rows)]) if state else None)
    if algo != "sac":
        return model.value_function()[-1]
    if np.ndim(action):
        return model.get_q_values(features, torch.tensor(action)[None])[0]
    return model.get_q_values(features)[0][0, action]
