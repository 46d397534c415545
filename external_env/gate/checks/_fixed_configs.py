"""Configs for the fixed steps, under which every term of each algorithm's loss matters."""

from typing import Any

from ray.rllib.algorithms import appo, dqn, impala, ppo, sac
from ray.rllib.connectors.env_to_module import MeanStdFilter

from external_env.gate.checks._fixed_steps import KINDS, STEPS, FixedAgents, FixedSteps
from external_env.rllib import recipe
from external_env.rllib.recipes import flatten_unless_box, own_policy

GAMMA, LAMBDA = 0.8, 0.7

_STOCK_CONFIGS = {
    **{"ppo": ppo.PPOConfig, "appo": appo.APPOConfig, "impala": impala.IMPALAConfig},
    **{"dqn": dqn.DQNConfig, "sac": sac.SACConfig},
}
# Our classes for these have a loss of their own. The others' is RLlib's.
_WITH_OUR_LOSS = ("ppo", "appo", "impala")
_VTRACE = {
    **{"vf_loss_coeff": 0.7, "entropy_coeff": 0.05, "grad_clip": 3.0},
    **{"vtrace_clip_rho_threshold": 1.1, "vtrace_clip_pg_rho_threshold": 1.3},
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "pg": {"standardize_returns": True, "lambda_": LAMBDA},
    "ppo": {
        **{"lambda_": LAMBDA, "clip_param": 0.1, "vf_clip_param": 2.0, "vf_loss_coeff": 0.7},
        **{"entropy_coeff": 0.05, "kl_coeff": 0.3, "kl_target": 0.004, "num_epochs": 3},
        **{"grad_clip": 0.8, "use_kl_loss": True},
    },
    "dqn": {
        **{"n_step": 3, "tau": 0.4, "target_network_update_freq": STEPS + 1, "grad_clip": 0.5},
        **{"td_error_loss_fn": "huber", "dueling": True},
    },
    "sac": {"n_step": 2, "tau": 0.3, "initial_alpha": 0.4, "target_network_update_freq": 0},
    "appo": _VTRACE
    | {"clip_param": 0.15, "use_kl_loss": True, "kl_coeff": 0.3, "tau": 0.4, "lambda_": LAMBDA},
    "impala": _VTRACE,
    "bc": {},
    "marwil": {"beta": 0.6, "vf_coeff": 0.7, "grad_clip": 2.0},
    "cql": {"bc_iters": 2 * STEPS + 1, "temperature": 0.7, "min_q_weight": 2.0, "tau": 0.3},
}
_DQN_VARIANTS: dict[str, dict[str, Any]] = {
    "simple": {"double_q": False, "dueling": False, "n_step": 1, "td_error_loss_fn": "mse"},
    "distributional": {"num_atoms": 5, "v_min": -2.0, "v_max": 3.0},
    "masked": {"dueling": False},
    "recurrent": {"n_step": 1},
    "noisy": {"noisy": True, "sigma0": 0.3},
    "c51": {"num_atoms": 4, "v_min": -1.0, "v_max": 2.0, "double_q": False, "dueling": False},
}


def stock(algo: str, config: Any) -> Any:
    """Returns RLlib's own config, with the settings that it shares with one of ours."""
    theirs = _STOCK_CONFIGS[algo]()
    for name in vars(theirs).keys() - {"algo_class", "vf_clip_param", "replay_buffer_config"}:
        setattr(theirs, name, getattr(config, name))
    if algo not in _WITH_OUR_LOSS:
        theirs.replay_buffer_config = {"type": "EpisodeReplayBuffer", "capacity": 50_000}
    return theirs


def fixed_config(stack: str, algo: str, variant: str) -> Any:
    """``variant`` is a kind of spaces, ``"recurrent"``, ``"agents"``, ``"recipe"`` or one of DQN's.

    The loss is RLlib's own, since a release of Ray may change that. But ``"recipe"`` and
    ``"masked"`` have our own classes and scales, as users get them.
    """
    is_ours = variant in ("recipe", "masked")
    is_masked, has_agents = variant == "masked", variant == "agents"
    config = recipe(algo, stack=stack, seed=0, masked=is_masked, multi_agent=has_agents)
    config.training(normalize=is_ours, scale_rewards=is_ours)
    if algo in _WITH_OUR_LOSS and not is_ours:
        config = stock(algo, config)
    if algo in ("dqn", "sac") and variant not in ("recipe", "agents"):
        config.training(replay_buffer_config={"alpha": 0.6})  # So that RLlib's buffer is used.
    config.training(
        gamma=GAMMA, **_SETTINGS[algo] | (_DQN_VARIANTS.get(variant, {}) if algo == "dqn" else {})
    )
    if (algo, variant) == ("ppo", "recurrent"):  # Here the KL coefficient falls instead of rising.
        config.training(kl_target=1.0)
    return with_small_networks(_on_fixed_steps(config, algo, variant), algo, variant)


def _on_fixed_steps(config: Any, algo: str, variant: str) -> Any:
    if variant == "agents":
        config.multi_agent(policies=set(FixedAgents.AGENTS), policy_mapping_fn=own_policy)
        # A smaller batch is filled up with its own rows, and RLlib shuffles in the order of a set.
        return config.environment(FixedAgents).training(shuffle_batch_per_epoch=False)
    is_continuous = algo in ("sac", "cql") or (variant == "recurrent" and algo != "dqn")
    kind = variant if variant in KINDS else "continuous" if is_continuous else "discrete"
    return config.environment(FixedSteps, env_config={"kind": kind})


def with_small_networks(config: Any, algo: str, variant: str = "", width: int = 5) -> Any:
    """They learn at a high rate, so that a few updates show."""
    is_new = config.enable_env_runner_and_connector_v2
    network: dict[str, Any] = {"fcnet_hiddens": [width], "fcnet_activation": "tanh"}
    if variant == "recurrent":  # One episode is padded, one fits and one is split.
        network |= {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 4}
    if variant == "camera":
        network |= {"conv_filters": [[2, [3, 3], 2], [3, [4, 4], 1]], "conv_activation": "tanh"}
    if algo not in ("sac", "cql"):
        config.training(lr=0.02)
    elif is_new:
        config.training(actor_lr=0.02, critic_lr=0.03, alpha_lr=0.05)
        network |= {"fusionnet_hiddens": [width], "fusionnet_activation": "tanh"}
    else:
        rates = {"actor": 0.02, "critic": 0.03, "entropy": 0.05}
        return config.training(
            optimization_config={f"{name}_learning_rate": rate for name, rate in rates.items()},
            q_model_config=network,
            policy_model_config=network,
        )
    if is_new:
        return config.rl_module(model_config=network | {"vf_share_layers": False})
    return config.training(model=network, **{"hiddens": [width]} if config.get("hiddens") else {})


def with_falling_rate(config: Any) -> Any:
    schedule = [[0, config.lr], [4 * STEPS, config.lr / 4]]
    if config.enable_env_runner_and_connector_v2:
        return config.training(lr=schedule)
    return config.training(lr_schedule=schedule)


def with_filter(config: Any) -> Any:
    if config.enable_env_runner_and_connector_v2:
        return config.env_runners(env_to_module_connector=_filter)
    return config.env_runners(observation_filter="MeanStdFilter")


def _filter(env: Any, all_spaces: Any = None, device: Any = None) -> Any:
    return [*flatten_unless_box(env, all_spaces), MeanStdFilter(clip_by_value=1.5)]
