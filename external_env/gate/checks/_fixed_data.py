"""Fixed steps, and settings under which every term of each algorithm's loss matters."""

from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from external_env.env import ExternalEnv
from external_env.rllib import recipe

GAMMA, LAMBDA = 0.8, 0.7
# Each episode's length, and whether it is truncated.
EPISODES = ((3, False), (4, True), (5, False))
STEPS = sum(length for length, _ in EPISODES)

_rng = np.random.RandomState(0)  # This generator's numbers are the same in every NumPy release.
OBSERVATIONS = [_rng.normal(0.3, 1, (length + 1, 3)).astype(np.float32) for length, _ in EPISODES]
REWARDS = [_rng.normal(0.2, 1, length) for length, _ in EPISODES]
ACTIONS: dict[str, list[Any]] = {
    "discrete": [_rng.randint(3, size=length) for length, _ in EPISODES],
    "continuous": [_rng.uniform(-1.8, 0.8, (length, 2)) for length, _ in EPISODES],
}


class FixedSteps(ExternalEnv):
    """Logs the same three episodes over and over."""

    def __init__(self, config: Any) -> None:
        self._kind = config["actions"]
        actions = (
            gym.spaces.Discrete(3) if self._kind == "discrete" else gym.spaces.Box(-2, 1, (2,))
        )
        super().__init__(actions, gym.spaces.Box(-10, 10, (3,)), max_backlog=STEPS)

    def run(self) -> None:
        while True:
            for i, (length, truncated) in enumerate(EPISODES):
                episode = self.start_episode()
                for t in range(length):
                    self.log_action(episode, OBSERVATIONS[i][t], ACTIONS[self._kind][i][t])
                    self.log_returns(episode, REWARDS[i][t])
                self.end_episode(episode, OBSERVATIONS[i][-1], truncated=truncated)


_STOCK_CONFIGS = {"ppo": PPOConfig, "appo": APPOConfig, "impala": IMPALAConfig}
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
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "simple": {"double_q": False, "dueling": False, "n_step": 1, "td_error_loss_fn": "mse"},
    "distributional": {"num_atoms": 5, "v_min": -2.0, "v_max": 3.0},
    "c51": {"num_atoms": 4, "v_min": -1.0, "v_max": 2.0, "double_q": False, "dueling": False},
}


def rllibs_update(algo: str, stack: str) -> Any:
    """A recipe whose loss is RLlib's own, since that is what a release of Ray may change."""
    config = recipe(algo, stack=stack, seed=0, normalize=False, scale_rewards=False)
    if (stock_class := _STOCK_CONFIGS.get(algo)) is None:
        return config
    stock = stock_class()
    for name in vars(stock).keys() - {"algo_class", "vf_clip_param"}:
        setattr(stock, name, getattr(config, name))
    return stock


def fixed_config(stack: str, algo: str, variant: str) -> Any:
    """``variant`` is ``"discrete"``, ``"continuous"``, ``"recurrent"``, or one of DQN's."""
    actions = "continuous" if variant in ("continuous", "recurrent") else "discrete"
    config = rllibs_update(algo, stack)
    config.environment(FixedSteps, env_config={"actions": actions})
    config.training(gamma=GAMMA, **_SETTINGS[algo] | _VARIANTS.get(variant, {}))
    network: dict[str, Any] = {"fcnet_hiddens": [5], "fcnet_activation": "tanh"}
    if variant == "recurrent":  # One episode is padded, one fits and one is split.
        network |= {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 4}
    if (algo, variant) == ("ppo", "recurrent"):  # Here the KL coefficient falls instead of rising.
        config.training(kl_target=1.0)
    if algo != "sac":
        config.training(lr=0.02)
    elif stack == "new":
        config.training(actor_lr=0.02, critic_lr=0.03, alpha_lr=0.05)
        network |= {"fusionnet_hiddens": [5], "fusionnet_activation": "tanh"}
    else:
        rates = {"actor": 0.02, "critic": 0.03, "entropy": 0.05}
        config.training(
            optimization_config={f"{name}_learning_rate": rate for name, rate in rates.items()},
            q_model_config=network,
            policy_model_config=network,
        )
    if stack == "new":
        return config.rl_module(model_config=network | {"vf_share_layers": False})
    if algo == "dqn":
        config.training(hiddens=[5])
    return config if algo == "sac" else config.training(model=network)


def with_falling_rate(config: Any) -> Any:
    schedule = [[0, config.lr], [4 * STEPS, config.lr / 4]]
    if config.enable_env_runner_and_connector_v2:
        return config.training(lr=schedule)
    return config.training(lr_schedule=schedule)


def with_filter(config: Any) -> Any:
    if config.enable_env_runner_and_connector_v2:
        return config.env_runners(env_to_module_connector=_filter)
    return config.env_runners(observation_filter="MeanStdFilter")


def _filter(*_: Any, **__: Any) -> Any:
    return MeanStdFilter(clip_by_value=1.5)
