"""Estimates a policy's value from a recording, here or on a group of runners."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from external_env._ray.workers import map_on_workers, require_count
from external_env._recording.reader import RecordedEpisode, RecordingFiles, batches_in
from external_env._spaces.sampling import MASK
from external_env._spaces.spaces import ONLY_AGENT
from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline._candidates import Candidate, readable
from external_env.offline._estimators import Estimates, Totals
from external_env.offline._fitted import LONGEST_EPISODE, fit
from external_env.offline._verdict import conclude

Score = Callable[[Sequence[RecordedEpisode]], Sequence[np.ndarray]]

_STEPS_AT_ONCE = 16_384
_FEWEST_STEPS_TO_FIT, _MOST_STEPS_TO_FIT, _MOST_NUMBERS_TO_FIT = 100, 30_000, 2**25


def estimate_value(
    path: str | os.PathLike[str],
    policy: Any,
    *,
    gamma: float = 1.0,
    explore: bool = False,
    mask: str = MASK,
    num_runners: int = 0,
    on_progress: Callable[[int, int], object] | None = None,
) -> Estimates:
    """Estimates the return that a policy would get, from a recording of what others did.

    It gives an ``ExternalEnvWarning`` if any of the estimates cannot be trusted.

    Args:
        path: A recording of one agent.
        policy: A run, a checkpoint, an exported file, ``"random"``, or a rule from an observation
            to an action. It may also be ``policy(observations, actions)``, which takes arrays, or
            nests of them, with a row for each step, and returns each action's log-probability.
        gamma: The discount.
        explore: Judge a trained policy as it draws actions in training. By default it takes its
            best actions, as it does when it is deployed.
        mask: The key of the observation that random actions obey.
        num_runners: Each streams a shard of the episodes on Ray. With 0, no Ray is started.
        on_progress: Hears how many steps are done, and how many there are.

    Returns:
        Each estimator's value and interval, the doubts about them, and a verdict.

    Raises:
        ConfigurationError: The recording or the policy cannot be read, or they do not fit.

    Example:
        >>> estimates = estimate_value("steps", "runs/new")
        >>> print(estimates.verdict, estimates.reason)
    """
    require_count("num_runners", num_runners)
    recording, steps, unknown = open_for_estimates(path, gamma)
    policy, report = readable(policy, mask), on_progress or (lambda *_: None)
    candidate, totals = Candidate(policy, recording.spaces, explore=explore), Totals(gamma)
    if num_runners and not unknown:
        work = functools.partial(_shard_totals, recording, gamma, explore, num_runners)
        shards = map_on_workers(work, policy, range(num_runners), num_runners, num_cpus=0)
        for done, shard in enumerate(shards, 1):
            totals.merge(shard)
            report(steps * done // num_runners, steps)
    else:
        episodes = recording.episodes(recording.batches())
        totals = add_up(episodes, candidate.logps, gamma, lambda done: report(done, steps))
    _require_endings(totals)
    layouts, fitted = recording.spaces.layouts[ONLY_AGENT], None
    if len(sample := _sample_for_fitting(recording, steps)) > 1 and steps >= _FEWEST_STEPS_TO_FIT:
        fitted = fit(sample, layouts, candidate, gamma, has_probabilities=not unknown)
    elif unknown:
        raise ConfigurationError(
            f"{unknown} of the {steps} steps in {path} have no behaviour probability. Without "
            f"those, an estimate needs {_FEWEST_STEPS_TO_FIT} steps or more, in several "
            f"episodes of up to {LONGEST_EPISODE:,} steps. Pass action_logp to log_action(), or "
            "import the log with --episode-steps."
        )
    is_discrete = not layouts.action.has_continuous
    return warned(conclude(totals, fitted, has_probabilities=not unknown, is_discrete=is_discrete))


def open_for_estimates(
    path: str | os.PathLike[str], gamma: float
) -> tuple[RecordingFiles, int, int]:
    """Returns the recording, its number of steps, and how many of those lack a probability."""
    if not 0 <= gamma <= 1:
        raise ConfigurationError(f"gamma is {gamma!r}. Pass a number from 0 to 1.")
    recording = RecordingFiles.open(path)
    if recording.spaces.is_multi_agent:
        raise ConfigurationError(f"{path} has many agents, and the estimators are for one.")
    return recording, *recording.count_steps()


def add_up(
    episodes: Iterable[RecordedEpisode],
    score: Score,
    gamma: float,
    report: Callable[[int], object] = lambda _: None,
) -> Totals:
    totals, done = Totals(gamma), 0

    def is_kept(episode: RecordedEpisode) -> bool:
        totals.left_out += not episode.has_ended
        return episode.has_ended

    for group in _groups(filter(is_kept, episodes)):
        ids, rewards, logps = zip(*((e.eps_id, e.rewards, e.logps) for e in group), strict=True)
        totals.add(ids, rewards, list(map(np.nan_to_num, logps)), score(group))
        report(done := done + sum(map(len, rewards)))
    return totals


def warned(estimates: Estimates) -> Estimates:
    for text in estimates.warnings:
        warnings.warn(text, ExternalEnvWarning, stacklevel=3)
    return estimates


def _require_endings(totals: Totals) -> None:
    if not totals.episodes:
        raise ConfigurationError("No episode in the recording is whole, so none has a return.")


def _sample_for_fitting(recording: RecordingFiles, steps: int) -> list[RecordedEpisode]:
    """Returns ended episodes from all parts of the recording, with a bounded number of steps."""
    layout = recording.spaces.layouts[ONLY_AGENT].observation
    most = min(_MOST_STEPS_TO_FIT, _MOST_NUMBERS_TO_FIT // sum(f.size for f in layout.leaves))
    # Any fixed order or stride could fall in step with the log, as with alternating shifts.
    rng, sample = np.random.default_rng(0), []
    for episode in (e for e in recording.episodes(recording.batches()) if e.has_ended):
        if len(episode.rewards) > LONGEST_EPISODE:
            return []
        if rng.random() * steps < most:
            sample.append(episode)
    return [sample[i] for i in rng.permutation(len(sample))]


def _groups(episodes: Iterable[RecordedEpisode]) -> Iterator[list[RecordedEpisode]]:
    """Yields groups whose size is bounded, even when they are padded to their longest episode."""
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


def _shard_totals(
    recording: RecordingFiles, gamma: float, explore: bool, shards: int, policy: Any, shard: int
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
    return add_up(episodes, Candidate(policy, recording.spaces, explore=explore).logps, gamma)
