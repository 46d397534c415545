"""Small learning tests, each beside a control that lacks the feature and must fail."""

import gymnasium as gym
import pytest
import torch

from external_env import ServingFailed
from external_env.rllib import recipe
from external_env.testing import assert_learns
from serving_adapters import MultiAgentServing, PartOffPolicyServing
from tests import games
from tests.helpers import creator

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_ray")]


@pytest.fixture
def learns(learning_seed):
    def attempt(make, **options):
        try:
            steps = assert_learns(make, seed=learning_seed, **{"algo": "pg"} | options)
        except AssertionError as miss:
            print(miss)
            return False
        print(f"seed {learning_seed}: {steps} steps")
        return True

    return attempt


def quickly(config, lr=0.02, **model):
    config.training(train_batch_size=100, lr=lr, gamma=0.0)
    model = {"fcnet_hiddens": [64]} | model
    if config.enable_env_runner_and_connector_v2:
        return config.rl_module(model_config=model)
    return config.training(model=model)


@pytest.mark.parametrize("game", [games.SimultaneousCues, games.CuesInTurns])
@pytest.mark.parametrize("apart", [True, False], ids=["own policies", "control"])
@pytest.mark.extended(
    "new-control-SimultaneousCues", "old-control-SimultaneousCues", "old-control-CuesInTurns"
)
def test_two_players_need_a_policy_each(learns, api_stack, game, apart):
    def configure(config):
        quickly(config)
        if apart:
            config.multi_agent(
                policies={"copier", "flipper"}, policy_mapping_fn=lambda a, *_, **__: a
            )

    def make(seed) -> MultiAgentServing:
        return MultiAgentServing(game(), seed=seed)

    assert (
        learns(make, stop_return=6, max_steps=2000, stack=api_stack, configure=configure) == apart
    )


@pytest.mark.parametrize("use_lstm", [True, False], ids=["lstm", "control"])
@pytest.mark.extended("old-control")
def test_recall_needs_memory(learns, api_stack, use_lstm):
    def configure(config):
        quickly(config, lr=0.005, use_lstm=use_lstm, lstm_cell_size=64, max_seq_len=3)

    options = {"stop_return": 0.8, "max_steps": 4000, "stack": api_stack, "configure": configure}
    assert learns(games.Recall, **options) == use_lstm


@pytest.mark.parametrize("uses_step", [True, False], ids=["step", "control"])
@pytest.mark.extended("old-control")
def test_late_scores_need_their_step(learns, api_stack, uses_step):
    def make(seed):
        return games.LateScores(seed, uses_step)

    options = {"stop_return": 5, "max_steps": 2500, "stack": api_stack, "configure": quickly}
    assert learns(make, **options) == uses_step


@pytest.mark.parametrize("algo_name", ["pg", "ppo", "impala"])
def test_a_masked_action_is_never_served(build_algo, learning_seed, algo_name):
    env_class = creator(lambda: games.MaskedArms(learning_seed))
    config = recipe(algo_name, seed=learning_seed, masked=True).environment(env_class)
    algo = build_algo(config.training(lr=0.005))
    returns = [algo.train()["env_runners"]["episode_return_mean"] for _ in range(6)]
    assert returns[-1] > 1.9


def test_without_masking_a_masked_action_is_served(build_algo):
    env_class = creator(lambda: games.MaskedArms(0))
    with pytest.raises(ServingFailed, match="a masked action was served"):
        build_algo(recipe("pg", seed=0).environment(env_class)).train()


@pytest.mark.parametrize(("stack", "sees"), [("new", True), ("old", True), ("new", False)])
@pytest.mark.extended("new-False", "old-False", "old-True")
def test_sac_learns_to_aim_with_a_fifth_of_its_actions_logged(learns, stack, sees):
    """The logged shots alone cost 0.6. Blind, the best is -2.2."""

    def make(seed):
        env = gym.wrappers.TransformObservation(games.Aim(), lambda target: target * sees, None)
        return PartOffPolicyServing(env, 0.2, seed=seed)

    def configure(config):
        config.training(num_steps_sampled_before_learning_starts=100)

    options = {"stop_return": -1.7, "max_steps": 1000, "configure": configure}
    assert learns(make, algo="sac", stack=stack, **options) == sees


def test_sacs_critics_do_not_saturate(build_algo, learning_seed):
    """On seed 9, critics with RLlib's tanh layers give one value for everything, and stay so."""
    seed = 9 + learning_seed
    env_class = creator(lambda: PartOffPolicyServing(games.Aim(), 0.2, seed=seed))
    config = recipe("sac", seed=seed).environment(env_class)
    algo = build_algo(config.training(num_steps_sampled_before_learning_starts=100))
    for _ in range(2):
        algo.train()
    module = algo.learner_group._learner.module["default_policy"]
    shots = {"obs": torch.tensor([[0.5], [0.5]]), "actions": torch.tensor([[0.4], [-0.6]])}
    hit, miss = (module.compute_q_values(module.scaled(shots)) * module.reward_scale.unit).tolist()
    print(f"seed {seed}: a hit is worth {hit:.1f} (truly 0), a miss {miss:.1f} (truly -5)")
    assert hit - miss > 1
