"""What a runner needs of its policy, beside what the core does."""

import abc
from typing import Any

from external_env._core.policy import BasePolicy
from external_env._core.records import EpisodePart


class RunnerPolicy(BasePolicy):
    """A runner's networks as the core's policy. It also makes RLlib's data of a batch."""

    def prepare(self) -> None:
        """Takes up the runner's present weights and settings. The policy is idle meanwhile."""

    def can_go_on(self) -> bool:
        """Whether it can still serve, although policies or their mapping may have been changed."""
        return True

    def lookback(self, config: Any) -> int:
        """Returns how many earlier steps a stateless policy needs before each fragment."""
        return int(config.episode_lookback_horizon)

    def set_exploring(self, explore: bool) -> None:
        """Overrules the config, for a policy that only acts."""
        raise NotImplementedError

    @abc.abstractmethod
    def networks(self) -> list[Any]:
        """Returns the modules or the models that choose the actions."""

    @abc.abstractmethod
    def to_samples(self, parts: list[EpisodePart]) -> Any:
        """Returns what the runner's ``sample()`` is made of."""
