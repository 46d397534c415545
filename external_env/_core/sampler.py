"""Runs a policy on the collector's queue until a batch is full, and takes that batch."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import cast

from external_env._core.batching import BatchRules, BatchSize
from external_env._core.collector import Collector
from external_env._core.policy import BasePolicy
from external_env._core.records import Call, EpisodePart, EpisodeState, Event, Observations
from external_env._core.work import Notice, Work, merged, share_out
from external_env._messages import brief, describe
from external_env.errors import ConfigurationError, PolicyFailed, ServingFinished

# When so many episodes in a row have been left out, no batch is ever going to fill.
_MOST_FAILURES_IN_A_ROW = 100
_REMEMBERED_RESULTS = 1000

_log = logging.getLogger(__name__)


class Sampler:
    """One thread at a time may call ``sample`` or ``gather``. Callers' threads may serve too.

    Args:
        lookback: How many earlier steps precede each fragment.
        with_rows: Whether fragments hold observations and actions, which a policy may have kept.
    """

    def __init__(
        self,
        collector: Collector,
        policy: BasePolicy,
        rules: BatchRules,
        lookback: int = 0,
        *,
        with_rows: bool = True,
    ) -> None:
        if not collector.attach(rules, None if policy.is_stateful else self._serve):
            raise ConfigurationError(
                "This env is already sampled by another runner. Have the env creator build a new "
                "one on each call."
            )
        self._collector, self._policy = collector, policy
        self._batcher, self._buffer = collector.batcher, collector.buffer
        self._buffer.lookback, self._with_rows = lookback, with_rows
        self._buffer.holds_episodes = policy.needs_whole_episodes
        self._failures_in_a_row = self._num_untrained = 0
        self._has_had_failure = False
        self._untrained: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_RESULTS)

    def sample(self, size: BatchSize, timeout_s: float | None = None) -> list[EpisodePart]:
        """Blocks until the batch is full, or until serving has finished and less is left.

        Returns nothing after ``timeout_s``. Steps gathered before a timeout or an error stay for
        the next call.
        """
        try:
            return self.take(size) if self.gather(size, timeout_s) else []
        except ServingFinished:
            if rest := self.take(size):
                return rest
            raise

    def gather(self, size: BatchSize, timeout_s: float | None = None) -> bool:
        """Serves callers until such a batch is full. False after a timeout or an interruption."""
        collector = self._collector
        deadline = None if timeout_s is None else collector.episodes.clock() + timeout_s
        with collector.expecting(size):
            while not isinstance(work := collector.wait_for_work(deadline), bool):
                self._serve(work, None)
        return work

    def hand_over(self, policy: BasePolicy) -> None:
        """Goes on with a stateful policy, which knows the open episodes. No batch is expected."""
        self._policy = policy
        self._collector.keep_work_from_callers()

    def note_new_weights(self) -> None:
        """Makes the episodes stale in which the policy has already acted."""
        self._batcher.weights_epoch += 1

    def is_stale(self, episode: EpisodeState) -> bool:
        return self._batcher.is_stale(episode)

    def take_untrained(self) -> tuple[int, list[tuple[int, float]]]:
        """Returns how many untrained episodes have ended, and their latest lengths and returns."""
        with self._collector.lock:
            count, self._num_untrained = self._num_untrained, 0
            results = list(self._untrained)
            self._untrained.clear()
        return count, results

    def take(self, size: BatchSize) -> list[EpisodePart]:
        """Returns one batch, or as much of one as there is, without waiting."""
        buffer = self._buffer
        with self._collector.lock:
            stale = self._batcher.discard_stale(size)
            parts = self._batcher.take(size)
            fragments = [fragment for part in parts for fragment in part.fragments]
            buffer.gather(fragments, buffer.lookback, with_rows=self._with_rows)
            for fragment in fragments:
                buffer.release(fragment.trajectory)
        for episode in stale:
            self._policy.forget(episode)
        return parts

    def _serve(self, work: Work | None, waiting: Call | None) -> None:
        """Does the work, and more of the queue for as long as ``waiting`` is not done."""
        while work:
            error: Exception | None = None
            try:
                if type(work[0]) is Call:
                    error = self._serve_requests(work)
                else:
                    error = self._serve_notices(cast("list[Notice]", work))
            except BaseException:
                self._collector.finish_work(None, None)
                raise
            work = self._collector.finish_work(error, waiting)

    def _serve_requests(self, calls: list[Call]) -> PolicyFailed | None:
        """Returns the error that the trainer should get, if there is one."""
        collector, policy = self._collector, self._policy
        if (policy.is_stateful or self._has_had_failure) and not (calls := self._prepare(calls)):
            return None
        observations = calls[0].observations
        try:
            for call in calls if policy.merges_agents else ():
                call.merged = merged(call.observations, policy.group_of)
            if len(calls) > 1 or calls[0].merged:
                observations = [each for call in calls for each in call.merged or call.observations]
            outputs = policy.compute_actions(observations)
        except BaseException as error:
            policy.rollback(_events(observations))
            if not isinstance(error, Exception):
                raise  # Ctrl-C: the requests stay queued for the next sample().
            return self._fail_requests(calls, error)
        for i, output in enumerate(outputs):
            observations[i].output = output
        for call in calls:
            if call.merged:
                share_out(call)
        with collector.lock:
            for call in calls:
                if not call.is_done:  # Its caller may have stopped waiting meanwhile.
                    collector.respond(call)
        if policy.is_stateful:
            stored = [c for c in calls if not (c.error or c.is_provisional)]
            policy.rollback(_events([o for c in calls if c not in stored for o in c.observations]))
            policy.commit(_events([o for c in stored for o in c.observations]), None)
        return None

    def _prepare(self, calls: list[Call]) -> list[Call]:
        """Returns the requests that can be served, with their events if the policy needs them."""
        with self._collector.lock:
            for call in calls:
                for episode in call.episodes:
                    if episode.failure is not None:
                        text = f"in episode {brief(episode.id)}, {episode.failure} End it."
                        self._collector.refuse(call, PolicyFailed, text)
            calls = [call for call in calls if not call.is_done]
            for call in calls if self._policy.is_stateful else ():
                for each in call.observations:
                    each.events = [
                        self._buffer.event(
                            own, own.num_actions, [v[i : i + 1] for v in each.values]
                        )
                        for i, own in enumerate(each.trajectories)
                    ]
        return calls

    def _fail_requests(self, calls: list[Call], error: Exception) -> PolicyFailed | None:
        if len(calls) > 1:  # Only the callers whose own request fails must hear of it.
            failures = [self._serve_requests([call]) for call in calls]
            return next(filter(None, failures), None)
        (call,) = calls
        with self._collector.lock:
            self._collector.refuse(
                call, PolicyFailed, f"the policy raised {describe(error)}", error
            )
        if any(o.layouts.observation.has_unknown_category(o.values) for o in call.observations):
            return None  # The fault is the caller's, and the trainer can go on.
        return _for_trainer(call.episodes[0], error)

    def _serve_notices(self, notices: list[Notice]) -> Exception | None:
        followed = [notice for notice in notices if notice.episode.failure is None]
        events = [event for notice in followed for event in notice.events]
        try:
            self._policy.observe(events)
        except BaseException as error:
            self._policy.rollback(events)
            if not isinstance(error, Exception):
                raise
            return self._fail_notices(notices, error)
        with self._collector.lock:
            for notice in notices:
                self._collector.accept(notice)
                episode = notice.episode
                if notice.is_end and episode.length and episode.failure is None:
                    self._failures_in_a_row = 0
                    if not self._batcher.keeps(episode):
                        self._num_untrained += 1
                        self._untrained.append((episode.length, episode.total_reward))
        try:
            for notice in followed:
                self._policy.commit(notice.events, notice.episode if notice.is_end else None)
        except Exception as error:  # It comes from a callback, so it is for the trainer.
            return error
        return None

    def _fail_notices(self, notices: list[Notice], error: Exception) -> Exception | None:
        """A notice is tried once more in the next ``sample()``. Then its episode is left out."""
        if len(notices) > 1:
            return next(filter(None, (self._serve_notices([each]) for each in notices)), None)
        (notice,) = notices
        episode = notice.episode
        is_callers_fault = any(
            event.trajectory.layouts.observation.has_unknown_category(event.observation)
            for event in notice.events
            if event.observation is not None
        )
        if not (notice.has_failed or is_callers_fault):
            notice.has_failed = True
            return _for_trainer(episode, error)
        cause = " on a discrete observation outside its space" if is_callers_fault else ""
        episode.failure = f"the policy raised {describe(error)}{cause}."
        _log.warning("Episode %s is not trained on: %s", brief(episode.id), episode.failure)
        self._has_had_failure = True
        self._policy.forget(episode)
        with self._collector.lock:
            self._batcher.discard(episode)
            self._collector.accept(notice)
        self._failures_in_a_row = (self._failures_in_a_row + 1) % _MOST_FAILURES_IN_A_ROW
        return None if self._failures_in_a_row else _for_trainer(episode, error)


def _events(observations: Sequence[Observations]) -> list[Event]:
    return [event for each in observations for event in each.events]


def _for_trainer(episode: EpisodeState, cause: Exception) -> PolicyFailed:
    error = PolicyFailed(f"In episode {episode.id!r}, the policy raised {describe(cause)}")
    error.episode_id, error.__cause__ = episode.id, cause
    return error
