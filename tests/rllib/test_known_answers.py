"""Learners arrive at values that can be worked out on paper, and controls at other ones."""

import numpy as np
import pytest
import torch
from ray.tune import register_env

from external_env.rllib import recipe
from mock_envs import BanditEnv, MockEnv
from serving_adapters import SimpleOffPolicyServing, SimpleServing

pytestmark = pytest.mark.slow

GAMMA = 0.5
OBSERVATION = torch.ones(1, 1)


@pytest.fixture
def trained(build_algo, api_stack, learning_seed):
    def train(algo_name, make_env, iterations, **training):
        register_env("probe", lambda _: make_env())
        config = recipe(algo_name, stack=api_stack, seed=learning_seed).environment("probe")
        algo = build_algo(config.training(gamma=GAMMA, **training))
        for _ in range(iterations):
            algo.train()
        return algo

    return train


@torch.no_grad()
def state_value(ppo):
    if ppo.config.enable_rl_module_and_learner:
        module = ppo.learner_group._learner.module["default_policy"]
        return module.compute_values({"obs": OBSERVATION}).item()
    model = ppo.get_policy().model
    model({"obs": OBSERVATION})
    return model.value_function().item()


@torch.no_grad()
def action_values(dqn):
    if dqn.config.enable_rl_module_and_learner:
        return dqn.env_runner.module.compute_q_values({"obs": OBSERVATION})["qf_preds"][0].tolist()
    return dqn.get_policy().compute_single_action(OBSERVATION[0].numpy())[2]["q_values"].tolist()


def train_dqn(trained, make_env):
    return trained(
        "dqn",
        make_env,
        3,
        scale_rewards=False,
        num_steps_sampled_before_learning_starts=40,
        target_network_update_freq=40,
    )


# One step pays 1. Cut off, the state is worth 1 + 1/2 + 1/4 + ...; terminated, the control, just 1.
ENDINGS = pytest.mark.parametrize(("truncate", "value"), [(True, 1 / (1 - GAMMA)), (False, 1)])


@ENDINGS
def test_ppo_bootstraps_from_truncated_episodes_alone(trained, truncate, value):
    training = {"train_batch_size": 20, "minibatch_size": 20, "num_epochs": 10, "vf_loss_coeff": 1}
    ppo = trained("ppo", lambda: SimpleServing(MockEnv(1, truncate=truncate)), 20, **training)
    assert state_value(ppo) == pytest.approx(value, abs=0.15)


@ENDINGS
@pytest.mark.extended("old-True-2.0", "old-False-1")
def test_dqn_bootstraps_from_truncated_episodes_alone(trained, truncate, value):
    dqn = train_dqn(trained, lambda: SimpleServing(MockEnv(1, truncate=truncate)))
    assert max(action_values(dqn)) == pytest.approx(value, abs=0.15)


class LogsTheNextArm(SimpleOffPolicyServing):
    """The control: what it logs is not what it pulls."""

    def log_action(self, episode_id, observation, action):
        super().log_action(episode_id, observation, (action + 1) % 3)


@pytest.mark.parametrize(
    ("adapter", "values"), [(SimpleOffPolicyServing, [0, 1, 0.5]), (LogsTheNextArm, [0.5, 0, 1])]
)
@pytest.mark.extended("old-LogsTheNextArm-values1", "old-SimpleOffPolicyServing-values0")
def test_dqn_finds_the_best_action_from_logged_actions_alone(trained, adapter, values):
    def make_env():
        rng = np.random.default_rng(0)
        # The logger likes the worst arm best, so copying it would not pass.
        return adapter(BanditEnv([0, 1, 0.5]), lambda _: rng.choice(3, p=[0.6, 0.2, 0.2]))

    assert action_values(train_dqn(trained, make_env)) == pytest.approx(values, abs=0.15)
