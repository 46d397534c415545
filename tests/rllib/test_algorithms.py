"""What our algorithms mend in RLlib's, beside the answers that they learn."""

import copy
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.tune import register_env

from external_env import ConfigurationError, ExternalEnvWarning, rllib
from external_env._core.batching import BatchSize, Unit
from external_env._spaces.spaces import Spaces
from external_env.rllib import ExternalEnvRunner, recipe
from external_env.rllib.algorithms.objective import Objective
from external_env.rllib.algorithms.training_step import sample_batches
from external_env.rllib.recipes import flatten_unless_box
from external_env.training.config import config_for
from external_env.training.settings import Settings
from mock_envs import MockEnv
from serving_adapters import MultiServing, SimpleOffPolicyServing, SimpleServing
from tests.helpers import NUMBER, creator, wait_until
from tests.rllib.test_scales import Meter, small, weights_of
from tests.training.plants import Pair, Tank

pytestmark = pytest.mark.slow

METER = {"reward": 1000, "reading": 1000, "is_continuous": True}


def learned(algo):
    """Returns all that an algorithm has learned or scheduled."""
    if algo.config.enable_rl_module_and_learner:
        learner = algo.learner_group._learner
        names = "curr_log_alpha", "curr_kl_coeffs_per_module"
        others = [
            getattr(learner, n)["default_policy"].item() for n in names if hasattr(learner, n)
        ]
        rates = [each.param_groups[0]["lr"] for each in learner._named_optimizers.values()]
        return learner.module.get_state(), others, rates
    policy = algo.get_policy()
    models = policy.model, *getattr(policy, "target_models", {}).values()
    weights = tree.map_structure(np.array, [model.state_dict() for model in models])
    rates = [each.param_groups[0]["lr"] for each in policy._optimizers]
    return weights, getattr(policy, "kl_coeff", None), rates


@pytest.mark.parametrize("algo_name", ["ppo", "sac"])
def test_a_restore_brings_back_all_that_was_learned(build_algo, api_stack, algo_name, tmp_path):
    config = small(algo_name, api_stack, max_steps=1000).environment(Meter, env_config=METER)
    if algo_name == "sac":
        config.reporting(min_sample_timesteps_per_iteration=40)
        config.training(num_steps_sampled_before_learning_starts=60)
    algo = build_algo(config.training(kl_coeff=0.2) if algo_name == "ppo" else config)
    fresh = learned(algo)
    algo.train()
    algo.train()
    algo.save(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        np.testing.assert_equal(learned(restored), learned(algo))
        assert algo_name == "sac" or restored._has_acted  # Or logged steps would stop it now.
        assert learned(algo)[1:] != fresh[1:] or (algo_name, api_stack) == ("sac", "old")
        if algo_name == "sac":  # Its buffer is empty, and a few steps would be overfitted.
            restored.training_step()
            np.testing.assert_equal(learned(restored), learned(algo))
    finally:
        restored.stop()


@pytest.mark.parametrize("algo_name", ["pg", "ppo", "impala"])
@pytest.mark.extended("old-pg", "new-pg", "old-impala", "old-ppo")
def test_an_algorithm_that_never_gets_to_act_names_one_that_can_learn(
    build_algo, api_stack, algo_name
):
    config = recipe(algo_name, stack=api_stack).training(max_logged_steps=1500)
    algo = build_algo(config.environment(creator(lambda: SimpleOffPolicyServing(MockEnv(50), 1))))
    with pytest.raises(ConfigurationError, match=r"came from log_action.*Use dqn .* or sac"):
        [algo.train() for _ in range(6)]


@pytest.mark.parametrize("stock", [PPOConfig, APPOConfig, IMPALAConfig, SACConfig])
def test_a_stock_config_is_told_of_our_class(build_algo, stock):
    def build(kind):
        config = kind().environment(Meter, env_config=METER).learners(num_learners=0)
        build_algo(config.env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=0))

    with pytest.warns(ExternalEnvWarning, match=rf"Use external_env\.rllib\.{stock.__name__},"):
        build(stock)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ExternalEnvWarning)
        build(getattr(rllib, stock.__name__))


def test_an_error_on_the_learners_thread_reaches_the_trainer(build_algo):
    algo = build_algo(recipe("impala").environment(Meter, env_config=METER))
    algo.learner_group._learner.compute_losses = lambda **_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        algo.train()


def test_the_old_stack_trains_on_every_step_of_uneven_workers(build_algo):
    config = small("ppo", "old").environment(Meter, env_config=METER)
    algo = build_algo(config.env_runners(num_env_runners=2, rollout_fragment_length=32))
    sizes = {1: 70, 2: 25}

    def make_uneven(worker):
        size = BatchSize(sizes[worker.worker_index], Unit.STEPS)
        worker._sampling.default_size = lambda: size

    algo.env_runner_group.foreach_env_runner(make_uneven, local_env_runner=False)
    assert algo.train()["num_env_steps_trained"] == 95
    assert sorted(batch.count for batch in sample_batches(algo)) == [25, 70]


OPTIONS = {
    "memory": {"use_lstm": True, "lstm_cell_size": 4},
    "layers": {"fcnet_use_layernorm": True, "head_fcnet_hiddens": [4], "fcnet_activation": "swish"},
    "heads": {"free_log_std": True, "vf_share_layers": True, "fcnet_kernel_initializer": "eye_"},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("algo_name", ["ppo", "pg", "dqn", "appo", "sac"])
@pytest.mark.extended(*(f"{a}-{o}" for a in ("pg", "appo", "sac") for o in ("layers", "heads")))
def test_the_default_models_options_train_or_are_refused(build_algo, algo_name, options):
    config = recipe("appo") if algo_name == "appo" else small(algo_name, "new")
    config.environment(Meter, env_config=METER | {"is_continuous": algo_name != "dqn"})
    config.rl_module(model_config=config._model_config | OPTIONS[options])
    if (algo_name, options) == ("sac", "memory"):
        with pytest.raises(ConfigurationError, match="SAC has no recurrent network\\. Use PPO"):
            build_algo(config)
        return
    if (algo_name, options) == ("sac", "heads"):
        with pytest.raises(ConfigurationError, match="it cannot take free_log_std"):
            build_algo(config.copy())
        config.rl_module(model_config=config._model_config | {"free_log_std": False})
    algo = build_algo(config)
    algo.train()
    assert algo.learner_group.get_weights()["default_policy"]["observation_scale.count"] > 0


def test_a_rate_outranks_the_old_stacks_schedule_from_a_recipe():
    assert recipe(stack="old", max_steps=1000).training(lr=1e-5).lr_schedule is None
    settings = Settings(stack="old", max_steps=1000, policies={"slow": {"agents": "*", "lr": 1e-5}})
    config = config_for(settings, Spaces.multi(NUMBER, NUMBER, ["a"]))
    assert config.lr_schedule is not None
    assert config.policies["slow"].config == {"lr": 1e-5, "lr_schedule": None, "model": {}}


class WithoutCritic(FullyConnectedNetwork):
    value_function = ModelV2.value_function


def adam_settings(algo):
    if algo.config.enable_rl_module_and_learner:
        optimizer = algo.learner_group._learner.get_optimizer()
    else:
        (optimizer,) = algo.get_policy()._optimizers
    (group,) = optimizer.param_groups
    return group


@pytest.mark.parametrize("algo_name", ["pg", "impala"])
def test_the_optimizer_has_the_recipes_momentum_and_falling_rate(build_algo, api_stack, algo_name):
    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    algo = build_algo(recipe(algo_name, stack=api_stack, max_steps=400).environment("mock"))
    group = adam_settings(algo)
    first = float(group["lr"])
    wait_until(lambda: algo.train() and group["lr"] == pytest.approx(first / 10))
    assert group["betas"] == (0.5, 0.999)


def test_a_restore_keeps_the_momentum_of_the_config(build_algo, api_stack, tmp_path):
    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    config = recipe("pg", stack=api_stack).environment("mock")
    build_algo(config.copy()).save(tmp_path)
    algo = build_algo(config.training(adam_beta1=0.7))
    algo.restore(str(tmp_path))
    assert adam_settings(algo)["betas"] == (0.7, 0.999)


@pytest.mark.parametrize("value", [-0.1, 1, "high", float("nan")])
@pytest.mark.parametrize(("algo", "name"), [("pg", "adam_beta1"), ("sac", "target_entropy_share")])
def test_a_share_outside_its_range_is_refused(algo, name, value):
    with pytest.raises(ConfigurationError, match=f"^{name} is {value!r}, but it must be"):
        recipe(algo).training(**{name: value}).validate()


def test_an_earlier_state_replaces_the_weights_and_counts_as_a_later_version(build_algo):
    def held():
        state = algo.env_runner.get_state(components=["rl_module"])
        return state["rl_module"], state["weights_seq_no"]

    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    algo = build_algo(recipe("pg").environment("mock"))
    algo.train()
    state, (earlier, _) = copy.deepcopy((algo.get_state(), held()))
    algo.train()
    _, later_version = held()
    algo.set_state(state)
    weights, version = held()
    np.testing.assert_equal(weights, earlier)
    assert version > later_version  # Otherwise a client with local inference would keep its own.


@pytest.mark.parametrize("algo_name", ["appo", "impala"])
@pytest.mark.extended("old-appo", "new-impala")
def test_batches_that_wait_for_the_learner_thread_do_not_change_restored_weights(
    build_algo, api_stack, algo_name, tmp_path, monkeypatch
):
    def slow_loss(*args, loss=Objective.loss, **kwargs):
        begun.set()
        time.sleep(0.1)
        return loss(*args, **kwargs)

    begun = threading.Event()
    config = small(algo_name, api_stack).reporting(min_sample_timesteps_per_iteration=600)
    algo = build_algo(config.environment(Meter, env_config=METER))
    algo.save(str(tmp_path))
    saved = copy.deepcopy(weights_of(algo))
    monkeypatch.setattr(Objective, "loss", slow_loss)
    wait_until(lambda: algo.train() and begun.is_set())
    algo.restore(str(tmp_path))
    time.sleep(0.5)
    np.testing.assert_equal(weights_of(algo), saved)

    def has_learned():
        pairs = zip(tree.flatten(weights_of(algo)), tree.flatten(saved), strict=True)
        return not all(np.array_equal(*pair) for pair in pairs)

    wait_until(lambda: algo.train() and has_learned())
    algo.restore(str(tmp_path))
    algo.stop()
    np.testing.assert_equal(weights_of(algo), saved)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_learner_thread_that_dies_after_an_update_stops_the_trainer(build_algo):
    algo = build_algo(small("appo", "new").environment(Meter, env_config=METER))
    algo.learner_group._learner.after_gradient_based_update = lambda **_: 1 / 0
    with pytest.raises(RuntimeError, match="The learner's thread has died"):
        wait_until(lambda: not algo.train())


def test_set_weights_reaches_the_learner_and_the_runner(build_algo, monkeypatch):
    # RLlib calls this, which raises only the first time in a process.
    monkeypatch.setattr(ExternalEnvRunner, "set_weights", lambda *_: 1 / 0, raising=False)
    algo = build_algo(small("pg", "new").environment(Meter, env_config=METER))
    weights = tree.map_structure(lambda each: each + 1, algo.get_weights())
    algo.set_weights(weights)
    np.testing.assert_equal(algo.get_weights(), weights)
    held = algo.env_runner.module.get_state()
    np.testing.assert_equal(held, {name: weights["default_policy"][name] for name in held})


def test_sac_aims_at_a_share_of_the_largest_entropy_of_discrete_actions(build_algo, api_stack):
    register_env("mock", lambda _: SimpleServing(MockEnv(25)))
    config = recipe("sac", stack=api_stack).environment("mock")
    if api_stack == "new":  # The option means nothing with these actions, so it is not refused.
        config.rl_module(model_config=config._model_config | {"free_log_std": True})
    algo = build_algo(config)
    if api_stack == "new":
        target = algo.learner_group._learner.target_entropy["default_policy"]
    else:
        target = algo.get_policy().model.target_entropy
    assert target.item() == pytest.approx(0.2 * np.log(2))


def test_pg_trains_an_old_stack_model_that_has_no_critic(build_algo):
    config = small("pg", "old").training(model={"custom_model": WithoutCritic})
    algo = build_algo(config.environment(Meter, env_config=METER))
    before = tree.map_structure(np.copy, algo.get_weights()["default_policy"])
    algo.train()
    name = "_logits._model.0.bias"
    assert (algo.get_weights()["default_policy"][name] != before[name]).all()


def test_a_connector_factory_may_be_told_nothing_as_on_ray_2_46():
    assert flatten_unless_box(None) == []


class PaysItsAction(MockEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def test_weights_that_are_written_into_the_module_make_open_episodes_stale():
    runner = ExternalEnvRunner(
        config=recipe("ppo").env_runners(explore=False),
        env_creator=lambda _: MultiServing(lambda: PaysItsAction(6), seed=0),
    )
    try:
        for action in 0, 1:
            with torch.no_grad():
                runner.module.pi.net.mlp[-1].bias.copy_(50 * (torch.arange(2) == action))
            assert [each.get_return() for each in runner.sample(num_episodes=10)] == [
                6 * action
            ] * 10
    finally:
        runner.stop()


def test_dqn_goes_on_without_a_removed_policy_and_leaves_a_frozen_one_alone(build_algo):
    config = recipe("dqn", multi_agent=True).environment(Pair)
    config.multi_agent(
        policies={"trained", "frozen", "removed"},
        policies_to_train=["trained", "removed"],
        policy_mapping_fn=lambda agent, *_, **__: {"red": "removed"}.get(agent, "trained"),
    )
    config.training(num_steps_sampled_before_learning_starts=0)
    algo = build_algo(config.reporting(min_sample_timesteps_per_iteration=16))
    algo.train()
    bias = algo.get_module("frozen").af.net.mlp[-1].bias.data.fill_(7)
    algo.remove_module(
        "removed",
        new_agent_to_module_mapping_fn=lambda agent, *_, **__: "trained",
        new_should_module_be_updated=["trained"],
    )
    assert algo.train()["learners"]["trained"]["qf_loss"] >= 0
    assert bias.tolist() == [7, 7]


def test_returns_may_be_longer_than_a_fragment_only_where_the_buffer_joins_them():
    recipe("sac").training(n_step=3).validate()
    with pytest.raises(ConfigurationError, match="Raise rollout_fragment_length from 2"):
        recipe("sac", stack="old").training(n_step=3).validate()


@pytest.mark.parametrize("algo_name", ["dqn", "sac"])
def test_each_update_gives_its_steps_new_priorities(build_algo, algo_name):
    env = {"env": Meter, "env_config": METER} if algo_name == "sac" else {"env": Tank}
    config = small(algo_name, "new").environment(**env)
    algo = build_algo(config.training(replay_buffer_config={"alpha": 0.6}))
    heard, buffer = [], algo.local_replay_buffer
    update = buffer.update_priorities
    buffer.update_priorities = lambda errors: (heard.append(errors), update(errors))
    algo.train()
    algo.train()
    size = algo.config.total_train_batch_size
    assert {each["default_policy"].shape for each in heard} == {(size,)}
    assert np.ptp(buffer.sample(algo.config, lambda *_: True)["default_policy"]["weights"]) > 0.1
