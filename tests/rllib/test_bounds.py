"""A policy is drawn back from beyond the bounds, where every action earns the same."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.tune import register_env

from external_env.rllib import recipe
from external_env.rllib.algorithms.bounds import squared_excess
from tests.known_answers.loop import serving

SPACE = Dict(gear=Discrete(3), open=Box(0, np.inf, (1,)), valves=Box(2, 10, (2,)))
ACTIONS = {
    "gear": torch.tensor([2, 2]),
    "open": torch.tensor([[50.0], [-3.0]]),
    "valves": torch.tensor([[0.5, -1.0], [3.0, 11.0]]),
}


def excess(space, actions, *, normalize=False, clip=False, entropies=(0.0, 0.0)):
    config = {"normalize_actions": normalize, "clip_actions": clip}
    return squared_excess(lambda: actions, torch.tensor(entropies), space, config)


def test_the_bounds_are_those_on_the_policys_scale():
    assert excess(SPACE, ACTIONS, normalize=True).tolist() == [0, 3**2 + 2**2 + 10**2]
    assert excess(SPACE, ACTIONS, clip=True).tolist() == [1.5**2 + 3**2, 3**2 + 1]


def test_a_deviation_wider_than_the_bounds_is_an_excess():
    space = Dict(gear=SPACE["gear"], valves=SPACE["valves"])
    actions = {"gear": ACTIONS["gear"], "valves": torch.zeros(2, 2)}
    valves = torch.distributions.Normal(0, torch.tensor([[2, 2], [2, 2 * np.e**3]]))
    entropies = (valves.entropy().sum(-1) + np.log(3)).tolist()
    found = excess(space, actions, normalize=True, entropies=entropies)
    assert found.tolist() == pytest.approx([0, 3**2], abs=1e-4)


def test_actions_that_are_never_clipped_have_no_excess():
    assert excess(SPACE, ACTIONS) is None
    assert excess(SPACE["gear"], ACTIONS["gear"], normalize=True) is None


@pytest.mark.slow
def test_a_policy_that_starts_far_beyond_a_bound_finds_the_best_action(
    build_algo, api_stack, learning_seed
):
    def mean():
        batch = {"obs": torch.ones(1, 1)}
        if api_stack == "old":
            return algo.get_policy().model(batch)[0][0, 0].item()
        return algo.get_module().forward_inference(batch)["action_dist_inputs"][0, 0].item()

    register_env("valve", lambda _: serving("valve"))
    config = recipe("ppo", stack=api_stack, seed=learning_seed).environment("valve")
    algo = build_algo(config.training(train_batch_size=250, minibatch_size=50))
    owner = algo if api_stack == "old" else algo.learner_group
    weights = owner.get_weights()
    (name,) = [name for name, each in weights["default_policy"].items() if each.shape == (2,)]
    weights["default_policy"][name] = np.float32([4, -2])
    owner.set_weights(weights)
    if api_stack == "new":
        algo.get_module().set_state(weights["default_policy"])
    assert mean() > 3.9
    for _ in range(13):
        algo.train()
    assert mean() == pytest.approx(0.7, abs=0.15)  # The best opening, 85 of 100.
