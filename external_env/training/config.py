"""Turns a run's settings into an RLlib config."""

import dataclasses
import difflib
import fnmatch
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import tree
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.policy.policy import PolicySpec

from external_env import _loading
from external_env._importing import load
from external_env._messages import brief, nearest
from external_env._spaces.spaces import Spaces
from external_env.errors import ConfigurationError
from external_env.rllib import internals, recipe
from external_env.rllib.checkpoints.warm_start import WarmStart
from external_env.rllib.recipes import own_policy, policy_by_pattern, policy_id
from external_env.training.settings import OWN_KEYS, Settings, as_bool, merge, spelled

# RLlib gives this value to a setting that it no longer reads.
_DEPRECATED = -1
_SET_OTHERWISE = {
    **dict.fromkeys(
        ["enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"], "stack"
    ),
    **dict.fromkeys(
        ["env_runner_cls", "algo_class", "observation_space", "action_space"], "serving"
    ),
    **{"policy_mapping_fn": "policies", "num_aggregator_actors_per_learner": "aggregators"},
}
# RLlib takes any number for these, and then trains nonsense.
_RANGES = {
    **dict.fromkeys(["gamma", "lambda_", "tau", "epsilon"], (0, 1)),
    **dict.fromkeys(["lr", "actor_lr", "critic_lr", "alpha_lr", "clip_param"], (0, math.inf)),
}
# These options mean the same on both API stacks.
_SHAPE = ("fcnet_hiddens", "fcnet_activation")
_DQN_SHAPE = ("dueling", "hiddens", "num_atoms", "v_min", "v_max")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_RENAMED = {"framework": "framework_str", "callbacks": "callbacks_class"}
_TAKE_CODE = ("callbacks_class", "custom_evaluation_function")


def config_for(settings: Settings, spaces: Spaces) -> Any:
    config = recipe(
        settings.algo,
        stack=settings.stack,
        seed=settings.seed,
        multi_agent=spaces.is_multi_agent,
        masked=settings.masked,
        normalize=settings.normalize is not False,
        scale_rewards=settings.scale_rewards is not False,
        max_steps=settings.max_steps,
    )
    config.env_runners(num_env_runners=settings.runners).debugging(log_level="ERROR")
    config.learners(num_aggregator_actors_per_learner=settings.aggregators)
    apply(config, settings.rllib)
    _give_policies(config, settings, spaces)
    named = {name: getattr(settings, name) for name in ("serving", "env", "seed")}
    named |= {
        n: v
        for n in ("spaces", "env_config", "recording")
        if (v := getattr(settings, n)) is not None
    }
    named |= {} if settings.command is None else {_loading.PROGRAM: settings.program}
    return config.environment(_loading.NamedServing, env_config=named)


def like_source(settings: Settings, start: WarmStart) -> Settings:
    """Returns the settings with ``init_from``'s network and scaling by default."""
    source = start.config
    is_old = not source.enable_rl_module_and_learner
    is_same_stack = is_old == (settings.stack == "old")
    own = source.model if is_old else source.model_config
    if is_old and hasattr(source, "policy_model_config"):
        own = source.policy_model_config
    model = {"fcnet_hiddens": [256, 256], "fcnet_activation": "tanh"}
    model |= {name: own[name] for name in _SHAPE if name in own}
    model |= model_of(source) if is_same_stack else {}
    is_scaled = start.is_normalized
    if settings.normalize not in (None, is_scaled):
        how, flag = ("with", "--no-normalize") if is_scaled else ("without", "--normalize")
        raise ConfigurationError(
            f"The policy in {settings.init_from} was trained {how} --normalize, and would act "
            f"differently with {flag}. Leave that out."
        )
    rllib = merge({"model": model}, settings.rllib)
    for name in "normalize_actions", "clip_actions":
        rllib.setdefault(name, getattr(source, name))
    scale_rewards = settings.scale_rewards
    if type(source).__name__.lower() == f"{settings.algo}config" and is_same_stack:
        for name in _DQN_SHAPE if settings.algo == "dqn" else ():
            rllib.setdefault(name, getattr(source, name))
        if settings.algo in ("dqn", "sac") and scale_rewards is None:
            scale_rewards = source.get("scale_rewards", False)  # So its action values hold.
    return dataclasses.replace(
        settings, normalize=is_scaled, scale_rewards=scale_rewards, rllib=rllib
    )


def apply(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes RLlib's settings by name, and returns them as they were understood."""
    known, applied = _known(config), {}
    for key, value in changes.items():
        name = _RENAMED.get(key, key)
        if name in _SET_OTHERWISE:
            raise ConfigurationError(
                f"{key} cannot be set. It follows from {_SET_OTHERWISE[name]}."
            )
        if name == "model":
            _set_model(config, value)
        elif name not in known:
            raise _unknown(key, known, config)
        elif name in _TAKE_CODE and isinstance(value, str):
            setattr(config, name, load(value))
        else:
            applied[name] = _like(name, known[name], value)
            setattr(config, name, applied[name])
    if "lr" in applied and "lr_schedule" in known.keys() - applied.keys():
        config.lr_schedule = applied["lr_schedule"] = None  # The recipe's would outrank it.
    # Where both are set, the first would be ignored.
    if "train_batch_size" in applied and "train_batch_size_per_learner" not in applied:
        config.train_batch_size_per_learner = config.train_batch_size // max(1, config.num_learners)
    elif "train_batch_size_per_learner" in applied and "train_batch_size" not in applied:
        config.train_batch_size = config.train_batch_size_per_learner * max(1, config.num_learners)
    return applied


def resolved(config: Any, settings: Settings) -> dict[str, Any]:
    """Returns every plain setting that the recipe or the user has changed from RLlib's default."""
    defaults, ours = _known(type(config)()), {*_SET_OTHERWISE, *map(str, OWN_KEYS), "log_level"}
    ours |= {"num_env_runners", "train_batch_size_per_learner"}
    differing = {
        name: value
        for name, value in _known(config).items()
        if name not in ours and _is_plain(value) and value != defaults.get(name)
    }
    if config.train_batch_size_per_learner != config.train_batch_size:
        differing["train_batch_size_per_learner"] = config.train_batch_size_per_learner
    given = {name: value for name, value in settings.rllib.items() if name != "model"}
    return msgspec.to_builtins(merge(differing, given) | {"model": model_of(config)})


def model_of(config: Any) -> dict[str, Any]:
    """Returns the model's options that are not RLlib's defaults."""
    defaults = _model_defaults(config)
    own = config.model_config if config.enable_rl_module_and_learner else config.model
    return {k: v for k, v in own.items() if k in defaults and v != defaults[k] and _is_plain(v)}


def _model_defaults(config: Any) -> dict[str, Any]:
    is_new = config.enable_rl_module_and_learner
    defaults = dataclasses.asdict(DefaultModelConfig()) if is_new else MODEL_DEFAULTS
    return {k: v for k, v in defaults.items() if not k.startswith("_") and v != _DEPRECATED}


def _set_model(config: Any, changes: Any) -> None:
    options = _model_options(config, changes)
    if config.enable_rl_module_and_learner:
        config.rl_module(model_config=internals.own_model_config(config) | options)
    elif hasattr(config, "q_model_config"):  # SAC on this stack reads these two instead.
        config.training(q_model_config=options, policy_model_config=options)
    else:
        config.training(model=options)


def _model_options(config: Any, changes: Any) -> dict[str, Any]:
    if not isinstance(changes, Mapping):
        raise ConfigurationError(f"model is {brief(changes)}, but it must hold options by name.")
    defaults, options = _model_defaults(config), {}
    for key, value in changes.items():
        if (name := spelled(key)) not in defaults:
            raise ConfigurationError(f"The model has no option {key!r}.{nearest(name, defaults)}")
        is_code = name == "custom_model" and ":" in str(value)
        options[name] = load(value) if is_code else _like(name, defaults[name], value)
    return options


def _known(config: Any) -> dict[str, Any]:
    known = {k: v for k, v in vars(config).items() if not k.startswith("_") and v != _DEPRECATED}
    known.pop("model")
    return known | {"train_batch_size_per_learner": config.train_batch_size_per_learner}


def _unknown(key: str, known: Iterable[str], config: Any) -> ConfigurationError:
    names = [*OWN_KEYS, *known, *_RENAMED, "model", "training", "env_runners", "learning_rate"]
    hint = nearest(key, [*names, *(f"model.{name}" for name in _model_defaults(config))])
    if key in _model_defaults(config):
        hint = f" Did you mean 'model.{key}'?"
    name = type(config).__name__.removesuffix("Config")
    return ConfigurationError(
        f"{name} has no setting {key!r}.{hint.replace('learning_rate', 'lr')}"
    )


def _like(name: str, default: Any, value: Any) -> Any:
    """Checks a value against the kind of its default, since RLlib would fail on it much later."""
    if isinstance(default, dict) and isinstance(value, dict):
        for key in value.keys() - default.keys():
            if not value.get("type") and difflib.get_close_matches(
                str(key), list(default), 1, 0.85
            ):
                raise ConfigurationError(f"{name} has no key {key!r}.{nearest(key, default)}")
        return merge(
            default, {k: _like(f"{name}.{k}", default.get(k), v) for k, v in value.items()}
        )
    if isinstance(default, bool):
        is_right, kind = isinstance(value := as_bool(value), bool), "true or false"
    elif isinstance(default, int | float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        is_right, kind = is_number or isinstance(value, list | None) or value == "auto", "a number"
    elif isinstance(default, list | tuple):
        is_right, kind = isinstance(value, list | int | float | None), "a list, such as [64, 64]"
        is_right &= isinstance(value, list) or "hiddens" not in name
    else:
        is_right, kind = not (isinstance(default, dict) or _DECIMAL_COMMA.fullmatch(str(value))), ""
    if not is_right:
        kind = kind or ("settings by name" if isinstance(default, dict) else "a number")
        raise ConfigurationError(f"{name} is {brief(value)}, but it must be {kind}.")
    low, high = _RANGES.get(name, (-math.inf, math.inf))
    if isinstance(value, int | float) and not low <= value <= high:
        raise ConfigurationError(f"{name} is {value}, but it must be from {low} to {high}.")
    is_whole = isinstance(value, float) and value.is_integer() and 1 < abs(value) < 2**63
    return int(value) if is_whole and not isinstance(default, float) else value


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, bool | int | float | str | None) for leaf in tree.flatten(value))


def _give_policies(config: Any, settings: Settings, spaces: Spaces) -> None:
    """Unless the settings say otherwise, agents share one policy if they have the same spaces."""
    if settings.policies is None:
        if len(set(spaces.layouts.values())) > 1:
            config.multi_agent(
                policies=set(map(policy_id, spaces.pairs)), policy_mapping_fn=own_policy
            )
        return
    if not spaces.is_multi_agent:
        raise ConfigurationError("The env has one agent, so leave out policies.")
    entries = {policy_id(name): _entry(str(name), each) for name, each in settings.policies.items()}
    patterns = {name: [str(p) for p in entry.pop("agents")] for name, entry in entries.items()}
    for agent in () if spaces.takes_any_agent else spaces.pairs:
        policy_by_pattern(patterns, agent)
    for pattern in () if spaces.takes_any_agent else tree.flatten(patterns):
        if not fnmatch.filter(map(str, spaces.pairs), pattern):
            raise ConfigurationError(
                f"The env has no agent {pattern!r}.{nearest(pattern, spaces.pairs)}"
            )
    for name in {"normalize", "scale_rewards"}.intersection(set().union(*entries.values())):
        raise ConfigurationError(f"{name} holds for all policies. Set it beside policies.")
    trained = [name for name, entry in entries.items() if as_bool(entry.pop("train", True))]
    models = {
        name: _model_options(config, entry.pop("model", {})) for name, entry in entries.items()
    }
    own = {name: apply(config.copy(copy_frozen=False), entry) for name, entry in entries.items()}
    policies: Any = set(entries)
    if config.enable_rl_module_and_learner:
        overrides = {name: type(config).overrides(**each) for name, each in own.items() if each}
        config.multi_agent(algorithm_config_overrides_per_module=overrides)
        if any(models.values()):
            shared = config.rl_module_spec
            specs = {
                name: RLModuleSpec(
                    shared.module_class,
                    catalog_class=shared.catalog_class,
                    model_config=config.model_config | model,
                )
                for name, model in models.items()
            }
            config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    else:
        policies = {
            name: PolicySpec(config=own[name] | {"model": models[name]}) for name in entries
        }
    choose = functools.partial(policy_by_pattern, patterns)
    config.multi_agent(policies=policies, policy_mapping_fn=choose, policies_to_train=trained)


def _entry(name: str, given: Any) -> dict[str, Any]:
    entry = (
        {spelled(k): v for k, v in given.items()}
        if isinstance(given, Mapping)
        else {"agents": given}
    )
    agents = entry.get("agents")
    return entry | {
        "agents": agents if isinstance(agents, list) else [name if agents is None else agents]
    }
