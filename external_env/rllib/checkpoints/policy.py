"""The policy of a runner that samples nothing, such as one that was built from a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput
from external_env._inference.actor import ExportedPolicy
from external_env.errors import CannotExport, ConfigurationError
from external_env.policy.loaded import LoadedPolicy
from external_env.policy.networks import NetworkPolicy
from external_env.policy.player import as_logged
from external_env.rllib.runners.sampling import sampling_of


def fastest_policy(make_runner: Callable[[], Any]) -> LoadedPolicy:
    """Runs the networks outside RLlib, unless they have a part of the user's in their way."""
    policy = PipelinePolicy(make_runner)
    try:
        return NetworkPolicy(policy.spaces, policy.export())
    except CannotExport:
        return policy


class PipelinePolicy(LoadedPolicy):
    """Acts through RLlib's own modules and connectors."""

    is_stateful = True
    spaces: Any

    def __init__(self, make_runner: Callable[[], Any]) -> None:
        self._make_runner, self._generator = make_runner, torch.Generator()
        with torch.random.fork_rng([]):  # Building a network must not use up random numbers.
            self._sampling = sampling_of(make_runner())
        self._sampling.keep_nothing()
        self.spaces, self._policy = self._sampling.spaces, self._sampling.policy
        self._policy.prepare()
        self.reseed(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make_runner,)

    def export(self) -> ExportedPolicy:
        self._policy.set_exploring(self.explore)
        exported: ExportedPolicy = self._sampling.export_policy()
        return exported

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        self._generator.manual_seed(int(np.random.default_rng(seed).integers(2**63)))

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        with self._drawing():
            outputs: list[PolicyOutput] = self._policy.compute_actions(observations)
        return outputs

    def score(self, request: Observations) -> np.ndarray:
        if not self.explore:
            return super().score(request)
        config = self._sampling.config
        if isinstance(config, DQNConfig) and not isinstance(config, SACConfig):
            raise ConfigurationError(
                "This DQN has parts of your own, so the odds of its random actions are not known. "
                "Leave out --explore."
            )
        self.observe(events := as_logged(request))
        scale = self._sampling.formats[self.spaces.layouts[self.spaces.key(request.agent)]].action
        return np.array(list(map(self._policy.proposed_logp, events))) - float(scale.log_unsquash)

    def observe(self, events: Sequence[Event]) -> None:
        with self._drawing():
            self._policy.observe(events)

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        self._policy.commit(events, ended)

    def rollback(self, events: Sequence[Event]) -> None:
        self._policy.rollback(events)

    def forget(self, episode: EpisodeState) -> None:
        self._policy.forget(episode)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """RLlib draws from torch's global generator, which gets this policy's state meanwhile."""
        self._policy.set_exploring(self.explore)
        with torch.random.fork_rng([], enabled=self.explore):
            if self.explore:
                torch.set_rng_state(self._generator.get_state())
            yield
            if self.explore:
                self._generator.set_state(torch.get_rng_state())
