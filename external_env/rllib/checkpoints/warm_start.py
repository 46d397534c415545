"""Starts a new run from another run's weights and observation scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID

from external_env._spaces.spaces import Agent, Spaces
from external_env.errors import ConfigurationError
from external_env.multi_agent import env_without_loop
from external_env.policy.loading import require_fit
from external_env.rllib import internals
from external_env.rllib.algorithms.scales import ObservationScale
from external_env.rllib.checkpoints.checkpoint import Checkpoint, bare_runner
from external_env.rllib.runners.new_stack.default_modules import TorchNetwork


@dataclass(frozen=True)
class _Actor:
    """The network with which a runner acts for one agent."""

    policy_id: str
    network: torch.nn.Module
    """It takes inputs and recurrent states, and returns the action distribution's inputs first."""
    owner: torch.nn.Module
    """The module whose names the weights are stored under."""
    example: list[torch.Tensor]
    filter: Any
    """RLlib's ``MeanStdFilter`` for the agent, if the runner has one."""

    @property
    def scale(self) -> ObservationScale | None:
        return getattr(self.owner, "observation_scale", None)

    @classmethod
    def of(cls, runner: Any, spaces: Spaces, agent: Agent) -> "_Actor":
        name = (
            runner.config.policy_mapping_fn(agent, None)
            if spaces.is_multi_agent
            else DEFAULT_POLICY_ID
        )
        network: Any
        if hasattr(runner, "policy_map"):
            from external_env.rllib.runners.old_stack.export import PolicyNetwork

            policy = runner.policy_map[name]
            network, owner, shape = (
                PolicyNetwork(policy),
                policy.model,
                policy.observation_space.shape,
            )
            state = [np.array(each, np.float32)[None] for each in policy.get_initial_state()]
        else:
            owner = runner.module[name] if spaces.is_multi_agent else runner.module
            network, shape = TorchNetwork(owner), owner.observation_space.shape
            state = network.initial_state()
        inputs = np.random.default_rng(0).uniform(0.1, 1, (1, *shape)).astype(np.float32)
        example = list(map(torch.from_numpy, [inputs, *state]))
        return cls(name, network, owner, example, _filters(runner, spaces).get(agent))

    def used_weights(self) -> dict[str, torch.Tensor]:
        """Returns the weights that the actions depend on, in the order in which they are used."""
        called: list[torch.nn.Module] = []
        hooks = [
            m.register_forward_pre_hook(lambda m, _: called.append(m)) for m in self.owner.modules()
        ]
        self.network(*self.example)
        for hook in hooks:
            hook.remove()
        names = {each: name for name, each in self.owner.named_parameters()}
        met = [p for module in called for p in module.parameters(recurse=False)]
        return {names[p]: p for p in dict.fromkeys([*met, *names]) if self._depends_on(p)}

    def _depends_on(self, weights: torch.Tensor) -> bool:
        """NaN spreads to every output that is computed from it."""
        kept, weights.data = weights.data, torch.full_like(weights, torch.nan)
        is_used = bool(self.network(*self.example)[0].isnan().any())
        weights.data = kept
        return is_used


class WarmStart:
    def __init__(self, path: str, spaces: Spaces) -> None:
        self._checkpoint, self._spaces = Checkpoint.read(path), spaces
        if (own := self._checkpoint.stored_spaces()) is not None:
            require_fit(own, spaces, is_exact=True)
        self._runner = self._checkpoint.runner(env_without_loop(spaces), explore=False)

    @property
    def config(self) -> Any:
        return self._runner.config

    @property
    def is_normalized(self) -> bool:
        return bool(self.config.get("normalize") or _filters(self._runner, self._spaces))

    def apply(self, algo: Any) -> None:
        is_new = algo.config.enable_rl_module_and_learner
        target = algo.env_runner
        if is_new:
            target = bare_runner(algo.config, env_without_loop(self._spaces), explore=False)
        weights = algo.learner_group.get_weights() if is_new else algo.get_weights()
        stored = self._checkpoint.weights()
        for agent in self._spaces.layouts:
            ours, theirs = (_Actor.of(each, self._spaces, agent) for each in (target, self._runner))
            own, known = weights[ours.policy_id], stored.get(theirs.policy_id, {})
            # The critics come along where they have the same names, shapes and kind of scale.
            if _critics_scales(own) == _critics_scales(known):
                shared = own.keys() & known.keys()
                own |= {n: known[n] for n in shared if np.shape(known[n]) == np.shape(own[n])}
            if theirs.filter is not None or theirs.scale is not None:
                own |= _observation_scale(ours, theirs)
            own |= _fitted(ours, theirs)
        if is_new:
            algo.learner_group.set_weights(weights)
            state = {
                "rl_module": weights if self._spaces.is_multi_agent else weights[DEFAULT_POLICY_ID]
            }
            algo.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(state))
        else:
            algo.set_weights(weights)
            for policy in algo.env_runner.policy_map.values():
                getattr(policy, "update_target", lambda tau: None)(tau=1.0)
            algo.env_runner_group.sync_weights()


def _critics_scales(weights: dict[str, Any]) -> set[str]:
    return {name for name in weights if name.startswith(("value_scale.", "reward_scale."))}


def _observation_scale(ours: _Actor, theirs: _Actor) -> dict[str, np.ndarray]:
    """Gives the new network the source's scale, and returns that by its weights' names."""
    scale = ours.scale
    if scale is None:
        raise ConfigurationError("The network of --init-from has a scale, but this run's has none.")
    if theirs.scale is not None:
        scale.load_state_dict(theirs.scale.state_dict())
    elif (stats := theirs.filter.running_stats).n:
        scale.merge(stats.n, *(torch.tensor(each).double() for each in (stats.mean, stats.var)))
    return {f"observation_scale.{n}": v.numpy().copy() for n, v in scale.state_dict().items()}


def _fitted(ours: _Actor, theirs: _Actor) -> dict[str, np.ndarray]:
    """Returns the source's weights under the new network's names, if it then acts the same."""
    targets, sources = ours.used_weights(), list(theirs.used_weights().values())
    shapes, their_shapes = (
        [tuple(p.shape) for p in each if p.ndim > 1] for each in (targets.values(), sources)
    )
    fits = [p.shape for p in targets.values()] == [p.shape for p in sources]
    if fits:
        with torch.no_grad():
            for target, source in zip(targets.values(), sources, strict=True):
                target.copy_(source)
            inputs, *state = theirs.example
            shown = inputs if theirs.filter is None or ours.scale is None else ours.scale(inputs)
            new, old = ours.network(inputs, *state)[0], theirs.network(shown, *state)[0]
            fits = torch.allclose(new, old, 1e-3, 1e-4)
    if not fits:
        difference = "other activations" if shapes == their_shapes else f"the layers {shapes}"
        raise ConfigurationError(
            f"The network of --init-from has the layers {their_shapes}, but this run's has "
            f"{difference}. Leave out the model's options, or use the same algorithm and stack."
        )
    return {name: each.detach().numpy().copy() for name, each in targets.items()}


def _filters(runner: Any, spaces: Spaces) -> dict[Agent, Any]:
    """Returns the filter that scales each agent's observations, if there is one."""
    if hasattr(runner, "policy_map"):
        choose = runner.config.policy_mapping_fn
        names = {
            a: choose(a, None) if spaces.is_multi_agent else DEFAULT_POLICY_ID
            for a in spaces.layouts
        }
        return {
            agent: connector.filter
            for agent, name in names.items()
            for connector in runner.policy_map[name].agent_connectors.connectors
            if hasattr(connector, "filter")
        }
    connectors = internals.env_to_module(runner).connectors
    found = [each for each in connectors if type(each).__name__ == "MeanStdFilter"]
    return {agent: internals.filter_of(each, agent) for each in found for agent in spaces.layouts}
