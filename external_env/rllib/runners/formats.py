"""Chooses how RLlib is shown an env's spaces, so that its default networks can take any of them.

A space that a network already takes is left alone, and so is any space for a network of the user's.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.models.utils import get_filter_config

from external_env._inference.action_scale import ActionForm, ActionScale
from external_env._inference.preprocessing import ObservationFormat, Operation
from external_env._messages import brief
from external_env._spaces.layout import Layout, Leaf
from external_env._spaces.sampling import MASK
from external_env._spaces.spaces import Layouts
from external_env.errors import ConfigurationError
from external_env.rllib import _compat, internals

# An integer Box with more values than this is drawn from a Gaussian and rounded.
_MOST_CATEGORIES = 1024
# The old stack's own distribution has always taken such a Box, and checkpoints have its logits.
_MOST_CATEGORIES_ON_OLD_STACK = 100_000
# Below this height or width, three axes are a grid to be flattened and not a camera's image.
_SMALLEST_IMAGE = 32
_ONE_HOT: list[Operation] = ["from_zero", "one_hot"]


@dataclass(frozen=True)
class Formats:
    """How the agents that share their spaces are shown to RLlib."""

    action: ActionScale
    observation: ObservationFormat


def is_stock(thing: object) -> bool:
    """Whether a class or a function is RLlib's own or ours, and so behaves in a known way."""
    module = getattr(thing, "__module__", None) or ""
    return module.startswith(("ray.rllib.", "external_env.rllib.")) and ".examples." not in module


def overrides(callbacks: object, name: str) -> bool:
    """Whether a user's callbacks define this method, and do not just inherit RLlib's empty one."""
    return getattr(getattr(callbacks, name), "__func__", None) is not getattr(RLlibCallback, name)


def has_stock_models(policy_config: dict[str, Any]) -> bool:
    """Whether an old-stack policy's models are RLlib's or ours, and take one flat observation."""
    names = "model", "policy_model_config", "q_model_config"
    custom = [policy_config.get(name, {}).get("custom_model") for name in names]
    return not policy_config["_disable_preprocessor_api"] and all(
        map(is_stock, filter(None, custom))
    )


class Networks:
    """What is known of the networks that a config is going to build."""

    def __init__(self, config: Any, stack: str, policy_class: type | None = None) -> None:
        self._config, self._is_old = config, stack == "old"
        self._is_sac = isinstance(config, SACConfig)
        self._is_dqn = isinstance(config, DQNConfig) and not self._is_sac
        if self._is_old:
            models = [config.model, *_old_stack_models(config)]
            custom = {model.get("custom_model") for model in models} - {None}
            classes = [
                policy_class,
                *(getattr(s, "policy_class", None) for s in _policy_specs(config)),
            ]
            has_own_parts = any(model.get("custom_action_dist") for model in models)
            self._takes_nests = internals.has_preprocessors(config)
            self._converts = self._takes_nests
        else:
            specs = _module_specs(config)
            models = [config.model_config, *(_as_dict(spec.model_config) for spec in specs)]
            custom = {spec.module_class for spec in specs}
            classes, has_own_parts = [spec.catalog_class for spec in specs], not specs
            factory, _ = internals.connector_factories(config)
            factory = factory.func if isinstance(factory, functools.partial) else factory
            self._takes_nests = factory is not None
            self._converts = factory is None or is_stock(factory)
        parts = [each for each in (*custom, *classes) if each is not None]
        self._are_default = all(map(is_stock, parts)) and not has_own_parts
        self._is_masked = any(hasattr(each, "masked_value") for each in custom)
        self._has_own_filters = any(model.get("conv_filters") for model in models)
        self.can_scale = config.framework_str == "torch" and all(
            is_stock(each) if self._is_old else hasattr(each, "add_scales")
            for each in custom - {None}
        )
        self._has_memory = any(m.get("use_lstm") or m.get("use_attention") for m in models)
        self._has_free_deviation = any(model.get("free_log_std") for model in models)
        self.may_be_recurrent = self._has_memory or not self._are_default

    def formats(self, layouts: Layouts) -> Formats:
        """Raises ``ConfigurationError`` if the algorithm cannot take these spaces."""
        config, forms = self._config, None
        lacks_memory = self._is_sac or (self._is_dqn and self._is_old)
        if lacks_memory and self._has_memory and self._are_default:
            name = "SAC" if self._is_sac else "DQN on the old API stack"
            raise ConfigurationError(f"{name} has no recurrent network. Use PPO, APPO or IMPALA.")
        if self._are_default:
            self._require_fitting_actions(layouts.action)
            forms = list(map(self._action_form, layouts.action.leaves))
        scale = ActionScale(
            layouts.action, forms, normalize=config.normalize_actions, clip=config.clip_actions
        )
        if not (self._are_default and self._converts):
            return Formats(
                scale, ObservationFormat(layouts.observation, ordered_dicts=self._is_old)
            )
        return Formats(scale, self._observation_format(layouts))

    def _require_fitting_actions(self, layout: Layout) -> None:
        space, name = layout.space, "SAC" if self._is_sac else "DQN"
        if hasattr(self._config, "min_q_weight") and not isinstance(space, spaces.Box):
            raise ConfigurationError(
                f"CQL needs a Box action space, not {brief(space)}. Use MARWIL or BC."
            )
        takes_discrete = self._is_dqn or self._is_old or _compat.SAC_TAKES_DISCRETE
        kinds = (spaces.Discrete,) * takes_discrete + (spaces.Box,) * self._is_sac
        if (self._is_sac or self._is_dqn) and not isinstance(space, kinds):
            raise ConfigurationError(
                f"{name} needs a {' or a '.join(kind.__name__ for kind in kinds)} action space, "
                f"not {brief(space)}. Use PPO or PG."
            )
        is_squashed = self._is_sac and not self._is_old and isinstance(space, spaces.Box)
        if is_squashed and self._has_free_deviation:
            raise ConfigurationError(
                "SAC learns a deviation for each observation, so it cannot take free_log_std. "
                "Leave that option out."
            )

    def _action_form(self, leaf: Leaf) -> ActionForm:
        if leaf.is_continuous or not isinstance(leaf.space, spaces.Box):
            is_taken = len(leaf.shape) == 1 or isinstance(leaf.space, spaces.Discrete)
            return "same" if is_taken else "flat"
        if self._is_sac or not leaf.is_bounded:
            return "rounded"
        most = _MOST_CATEGORIES_ON_OLD_STACK if self._is_old else _MOST_CATEGORIES
        return "categories" if (leaf.high.astype(float) - leaf.low + 1).sum() <= most else "rounded"

    def _observation_format(self, layouts: Layouts) -> ObservationFormat:
        layout = layouts.observation
        operations = [self._operations(leaf, layout.is_nested) for leaf in layout.leaves]
        pairs = list(zip(layout.leaves, operations, strict=True))
        has_matrix = any(len(leaf.shape) > 1 and "flat" not in own for leaf, own in pairs)
        must_flatten = self._is_old and self._is_sac and _is_uneven_tuple(layout)
        if must_flatten or (self._is_old and has_matrix):
            # The old stack's network for a nest with a matrix in it miscounts the one-hot inputs.
            # Before flattening, too, we make those vectors ourselves.
            operations = [_ONE_HOT if leaf.is_categorical else own for leaf, own in pairs]
        return ObservationFormat(
            layout,
            operations,
            order=self._mask_first(layouts) if self._is_masked else None,
            flatten=must_flatten or not (self._takes_nests or isinstance(layout.space, spaces.Box)),
            ordered_dicts=self._is_old,
        )

    def _operations(self, leaf: Leaf, is_nested: bool) -> list[Operation]:
        if leaf.is_categorical:
            # The new stack's one-hot vectors wrap a negative category round, which does no harm.
            counts = leaf.high.astype(np.int64) - leaf.low + 1
            wraps = ((-counts <= leaf.low) & (leaf.low <= 0)).all()
            shift: list[Operation] = [] if wraps or self._is_old else ["from_zero"]
            return [*shift, "flat"] if len(leaf.shape) > 1 else shift
        if self._is_old:
            return self._operations_for_old_stack(leaf, is_nested)
        if is_nested or not isinstance(leaf.space, spaces.Box):
            return []
        cast: list[Operation] = [] if leaf.dtype in (np.float32, np.float64) else ["float"]
        if len(leaf.shape) == 1:
            return cast
        cast = ["unit"] if _holds_pixels(leaf) else cast
        if len(leaf.shape) == 3 and not self._is_sac and self._has_filters(leaf):
            return cast
        return ["resize", *cast] if _is_camera(leaf) and not self._is_sac else [*cast, "flat"]

    def _operations_for_old_stack(self, leaf: Leaf, is_nested: bool) -> list[Operation]:
        """This stack casts every leaf, and has networks for most shapes."""
        is_taken = (
            self._has_filters(leaf) if len(leaf.shape) == 3 else is_nested or bool(leaf.shape)
        )
        if len(leaf.shape) == 1 or (is_taken and not self._is_masked):
            return []
        scale: list[Operation] = ["unit"] if _holds_pixels(leaf) else []
        return ["resize", *scale] if _is_camera(leaf) and not self._is_masked else [*scale, "flat"]

    def _has_filters(self, leaf: Leaf) -> bool:
        if self._has_own_filters or (self._is_old and leaf.shape == (210, 160, 3)):
            return True  # The old stack shrinks an image of Atari's shape by itself.
        try:
            get_filter_config(leaf.shape)
        except ValueError:
            return False
        # RLlib's filters for 64 pixels, and any with the channels first, fail on the old stack.
        return not self._is_old or (leaf.shape[0] == leaf.shape[1] and leaf.shape[0] != 64)

    def _mask_first(self, layouts: Layouts) -> list[int] | None:
        """Returns an order of the leaves, unless RLlib puts the mask first by itself."""
        layout, actions = layouts.observation, layouts.action.space
        mask = next((i for i, leaf in enumerate(layout.leaves) if leaf.path == (MASK,)), None)
        if (
            mask is None
            or not isinstance(actions, spaces.Discrete)
            or layout.leaves[mask].is_categorical
            or layout.leaves[mask].size != actions.n
        ):
            raise ConfigurationError(
                f"Masking needs Discrete actions, and a Dict observation with the key {MASK!r}: a "
                "Box or MultiBinary with an entry for each action. The spaces are "
                f"{actions} and {layout.space}."
            )
        if self._is_old and (self._has_memory or self._config.observation_filter != "NoFilter"):
            raise ConfigurationError(
                "On the old API stack, a mask goes with neither a recurrent model nor an "
                'observation_filter. Use stack="new" for the first, and normalize for the second.'
            )
        order = list(range(len(layout.leaves))) if self._is_old else layout.sorted_order()
        return None if order[0] == mask else [mask, *(i for i in order if i != mask)]


def _is_uneven_tuple(layout: Layout) -> bool:
    """The old stack's SAC joins a Tuple's parts by itself, and fails on a nest or a scalar Box."""
    return isinstance(layout.space, spaces.Tuple) and any(
        len(leaf.path) > 1 or not (leaf.shape or leaf.is_categorical) for leaf in layout.leaves
    )


def _holds_pixels(leaf: Leaf) -> bool:
    return len(leaf.shape) > 1 and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())


def _is_camera(leaf: Leaf) -> bool:
    return len(leaf.shape) == 3 and min(leaf.shape[:2]) >= _SMALLEST_IMAGE


def _module_specs(config: Any) -> list[Any]:
    try:
        spec = config.rl_module_spec
    except (NotImplementedError, ValueError):  # The runner explains that there is no module.
        return []
    specs = getattr(spec, "rl_module_specs", None) or spec
    listed = list(specs.values()) if isinstance(specs, dict) else [specs]
    return [each for each in listed if hasattr(each, "module_class")]


def _policy_specs(config: Any) -> Iterable[Any]:
    return config.policies.values() if isinstance(config.policies, dict) else ()


def _old_stack_models(config: Any) -> list[dict[str, Any]]:
    overrides = [getattr(spec, "config", None) or {} for spec in _policy_specs(config)]
    own = [getattr(config, name, {}) for name in ("policy_model_config", "q_model_config")]
    return own + [each.get("model", {}) for each in overrides]


def _as_dict(model_config: Any) -> dict[str, Any]:
    return model_config if isinstance(model_config, dict) else getattr(model_config, "__dict__", {})
