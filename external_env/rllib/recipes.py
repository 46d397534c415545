"""Settings for each algorithm, tuned on the whole learning suite and for no single problem."""

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from external_env.errors import ConfigurationError
from external_env.rllib import internals
from external_env.rllib.dqn import DQNConfig
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.masking import MaskedAPPORLModule, MaskedDQNRLModule, MaskedRLModule
from external_env.rllib.modules import PPORLModule
from external_env.rllib.multi_agent_runner import ExternalMultiAgentEnvRunner
from external_env.rllib.pg import PGConfig
from external_env.rllib.ppo import PPOConfig
from external_env.rllib.sac import SACConfig
from external_env.rllib.vtrace import APPOConfig, IMPALAConfig

SHARED_POLICY = "shared"
_MASKED_MODULES = {
    "pg": (MaskedRLModule, PPOCatalog),
    "dqn": (MaskedDQNRLModule, DQNCatalog),
    "ppo": (MaskedRLModule, PPOCatalog),
    "appo": (MaskedAPPORLModule, PPOCatalog),
    "impala": (MaskedRLModule, PPOCatalog),
}
# Thirty years. By default, the old stack's learner thread dies after five minutes without data.
_LEARNER_WAIT_S = 1e9
# The old stack draws from its replay buffer one step at a time, so larger batches are slow.
_OLD_REPLAY_BATCH = 64
_USUAL_STEPS = 20_000
_EXPLORING_SHARE = 0.3
# The learning rate does not fall to 0, since a run may be resumed for more steps.
_LAST_SHARE_OF_RATE = 0.1
# With only one or two updates for each batch, Adam's usual momentum overshoots the best action.
_LOW_MOMENTUM = 0.5

_Recipe = tuple[AlgorithmConfig, dict[str, Any]]
"""A config, and the options of its network."""


def recipe(
    algo: str = "ppo",
    *,
    stack: str = "new",
    seed: int | None = None,
    multi_agent: bool = False,
    masked: bool = False,
    normalize: bool = True,
    scale_rewards: bool = True,
    max_steps: int | None = None,
) -> AlgorithmConfig:
    """Returns a tuned RLlib config that samples an ``ExternalEnv`` in the trainer's process.

    Args:
        algo: ``"pg"``, ``"dqn"``, ``"ppo"``, ``"sac"``, ``"appo"`` or ``"impala"``. For an env
            that logs all its actions, it may also be ``"bc"``, ``"marwil"`` or ``"cql"``.
        stack: RLlib's ``"new"`` or ``"old"`` API stack.
        seed: For the trainer. The env takes its own.
        multi_agent: For an ``ExternalMultiAgentEnv``. All agents get the policy ``"shared"``.
        masked: Never choose an action that is 0 in the observation's ``"action_mask"``.
        normalize: Learn the observations' mean and deviation, and scale them by those. The
            scale is a layer of the network, so checkpoints and exported files hold it.
        scale_rewards: Learn the rewards' size too, so that their unit does not matter.
        max_steps: How many steps are going to be trained on. The recipe's schedules, such as DQN's
            exploration, then run over that many. It stops nothing.

    Returns:
        A config that can be changed like any other.

    Raises:
        ConfigurationError: There is no such recipe, or the options do not go together.

    Example:
        >>> algo = recipe("ppo", seed=0).environment(Plant).build_algo()
    """
    if algo not in _RECIPES:
        raise ConfigurationError(f"There is no recipe for {algo!r}. Choose from {list(_RECIPES)}.")
    if stack not in ("new", "old"):
        raise ConfigurationError(f"stack is {stack!r}. Choose 'new' or 'old'.")
    if masked and algo not in _MASKED_MODULES:
        raise ConfigurationError(f"{algo!r} takes no mask. Choose from {list(_MASKED_MODULES)}.")
    config, network = _RECIPES[algo](stack, max_steps)
    config.training(normalize=normalize, scale_rewards=scale_rewards)
    config.debugging(seed=seed).env_runners(num_env_runners=0)
    config.fault_tolerance(delay_between_env_runner_restarts_s=1.0)
    if multi_agent:
        config.multi_agent(policies={SHARED_POLICY}, policy_mapping_fn=shared_policy)
    if stack == "old":
        return _on_old_stack(config.training(model=network), masked=masked)
    if masked:
        module, catalog = _MASKED_MODULES[algo]
        config.rl_module(rl_module_spec=RLModuleSpec(module, catalog_class=catalog))
    flatten = functools.partial(_flatten, multi_agent=multi_agent, masked=masked)
    return config.rl_module(model_config=network).env_runners(
        env_runner_cls=ExternalMultiAgentEnvRunner if multi_agent else ExternalEnvRunner,
        env_to_module_connector=flatten if multi_agent or masked else flatten_unless_box,
    )


def _on_old_stack(config: AlgorithmConfig, *, masked: bool) -> AlgorithmConfig:
    from external_env.rllib._old_stack.masking import use_masked_model
    from external_env.rllib.rollout_worker import ExternalRolloutWorker

    if masked:
        use_masked_model(config)
    return config.env_runners(env_runner_cls=ExternalRolloutWorker)


def shared_policy(*_: Any, **__: Any) -> str:
    return SHARED_POLICY


def own_policy(agent: Any, *_: Any, **__: Any) -> str:
    return policy_id(agent)


def policy_id(name: object) -> str:
    """A policy's id is a folder's name in a checkpoint, so what that cannot hold is %-encoded."""
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.', lambda c: f"%{ord(c[0]):02X}", str(name)) or "%"


def policy_by_pattern(patterns: dict[str, list[str]], agent: Any, *_: Any, **__: Any) -> str:
    """Returns the first policy that lists the agent's id, in which ``*`` stands for any text."""
    for policy, own in patterns.items():
        if any(str(agent) == each or fnmatch.fnmatchcase(str(agent), each) for each in own):
            return policy
    raise ConfigurationError(
        f"Agent {agent!r} has no policy. List it under one of {list(patterns)}."
    )


def flatten_unless_box(env: Any, all_spaces: Any = None, device: Any = None) -> list[Any]:
    """The new stack's networks take only a Box; the old stack flattens by itself."""
    return _flatten(env, all_spaces, multi_agent=False, masked=False)


def _flatten(
    env: Any, all_spaces: Any = None, device: Any = None, *, multi_agent: bool, masked: bool
) -> list[Any]:
    """Checkpoints pass ``masked``. The runner has already put the mask first."""
    if env is None and all_spaces is None:  # Ray 2.46 asks so for a pipeline that it never runs.
        return []
    space = all_spaces["__env_single__"][0] if env is None else env.single_observation_space
    if all(isinstance(each, spaces.Box) for each in (space.values() if multi_agent else [space])):
        return []
    return [FlattenObservations(multi_agent=multi_agent)]


def _flatten_and_normalize(
    env: Any, all_spaces: Any = None, device: Any = None, *, multi_agent: bool
) -> list[Any]:
    """Checkpoints of run format 2 name this. Their networks have no scale of their own."""
    flatten = _flatten(env, all_spaces, multi_agent=multi_agent, masked=False)
    return [*flatten, MeanStdFilter(multi_agent=multi_agent)]


def _on(stack: str, config: AlgorithmConfig) -> Any:
    new = stack == "new"
    return config.api_stack(
        enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new
    )


def _with_falling_rate(config: Any, stack: str, max_steps: int | None) -> Any:
    if not max_steps:
        return config
    schedule = [[0, config.lr], [max_steps, config.lr * _LAST_SHARE_OF_RATE]]
    return config.training(**{"lr" if stack == "new" else "lr_schedule": schedule})


def _pg(stack: str, max_steps: int | None) -> _Recipe:
    config = _on(stack, PGConfig()).training(lr=2e-3, adam_beta1=_LOW_MOMENTUM)
    if stack == "new":  # PG's own module has a critic of one layer, which is slow to learn.
        config.rl_module(rl_module_spec=RLModuleSpec(PPORLModule, catalog_class=PPOCatalog))
    # With wider layers, one step of Adam would move a continuous action across its whole range.
    network = {"fcnet_hiddens": [64, 64], "vf_share_layers": False}
    return _with_falling_rate(config, stack, max_steps), network


def _ppo(stack: str, max_steps: int | None) -> _Recipe:
    config = _on(stack, PPOConfig()).training(
        train_batch_size=1000,
        minibatch_size=250,
        num_epochs=10,
        lr=1e-3,
        entropy_coeff=0.01,
        gamma=0.98,
        lambda_=0.9,
        clip_param=0.2,
        kl_coeff=0.0,
        vf_loss_coeff=0.5,
        grad_clip=0.5,
    )
    return _with_falling_rate(config, stack, max_steps), {"fcnet_hiddens": [64, 64]}


def _dqn(stack: str, max_steps: int | None) -> _Recipe:
    config = _on(stack, DQNConfig()).training(
        lr=2e-3,
        gamma=0.98,
        dueling=False,
        scaled_reward_size=0.05,
        train_batch_size=128,
        target_network_update_freq=48,
        tau=0.5,
        num_steps_sampled_before_learning_starts=500,
        # Huber's loss and priorities would both misjudge a rare large reward.
        td_error_loss_fn="mse",
        replay_buffer_config={"alpha": 0},
    )
    config.env_runners(rollout_fragment_length=8).reporting(min_sample_timesteps_per_iteration=400)
    exploring = max(1, round(_EXPLORING_SHARE * (max_steps or _USUAL_STEPS)))
    if stack == "new":
        config.training(n_step="auto", epsilon=[[0, 1.0], [exploring, 0.05]])
    else:
        config.training(hiddens=[64], train_batch_size=_OLD_REPLAY_BATCH)
        config.env_runners(
            exploration_config={"epsilon_timesteps": exploring, "final_epsilon": 0.05}
        )
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}
    return _with_falling_rate(config, stack, max_steps), network


def _sac(stack: str, max_steps: int | None) -> _Recipe:
    rates = {"actor": 1e-3, "critic": 3e-3, "entropy": 3e-3}
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}
    config = _on(stack, SACConfig()).training(
        initial_alpha=0.05,
        target_entropy_share=0.2,
        scaled_reward_size=0.2,
        tau=0.02,
        gamma=0.98,
        num_steps_sampled_before_learning_starts=400,
        replay_buffer_config={"alpha": 0},
    )
    config.env_runners(rollout_fragment_length=2)
    config.reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0)
    if stack == "new":
        config.training(
            actor_lr=rates["actor"], critic_lr=rates["critic"], alpha_lr=rates["entropy"]
        )
        # The critics' layers that join observation and action. RLlib's are tanh, and saturate.
        fusion = {"fusionnet_hiddens": [64], "fusionnet_activation": "relu"}
        return config.training(train_batch_size_per_learner=128), network | fusion
    config.training(
        train_batch_size=_OLD_REPLAY_BATCH,
        train_batch_size_per_learner=_OLD_REPLAY_BATCH,
        optimization_config={f"{name}_learning_rate": rate for name, rate in rates.items()},
    )
    return config.training(q_model_config=network, policy_model_config=network), {}


def _with_vtrace(config_class: type, stack: str, max_steps: int | None) -> _Recipe:
    config = _on(stack, config_class()).training(
        train_batch_size=200,
        lr=2e-3,
        adam_beta1=_LOW_MOMENTUM,
        gamma=0.98,
        # The critic gets few updates. A policy that leaned on it would overlook later rewards.
        lambda_=1.0,
        vf_loss_coeff=0.5,
        entropy_coeff=0.005,
        grad_clip=1.0,
    )
    if stack == "new":
        config.training(train_batch_size_per_learner=200, timeout_s_sampler_manager=0.05)
        # RLlib drops the fragments that an aggregator has no room for, as while it starts up.
        config.learners(num_learners=0, max_requests_in_flight_per_aggregator_actor=100)
    else:
        config.training(learner_queue_timeout=_LEARNER_WAIT_S)
    # Open episodes share a sample's steps, and memory is learned only within a fragment.
    config.env_runners(rollout_fragment_length=200).resources(num_gpus=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1000)
    network = {"fcnet_hiddens": [64, 64], "vf_share_layers": False}
    return _with_falling_rate(config, stack, max_steps), network


def _cloning(name: str, stack: str, max_steps: int | None) -> _Recipe:
    config = _offline(name, stack).training(
        lr=3e-3,
        train_batch_size=1000,
        train_batch_size_per_learner=1000,
        minibatch_size=250,
        num_epochs=3,
    )
    config.env_runners(rollout_fragment_length=1000, batch_mode="truncate_episodes")
    if name == "MARWIL":
        config.training(vf_coeff=0.5, gamma=0.95, moving_average_sqd_adv_norm_update_rate=0.05)
    # A rule has no noise, so an unbounded deviation would shrink until the updates diverge.
    network = {"fcnet_hiddens": [64, 64], "vf_share_layers": False, "log_std_clip_param": 3.0}
    return _with_falling_rate(config, stack, max_steps), network


def _cql(stack: str, max_steps: int | None) -> _Recipe:
    like_sac, network = _sac("new", max_steps)
    shared = "actor_lr", "critic_lr", "alpha_lr", "tau"
    config = _offline("CQL", stack).training(**{name: getattr(like_sac, name) for name in shared})
    config.training(lr=None, initial_alpha=0.2, bc_iters=10_000, num_actions=4, min_q_weight=1.0)
    config.training(train_batch_size_per_learner=128, num_steps_sampled_before_learning_starts=1000)
    config.replay_buffer_config = like_sac.replay_buffer_config
    config.env_runners(rollout_fragment_length=25)
    return config.reporting(
        min_sample_timesteps_per_iteration=1000, min_time_s_per_iteration=0
    ), network


def _offline(name: str, stack: str) -> Any:
    from external_env.rllib import offline_algorithms

    if stack != "new":
        raise ConfigurationError(f"{name} has a recipe only for the new API stack.")
    config = getattr(offline_algorithms, name).get_default_config()
    config.offline_data(input_="sampler", dataset_num_iters_per_learner=1)
    internals.keep_env_runners(config)
    return config.evaluation(evaluation_interval=None)


_RECIPES: dict[str, Callable[[str, int | None], _Recipe]] = {
    "pg": _pg,
    "dqn": _dqn,
    "ppo": _ppo,
    "sac": _sac,
    "appo": functools.partial(_with_vtrace, APPOConfig),
    "impala": functools.partial(_with_vtrace, IMPALAConfig),
    "bc": functools.partial(_cloning, "BC"),
    "marwil": functools.partial(_cloning, "MARWIL"),
    "cql": _cql,
}
