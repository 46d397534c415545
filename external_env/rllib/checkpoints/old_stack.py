"""Restores the policies of a checkpoint on the old API stack, also one that Ray 2.38 wrote."""

import copy
import functools
from pathlib import Path
from typing import Any, Protocol

from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID
from ray.rllib.utils.serialization import space_from_dict

from external_env._spaces.spaces import Spaces
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError
from external_env.rllib.checkpoints.pickles import Missing
from external_env.rllib.recipes import own_policy, recipe
from external_env.rllib.rollout_worker import ExternalRolloutWorker

# Of an earlier Ray's config, only these settings affect what the policy does with an observation.
_KEPT_SETTINGS = (
    *("model", "normalize_actions", "clip_actions", "observation_filter"),
    *("preprocessor_pref", "exploration_config", "_disable_preprocessor_api"),
    *("_disable_action_flattening", "hiddens", "dueling", "noisy", "num_atoms", "v_min", "v_max"),
    *("twin_q", "q_model_config", "policy_model_config"),
)
_ALGORITHMS = ("appo", "ppo", "impala", "dqn", "sac")


class CheckpointFiles(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def files(self) -> dict[str, bytes]: ...

    @property
    def predates_us(self) -> bool: ...

    def unpickle(self, name: str) -> Any: ...


def config_of(checkpoint: CheckpointFiles) -> Any:
    state = checkpoint.unpickle("algorithm_state.pkl")
    algorithm = state["algorithm_class"]
    if not checkpoint.predates_us:
        return algorithm.get_default_config().update_from_dict(state["config"])
    policies = _policy_states(checkpoint)
    stored = next(iter(policies.values()))["policy_spec"]["config"]
    if stored["framework"] != "torch":
        raise ValueError(f"its framework is {stored['framework']}, and only torch can be loaded")
    ancestors = [each.__name__.lower() for each in algorithm.__mro__]
    if (name := next((each for each in ancestors if each in _ALGORITHMS), None)) is None:
        raise ValueError(f"{algorithm.__name__} is not one of {', '.join(_ALGORITHMS).upper()}")
    config = recipe(name, stack="old", normalize=False, scale_rewards=False)
    for setting in set(_KEPT_SETTINGS) & stored.keys():
        value = stored[setting]
        if setting == "model":
            value = {key: value.get(key, each) for key, each in config.model.items()}
        setattr(config, setting, copy.deepcopy(value))
    if list(policies) != [DEFAULT_POLICY_ID]:
        mapping = state["worker"].get("policy_mapping_fn")
        is_usable = callable(mapping) and not isinstance(mapping, type | Missing)
        choose = functools.partial(_policy_of, set(policies), mapping if is_usable else own_policy)
        config.multi_agent(policies=set(policies), policy_mapping_fn=choose)
    return config


def _policy_of(names: set[str], mapping: Any, agent: Any, *more: Any, **keywords: Any) -> str:
    return str(agent if agent in names else mapping(agent, *more, **keywords))


def spaces_of(checkpoint: CheckpointFiles) -> Spaces:
    """Returns the policies' spaces. With several policies, each is an agent of its own name."""
    pairs = {}
    for name, state in _policy_states(checkpoint).items():
        spec = state["policy_spec"]
        action, observation = (
            space_from_dict(spec[f"{n}_space"]) for n in ("action", "observation")
        )
        pairs[name] = action, getattr(observation, "original_space", observation)
    if list(pairs) == [DEFAULT_POLICY_ID]:
        return Spaces.single(*pairs[DEFAULT_POLICY_ID])
    return Spaces.listed(list(pairs), list(pairs.values()))


def worker_of(checkpoint: CheckpointFiles, config: Any, env: ExternalEnv) -> ExternalRolloutWorker:
    worker = ExternalRolloutWorker(
        config=config,
        env_creator=lambda _: env,
        default_policy_class=config.algo_class.get_default_policy_class(config),
    )
    states = _policy_states(checkpoint)
    for policy_id, policy in worker.policy_map.items():
        if checkpoint.predates_us:
            policy.set_weights(states[policy_id]["weights"])
            _restore_filter(checkpoint, policy_id, policy)
        else:
            own_config = policy.config
            policy.set_state(states[policy_id])
            policy.config = own_config
        policy.agent_connectors.in_eval()
    return worker


def _restore_filter(checkpoint: CheckpointFiles, policy_id: str, policy: Any) -> None:
    """Ray 2.38 keeps a filter with the worker, whether or not it used connectors."""
    for connector in policy.agent_connectors.connectors:
        if hasattr(connector, "filter"):
            stored = checkpoint.unpickle("algorithm_state.pkl")["worker"]["filters"][policy_id]
            if not hasattr(stored.running_stats, "mean_array"):
                raise ConfigurationError(f"The filter in {checkpoint.path} is for nested values.")
            ours, theirs = connector.filter.running_stats, stored.running_stats
            ours.num_pushes, ours.mean_array = theirs.num_pushes, theirs.mean_array
            # Later releases give the sum of squared deviations a name that says so.
            name = "std_array" if hasattr(ours, "std_array") else "sum_sq_diff_array"
            setattr(ours, name, theirs.std_array)


def _policy_states(checkpoint: CheckpointFiles) -> dict[str, Any]:
    names = sorted(name for name in checkpoint.files if name.endswith("/policy_state.pkl"))
    return {name.split("/")[-2]: checkpoint.unpickle(name) for name in names}
