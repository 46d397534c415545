"""Estimates a policy's value from a recording, here or on a group of runners."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tree

from external_env._core.spaces import ONLY_AGENT
from external_env._recording.reader import RecordedEpisode, RecordingFiles, batches_in
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline import _workers
from external_env.offline._estimators import Estimates, Totals

Score = Callable[[Sequence[RecordedEpisode]], Sequence[np.ndarray]]

_STEPS_AT_ONCE = 16_384
_FEWEST_EFFECTIVE_EPISODES = 30


def estimate_value(
    path: str | os.PathLike[str],
    policy: str | os.PathLike[str] | Callable[[Any, Any], Any],
    *,
    gamma: float = 1.0,
    num_runners: int = 0,
    on_progress: Callable[[int, int], object] | None = None,
) -> Estimates:
    """Estimates the return that a policy would get, from a recording of what others did.

    Warns if the recording has too little in common with the policy for the result to be trusted.

    Args:
        path: A recording of one agent, in which every step has its behaviour probability.
        policy: A checkpoint; or ``policy(observations, actions)``, which takes arrays, or nests of
            them, with a row for each step, and returns each action's log-probability.
        num_runners: Each streams a shard of the episodes on Ray. 0 works in this process.
        on_progress: Hears how many steps are done, and how many there are.
    """
    _workers.require_count("num_runners", num_runners)
    recording, steps = open_for_estimates(path, gamma)
    if not callable(policy):
        from external_env.rllib._checkpoints import Checkpoint

        policy = Checkpoint.read(os.fspath(policy))  # type: ignore[assignment]
    totals, tell = Totals(gamma), on_progress or (lambda *_: None)
    if num_runners:
        work = functools.partial(_shard_totals, recording, gamma, num_runners)
        shards = _workers.run(work, policy, range(num_runners), num_runners, num_cpus=0)
        for done, shard in enumerate(shards, 1):
            totals.merge(shard)
            tell(steps * done // num_runners, steps)
    else:
        episodes = recording.episodes(recording.batches())
        totals = add_up(episodes, _scorer(policy, recording), gamma, lambda done: tell(done, steps))
    return conclude(totals)


def open_for_estimates(path: str | os.PathLike[str], gamma: float) -> tuple[RecordingFiles, int]:
    """Also returns the number of steps."""
    if not 0 <= gamma <= 1:
        raise ConfigurationError(f"gamma is {gamma!r}. Pass a number from 0 to 1.")
    recording = RecordingFiles.open(path)
    if recording.spaces.is_multi_agent:
        raise ConfigurationError(f"{path} has many agents, and the estimators are for one.")
    steps, unknown = recording.count_steps()
    if unknown:
        raise ConfigurationError(
            f"{unknown} of the {steps} steps in {path} have no behaviour probability, so nothing "
            "can be estimated from them. Pass action_logp to log_action(), and record a policy "
            "that has probabilities, which epsilon-greedy DQN does not."
        )
    return recording, steps


def add_up(
    episodes: Iterable[RecordedEpisode],
    score: Score,
    gamma: float,
    tell: Callable[[int], object] = lambda _: None,
) -> Totals:
    totals, done = Totals(gamma), 0
    for group in _groups(episode for episode in episodes if episode.has_ended):
        ids, rewards, logps = zip(*((e.eps_id, e.rewards, e.logps) for e in group), strict=True)
        targets = score(group)
        if not all((each < np.inf).all() for each in targets):
            raise ConfigurationError("The policy gave NaN or infinity as a log-probability.")
        totals.add(ids, rewards, logps, targets)
        tell(done := done + sum(map(len, rewards)))
    return totals


def conclude(totals: Totals) -> Estimates:
    if not totals.episodes:
        raise ConfigurationError("No episode in the recording has ended, so none has a return.")
    estimates = totals.estimates()
    ess, mean_weight = estimates["is"].ess, estimates.mean_weight
    if ess < _FEWEST_EFFECTIVE_EPISODES or not 0.5 <= mean_weight <= 2:
        warnings.warn(
            f"The overlap is too thin to trust these estimates or their intervals: the effective "
            f"sample size is {ess:.1f} of {estimates.episodes:,} episodes, and the mean weight, "
            f"which should be near 1, is {mean_weight:.2g}. Record more, or closer to the policy.",
            ExternalEnvWarning,
            stacklevel=3,
        )
    return estimates


def _groups(episodes: Iterable[RecordedEpisode]) -> Iterator[list[RecordedEpisode]]:
    """Of bounded size when padded to their longest."""
    group: list[RecordedEpisode] = []
    longest = 0
    for episode in episodes:
        longest = max(longest, len(episode.rewards), 16)
        if group and longest * (len(group) + 1) > _STEPS_AT_ONCE:
            yield group
            group, longest = [], len(episode.rewards)
        group.append(episode)
    if group:
        yield group


def _scorer(policy: Any, recording: RecordingFiles) -> Score:
    if callable(policy):
        return functools.partial(_ask_function, policy)
    from external_env.rllib._player import Player

    env = ExternalEnv(*recording.spaces.pairs[ONLY_AGENT])
    return Player.for_scoring(functools.partial(policy.runner, env)).logps


def _ask_function(policy: Callable[[Any, Any], Any], episodes: Sequence[RecordedEpisode]) -> Any:
    pairs = [(episode.observations, episode.drawn_actions) for episode in episodes]
    ends = np.cumsum([len(episode.rewards) for episode in episodes])
    if all(isinstance(part, np.ndarray) for part in pairs[0]):
        joined = [np.concatenate(parts) for parts in zip(*pairs, strict=True)]
    else:
        joined = tree.map_structure(lambda *parts: np.concatenate(parts), *pairs)
    logps = np.asarray(policy(*joined), float)
    if logps.shape != (ends[-1],):
        raise ConfigurationError(
            f"The policy gave shape {logps.shape} for {ends[-1]} steps. It must return one "
            "log-probability for each."
        )
    return np.split(logps, ends[:-1])


def _shard_totals(
    recording: RecordingFiles, gamma: float, shards: int, policy: Any, shard: int
) -> Totals:
    import pyarrow as pa
    import ray.data

    def read(files: dict[str, np.ndarray]) -> Iterator[Any]:
        for file in files["item"]:
            yield from (pa.table(batch) for batch in batches_in(str(file), shard, shards))

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True  # An episode's steps may span files.
    context.enable_progress_bars = context.print_on_execution_start = False
    files = ray.data.from_items([str(file) for file in recording.files])
    stream = files.map_batches(read, batch_size=1).iter_batches(
        batch_size=None, batch_format="pyarrow"
    )
    episodes = recording.episodes(batch for block in stream for batch in block.to_batches())
    return add_up(episodes, _scorer(policy, recording), gamma)
