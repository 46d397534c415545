"""Gives the old API stack's default models the scales that our modules have on the new one."""

import functools
from typing import Any

import torch
from ray.rllib.policy.sample_batch import SampleBatch

from external_env.rllib.algorithms.scales import ObservationScale, RewardScale, ValueScale
from external_env.rllib.runners.formats import has_stock_models

_TARGET_WEIGHTS = "external_env_target_weights"


class _ScaledModel:
    """RLlib picks a model's class by the spaces and the options, so this is mixed in afterwards."""

    observation_scale: ObservationScale | None
    value_scale: ValueScale | None

    def __call__(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if self.observation_scale is not None:
            input_dict = shallow_copy(input_dict)
            input_dict[SampleBatch.OBS] = self.observation_scale(input_dict[SampleBatch.OBS])
        return super().__call__(input_dict, *args, **kwargs)  # type: ignore[misc]

    def value_function(self) -> Any:
        values = super().value_function()  # type: ignore[misc]
        return values if self.value_scale is None else self.value_scale(values)


@functools.cache
def _scaled(model_class: type) -> type:
    return type(model_class.__name__, (_ScaledModel, model_class), {})


class ScalingPolicy:
    """Comes before a torch policy's class. It also saves the target networks, as RLlib does not."""

    scales_values = False
    """Whether the critic's outputs are scaled. Otherwise the rewards are."""

    observation_scale: ObservationScale | None = None
    reward_scale: RewardScale | None = None
    value_scale: ValueScale | None = None

    def __init__(self: Any, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)  # type: ignore[call-arg]
        if not has_stock_models(config):
            return
        if config.get("normalize"):
            self.observation_scale = ObservationScale.for_network(self.model, observation_space)
        if self.observation_scale is not None:
            _draw_hidden_biases(self.model)
        if config.get("scale_rewards") and self.scales_values:
            self.value_scale = ValueScale()
        elif config.get("scale_rewards"):
            self.reward_scale = RewardScale(config["scaled_reward_size"])
        scales = {n: getattr(self, n) for n in ("observation_scale", "reward_scale", "value_scale")}
        for model in self.model_gpu_towers:
            for name, scale in scales.items():
                setattr(model, name, scale and scale.to(self.device))
        # A target network shares the scales, but they are not among its weights, to be averaged.
        for model in self._target_models():
            vars(model).update(scales)
        for model in *self.model_gpu_towers, *self._target_models():
            model.__class__ = _scaled(model.__class__)

    def learn_scale(self, batch: Any, is_real: Any = ...) -> None:
        if self.observation_scale is not None:
            self.observation_scale.update(batch[SampleBatch.OBS][is_real])

    def get_state(self: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state()  # type: ignore[misc]
        for model in self._target_models():
            state[_TARGET_WEIGHTS] = {k: v.cpu().numpy() for k, v in model.state_dict().items()}
        return state

    def set_state(self: Any, state: dict[str, Any]) -> None:
        super().set_state(state)  # type: ignore[misc]
        weights = state.get(_TARGET_WEIGHTS, state["weights"])
        for model in self._target_models():
            model.load_state_dict(
                {name: torch.tensor(weights[name]) for name in model.state_dict()}
            )

    def _target_models(self) -> list[Any]:
        return list(getattr(self, "target_models", {}).values())


def _draw_hidden_biases(model: torch.nn.Module) -> None:
    """Draws them as the new API stack does.

    A constant observation is scaled to 0. With RLlib's biases of 0, every hidden unit would then be
    0 too, and the layers after it would have no gradient.
    """
    for each in model.modules():
        if isinstance(each, torch.nn.Sequential) and len(each) > 1:  # It has an activation.
            layer = each[0]
            if isinstance(layer, torch.nn.Linear) and layer.bias is not None:
                limit = layer.in_features**-0.5
                torch.nn.init.uniform_(layer.bias, -limit, limit)


def shallow_copy(batch: Any) -> Any:
    return batch.copy(shallow=True) if isinstance(batch, SampleBatch) else dict(batch)
