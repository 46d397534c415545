"""Takes a runner from the direct policy to RLlib's connectors, while episodes are open."""

from collections.abc import Sequence
from typing import Any

from ray.rllib.policy.sample_batch import concat_samples

from external_env._core.records import EpisodePart, EpisodeState, Event, Observations, PolicyOutput
from external_env.rllib.runners.policy import RunnerPolicy


class Handover(RunnerPolicy):
    """Episodes that the direct policy has begun stay with it. All later ones get the connectors.

    That is needed when a policy or a mapping is added that the direct policy cannot reproduce.
    """

    is_stateful = True

    def __init__(self, direct: RunnerPolicy, general: RunnerPolicy) -> None:
        self._direct, self._general = direct, general

    def prepare(self) -> None:
        self._direct.prepare()
        self._general.prepare()

    def networks(self) -> list[Any]:
        return self._general.networks()

    def compute_actions(self, observations: Sequence[Observations]) -> list[PolicyOutput]:
        outputs: dict[Observations, PolicyOutput] = {}
        for policy, own in self._split(observations, lambda each: each.trajectories[0].episode):
            outputs.update(zip(own, policy.compute_actions(own), strict=True))
        return [outputs[each] for each in observations]

    def observe(self, events: Sequence[Event]) -> None:
        for policy, own in self._split(events, _episode_of):
            policy.observe(own)

    def commit(self, events: Sequence[Event], ended: EpisodeState | None) -> None:
        if ended is not None:  # The events are then all of this episode.
            self._owner(ended).commit(events, ended)
            return
        for policy, own in self._split(events, _episode_of):
            policy.commit(own, None)

    def rollback(self, events: Sequence[Event]) -> None:
        for policy, own in self._split(events, _episode_of):
            policy.rollback(own)

    def forget(self, episode: EpisodeState) -> None:
        self._owner(episode).forget(episode)

    def to_samples(self, parts: list[EpisodePart]) -> Any:
        groups = self._split(parts, lambda part: part.episode) or [(self._general, parts)]
        samples = [policy.to_samples(own) for policy, own in groups]
        if not isinstance(samples[0], list):
            return concat_samples(samples)
        episodes: dict[EpisodePart, Any] = {}
        for (_, own), made in zip(groups, samples, strict=True):
            episodes.update(zip(own, made, strict=True))
        return [episodes[part] for part in parts]

    def _owner(self, episode: EpisodeState) -> RunnerPolicy:
        return self._general if episode.policy_notes is None else self._direct

    def _split(self, items: Sequence[Any], episode_of: Any) -> list[tuple[RunnerPolicy, list[Any]]]:
        groups: dict[RunnerPolicy, list[Any]] = {}
        for item in items:
            groups.setdefault(self._owner(episode_of(item)), []).append(item)
        return list(groups.items())


def _episode_of(event: Event) -> EpisodeState:
    return event.trajectory.episode
