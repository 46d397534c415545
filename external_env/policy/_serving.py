"""Answers an env's calls with a ``Policy``, without RLlib's runners."""

from collections.abc import Sequence
from typing import NoReturn

from external_env._core import policy as core
from external_env._core.records import EpisodeState, Event, Observations, PolicyOutput, Trajectory
from external_env._spaces.layout import Batch
from external_env.errors import CannotExport
from external_env.policy._policy import Policy, reward, step


class Served(core.Policy):
    """A ``Policy`` as the core's policy. It acts on the callers' threads.

    Attributes:
        first_episode: The first episode in which anything was observed.
    """

    def __init__(self, policy: Policy, *, explore: bool) -> None:
        self.first_episode: EpisodeState | None = None
        self._policy, self._explore = policy, explore

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        return [
            PolicyOutput.join(
                [
                    self._step(trajectory, [leaf[i : i + 1] for leaf in each.values])
                    for i, trajectory in enumerate(each.trajectories)
                ]
            )
            for each in observations
        ]

    def observe(self, events: Sequence[Event]) -> None:
        """A recurrent policy must see the observations of logged steps too."""
        for event in events:
            trajectory = event.trajectory
            if event.ending is not None:
                self._policy.reset(trajectory)
            elif event.observation is not None:
                for i in range(len(event.observation[0])):
                    self._step(trajectory, [leaf[i : i + 1] for leaf in event.observation])

    def _step(self, trajectory: Trajectory, row: Batch) -> PolicyOutput:
        self.first_episode = self.first_episode or trajectory.episode
        reward(self._policy, trajectory, trajectory.agent, sum(trajectory.rewards[-1:]))
        output = step(
            self._policy, trajectory, trajectory.agent, trajectory.layouts, row, self._explore
        )
        return PolicyOutput(output.actions, output.logp, 0, output.unclipped)


class FileRunner:
    """What a server knows of its runner, when it serves an exported file."""

    is_sampled, is_evaluation, group_size, weights_version, policy_lag = True, False, 1, 0, 0

    def publish(self, host: str, port: int) -> None:
        """There are no other runners to tell."""

    def published(self) -> list[tuple[str, int]]:
        return []

    def export_policy(self, *, for_one_row: bool = False) -> NoReturn:
        raise CannotExport(
            "This server serves an exported file. Load that file in the client with Policy.load, "
            'or use inference_mode="remote".'
        )
