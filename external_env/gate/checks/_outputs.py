"""What a policy's networks make of some observations, on either API stack."""

from typing import Any

import numpy as np
import torch
import tree

from external_env.gate.checks._repeatable import Training


def logits_and_values(run: Training, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    network, batch = run.networks()["default_policy"], {"obs": torch.as_tensor(observations)}
    with torch.no_grad():
        if run.is_new:
            logits = network.forward_exploration(batch)["action_dist_inputs"]
            return logits.numpy(), network.compute_values(batch).numpy()
        return network(batch)[0].numpy(), network.value_function().numpy()


def q_values(run: Training, observations: np.ndarray, *, of_target: bool = False) -> np.ndarray:
    networks, batch = run.networks(), {"obs": torch.as_tensor(observations)}
    with torch.no_grad():
        if run.is_new:
            module = networks["default_policy"]
            forward = module.forward_target if of_target else module.compute_q_values
            return np.asarray(forward(batch)["qf_preds"])
        from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values

        model = networks["default_policy.target" if of_target else "default_policy"]
        return np.asarray(compute_q_values(run.algo.get_policy(), model, batch)[0])


def actions_of(algo: Any, observations: np.ndarray, *, explore: bool = False) -> np.ndarray:
    """Asks the runner's copy of the policy. A continuous action is on the policy's scale."""
    if not algo.config.enable_env_runner_and_connector_v2:
        return np.asarray(algo.get_policy().compute_actions(observations, explore=explore)[0])
    module, mode = algo.get_module(), "exploration" if explore else "inference"
    with torch.no_grad():
        outputs = getattr(module, f"forward_{mode}")({"obs": torch.as_tensor(observations)})
    if "actions" in outputs:
        return np.asarray(outputs["actions"])
    kind = getattr(module, f"get_{mode}_action_dist_cls")()
    policy = kind.from_logits(outputs["action_dist_inputs"])
    return np.asarray((policy if explore else policy.to_deterministic()).sample())


def weights_of(runner: Any) -> dict[str, Any]:
    if hasattr(runner, "policy_map"):
        return {k: v for _, own in sorted(runner.get_weights().items()) for k, v in own.items()}
    return dict(runner.module.get_state(inference_only=True))


def numbers(nest: Any) -> list[float]:
    return [number for leaf in tree.flatten(nest) for number in np.ravel(leaf).tolist()]
